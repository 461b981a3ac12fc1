"""Fix every fixture for each TP size and chip, and have the real engine load what comes out.

    python -m tools.engines.fixes BASE_PYTHON RELEASE ... [--chips sm_80,sm_90] [--tp 1,2,4,8]

The exit status is 1 if the engine refuses a confirmed output, cuts a group or skips a tensor.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from itertools import groupby, product, starmap
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import NamedTuple

import repack
from repack.engines.chips import CHIPS
from repack.engines.oracle.client import Oracle, Request
from repack.engines.releases import Release, parse_release
from repack.rewrite.request import parse_tp_sizes
from repack.rewrite.support_matrix import TP_SIZES
from tests.support.paths import CHECKPOINTS, EXPORTS
from tools.engines.environment import python_of

CHIP_NAMES = ("sm_80", "sm_90")
SOURCES = sorted([*CHECKPOINTS.iterdir(), *EXPORTS.iterdir()])


class Job(NamedTuple):
    chip: str
    source: Path
    tp: int


def try_fix(oracle: Oracle, source: Path, out: Path, tp: int, **options: object) -> str:
    try:
        result = repack.fix(source, out, tp=tp, allow_lossy=True, **options)
    except repack.FixRefusedError as refusal:
        print(f"no fix for {source.name} at TP {tp}: {str(refusal).splitlines()[0]:.160}")
        return "no fix"
    answer = oracle.ask(Request(str(out), tp, reads_values=True))
    shutil.rmtree(out)
    if answer.is_sound:
        return "loaded"
    print(f"{source.name} at TP {tp} on {options['gpu']}: {answer.fault:.300}")
    if result.unknowns:
        return "failed, and was called unconfirmed"
    return "oracle fell short" if answer.fell_short else "failed"


def sample_of_fixes(seed: int) -> list[Job]:
    """Each fixture once."""
    random = Random(seed)
    return sorted(Job(random.choice(CHIP_NAMES), each, random.choice(TP_SIZES)) for each in SOURCES)


def fixes_load(release: Release, python: str, jobs: list[Job], format: str | None = None) -> bool:
    tally = Counter()
    for chip, its_jobs in groupby(jobs, attrgetter("chip")):
        target = {"gpu": chip, "engine": release.requirement, "format": format}
        with (
            Oracle(python, release.engine, CHIPS[chip]) as oracle,
            tempfile.TemporaryDirectory() as scratch,
        ):
            for _, source, tp in its_jobs:
                out = Path(scratch, f"{source.name}-{tp}")  # SGLang keeps configs by their path
                tally[try_fix(oracle, source, out, tp, **target)] += 1
    print(f"fixes for {release}: {dict(sorted(tally.items()))}", flush=True)
    return not tally["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python")
    parser.add_argument("releases", nargs="+", type=parse_release, metavar="RELEASE")
    parser.add_argument("--chips", type=lambda names: names.split(","), default=CHIP_NAMES)
    parser.add_argument("--tp", type=parse_tp_sizes, default=TP_SIZES)
    parser.add_argument("--format")
    parser.add_argument("--environments", type=Path, default=Path("build/engines"))
    options = parser.parse_args()
    jobs = list(starmap(Job, product(options.chips, SOURCES, options.tp)))
    results = []
    for release in options.releases:
        python = python_of(release, options.python, options.environments)
        results.append(fixes_load(release, python, jobs, options.format))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
