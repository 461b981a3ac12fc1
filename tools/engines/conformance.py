"""Put fresh cases to real engines and to `check`, and report where they differ.

    python -m tools.engines.conformance BASE_PYTHON [--seed N] [--count N] [--record] [RELEASE ...]

With no RELEASE, it takes every one that has a profile. Each engine's newest also loads a fix of
every fixture. The exit status is 1 if there is a false pass, if 1% of a row's cases are false
errors, or if a fix fails.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import get_args

import msgspec

from repack.engines.chips import CHIPS, Chip, Platform
from repack.engines.releases import TITLES, newest, parse_release, recorded_releases
from tools.engines import evidence
from tools.engines.answers import Answers, Trial
from tools.engines.draw import draw, draw_every_family
from tools.engines.fixes import fixes_load, sample_of_fixes

MOST_FALSE_ERRORS = 0.01
OLDEST_CAPABILITY = 75
HEADING = f"| Target | Cases | {' | '.join(map(str.capitalize, evidence.OUTCOMES))} |"


def chips_of(platform: Platform) -> list[Chip]:
    """One for each kind that engines tell apart."""
    chips = (chip for chip in CHIPS.values() if chip.platform == platform and chip.like is None)
    return [chip for chip in chips if chip.capability >= OLDEST_CAPABILITY]


def conforms(answers: Answers, options: argparse.Namespace) -> bool:
    """Prints every difference, and a row for each platform that the release has a profile for."""
    release, results = answers.release, []
    for platform in get_args(Platform):
        chips = [c for c in chips_of(platform) if not options.chips or c.name in options.chips]
        if not any(map(release.profile.covers, chips)):
            continue
        if options.every_family:
            cases = draw_every_family(options.seed, options.count, chips)
        else:
            cases = draw(options.seed, options.count, chips, options.cuda_toolkit)
        trials = [answers.ask(case) for case in cases]
        judged = [judge(trial, answers) for trial in trials]
        tally = Counter(outcome for _, outcome in judged)
        cells = " | ".join(str(tally[outcome]) for outcome in evidence.OUTCOMES)
        print(f"| {release}, {platform} | {len(cases)} | {cells} |", flush=True)
        if options.record:
            answered = [trial for trial, outcome in judged if outcome != evidence.NO_ANSWER]
            draw_name = f"{platform}-families" if options.every_family else platform
            evidence.write_trials(evidence.evidence_path(release, draw_name), answered)
        most = MOST_FALSE_ERRORS * (len(cases) - tally[evidence.NO_ANSWER])
        results.append(not tally["false pass"] and tally["false error"] < most)
    return all(results)


def judge(trial: Trial, answers: Answers) -> tuple[Trial, str]:
    """A false pass is asked again, in case an earlier model had left its settings behind."""
    outcome, detail, _ = evidence.compare(trial, answers.release, answers.scratch)
    if outcome == "false pass" and not trial.is_alone:
        return judge(answers.ask(trial.case, alone=True), answers)
    if outcome.startswith("false"):
        print(f"{outcome}: {detail:.300}\n  {msgspec.json.encode(trial.case).decode()}")
    return trial, outcome


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="of an environment made from oracle-requirements.txt")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--count", type=int, default=1000, help="cases for each platform")
    parser.add_argument("--chips", type=lambda names: names.split(","), help="as sm_80,gfx942")
    parser.add_argument("--cuda-toolkit", action="store_true", help="the host has nvcc")
    parser.add_argument("--every-family", action="store_true", help="all model types in turn")
    parser.add_argument("--environments", type=Path, default=Path("build/engines"))
    return parser


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("releases", nargs="*", type=parse_release, metavar="RELEASE")
    parser.add_argument("--record", action="store_true", help="keep the answers for the tests")
    options = parser.parse_intermixed_args()
    print(f"seed {options.seed}\n{HEADING}", flush=True)
    every = [release for engine in TITLES for release in recorded_releases(engine)]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for release in options.releases or every:
            with Answers(release, options.python, options.environments, Path(scratch)) as answers:
                results.append(conforms(answers, options))
            if release == newest(release.engine):
                results.append(fixes_load(release, answers.python, sample_of_fixes(options.seed)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
