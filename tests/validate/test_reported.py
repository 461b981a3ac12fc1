import pytest

import repack
from tests.support.reported import REPORTED


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case.write.__name__)
def test_the_verdict_the_cause_and_the_cure(case, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    case.write(folder)
    report = repack.check(folder, depth="weights", **case.target)
    assert report.verdict == ("fail" if case.code else "pass")
    if case.code:
        errors = [finding for finding in report.findings if finding.severity == "error"]
        assert any(f.code == case.code and case.names in f.message for f in errors), errors
    if case.has_exact_cure:
        repack.fix(folder, out, **case.target)
        assert repack.check(out, depth="weights", **case.target).verdict != "fail"
