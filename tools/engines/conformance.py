"""Put fresh cases to real engines and to `check`, and report where they differ.

    python -m tools.engines.conformance BASE_PYTHON [--seed N] [--count N] [--record] [RELEASE ...]

With no RELEASE, it takes every one that has a profile. The exit status is 1 if there is a false
pass, or if 1% of a release's cases are false errors.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import msgspec

from repack.engines.chips import CHIPS, Chip
from repack.engines.oracle.client import Oracle
from repack.engines.releases import TITLES, Release, parse_release, recorded_releases
from tools.engines import evidence
from tools.engines.draw import draw
from tools.engines.environment import python_of
from tools.engines.evidence import Trial

MOST_FALSE_ERRORS = 0.01


def ask(release: Release, python: str, cases: list, scratch: Path) -> list[Trial]:
    trials = []
    for (chip, has_toolkit), its_cases in groupby(
        cases, lambda case: (case.chip, case.cuda_toolkit)
    ):
        with Oracle(python, release.engine, CHIPS[chip], has_toolkit) as oracle:
            for case in its_cases:
                request = evidence.request_of(case, evidence.write_case(case, scratch))
                trials.append(Trial(case, oracle.ask(request)))
    return trials


def report(title: str, release: Release, trials: list[Trial], scratch: Path) -> bool:
    """Print every difference and the tally. Returns whether `check` conforms."""
    tally: Counter[str] = Counter()
    for trial in trials:
        if trial.answer.fell_short:
            tally["oracle fell short"] += 1
            continue
        outcome, detail, kernels_agree = evidence.compare(trial, release, scratch)
        tally[outcome] += 1
        tally["other kernel"] += not kernels_agree
        if outcome.startswith("false"):
            print(f"{outcome}: {detail:.300}\n  {msgspec.json.encode(trial.case).decode()}")
    print(f"{title}: {len(trials)} cases, {dict(sorted(tally.items()))}", flush=True)
    return not tally["false pass"] and tally["false error"] < MOST_FALSE_ERRORS * len(trials)


def conforms(release: Release, python: str, options: argparse.Namespace, scratch: Path) -> bool:
    results = []
    for platform, chips in _platforms(release, options.chips).items():
        trials = ask(
            release, python, draw(options.seed, options.count, chips, options.cuda_toolkit), scratch
        )
        trials = [_confirmed(trial, release, python, scratch) for trial in trials]
        if options.record:
            answered = [trial for trial in trials if not trial.answer.fell_short]
            evidence.write_trials(evidence.evidence_path(release, platform), answered)
        results.append(report(f"{release} on {platform}", release, trials, scratch))
    return all(results)


def _confirmed(trial: Trial, release: Release, python: str, scratch: Path) -> Trial:
    """One model can leave settings behind that break a later one, so ask again in a new process."""
    if trial.answer.is_sound or trial.answer.fell_short:
        return trial
    is_false = evidence.compare(trial, release, scratch).outcome == "false pass"
    return ask(release, python, [trial.case], scratch)[0] if is_false else trial


def _platforms(release: Release, wanted: Sequence[str]) -> dict[str, list[Chip]]:
    """The chips of the release's profile."""
    platforms: dict[str, list[Chip]] = {}
    for chip in map(CHIPS.get, wanted or CHIPS):
        if chip.like is None and release.profile.covers(chip):
            platforms.setdefault(chip.platform, []).append(chip)
    return platforms


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="of an environment made from oracle-requirements.txt")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--count", type=int, default=1000, help="cases for each platform")
    parser.add_argument("--chips", type=lambda names: names.split(","), help="as sm_80,gfx942")
    parser.add_argument("--cuda-toolkit", action="store_true", help="the host has nvcc")
    parser.add_argument("--environments", type=Path, default=Path("build/engines"))
    return parser


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("releases", nargs="*", type=parse_release, metavar="RELEASE")
    parser.add_argument("--record", action="store_true", help="keep the answers for the tests")
    options = parser.parse_intermixed_args()
    print(f"seed {options.seed}", flush=True)
    every = [release for engine in TITLES for release in recorded_releases(engine)]
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            conforms(
                release,
                python_of(release, options.python, options.environments),
                options,
                Path(scratch),
            )
            for release in options.releases or every
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
