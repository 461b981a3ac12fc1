"""`check` against what releases answered, as kept in fixtures/engines."""

from collections import Counter

import pytest

from repack.engines.releases import TITLES, recorded_releases
from tools.engines import evidence

RELEASES = [
    release
    for engine in TITLES
    for release in recorded_releases(engine)
    if evidence.evidence_path(release, "CUDA").exists()
]
STRIDE = 4  # a sample, to keep the suite quick


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_no_false_pass_and_hardly_a_false_error(release, scratch):
    paths = [evidence.evidence_path(release, draw) for draw in ("CUDA", "ROCm", "CUDA-families")]
    trials = [trial for path in paths if path.exists() for trial in evidence.read_trials(path)]
    sample = trials[RELEASES.index(release) % STRIDE :: STRIDE]
    tally = Counter(evidence.compare(trial, release, scratch).outcome for trial in sample)
    assert tally["both run"] >= 5
    assert tally["false pass"] == 0
    assert tally["false error"] <= 1
    assert tally["incomplete"] < len(sample) / 5
