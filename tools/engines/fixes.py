"""Fix every fixture for each TP size and chip, and have the real engine load what comes out.

    python -m tools.engines.fixes BASE_PYTHON RELEASE ... [--chips sm_80,sm_90] [--tp 1,2,4,8]

The exit status is 1 if the engine refuses a confirmed output, cuts a group or skips a tensor.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import repack
from repack.engines.chips import CHIPS
from repack.engines.oracle.client import Oracle, Request
from repack.engines.releases import Release, parse_release
from repack.rewrite.request import parse_tp_sizes
from tests.support.paths import CHECKPOINTS, EXPORTS
from tools.engines.environment import python_of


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
    if result.doubts:
        return "failed, and was called unconfirmed"
    return "oracle fell short" if answer.fell_short else "failed"


def fixes_load(release: Release, options: argparse.Namespace) -> bool:
    python, tally = python_of(release, options.python, options.environments), Counter()
    sources = sorted([*CHECKPOINTS.iterdir(), *EXPORTS.iterdir()])
    for chip in options.chips.split(","):
        target = {"gpu": chip, "engine": release.requirement, "format": options.format}
        with (
            Oracle(python, release.engine, CHIPS[chip]) as oracle,
            tempfile.TemporaryDirectory() as scratch,
        ):
            for source, tp in product(sources, options.tp):
                out = Path(scratch, f"{source.name}-{tp}")  # SGLang keeps configs by their path
                tally[try_fix(oracle, source, out, tp, **target)] += 1
    print(f"{release}: {dict(sorted(tally.items()))}", flush=True)
    return not tally["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python")
    parser.add_argument("releases", nargs="+", type=parse_release, metavar="RELEASE")
    parser.add_argument("--chips", default="sm_80,sm_90")
    parser.add_argument("--tp", type=parse_tp_sizes, default="1,2,4,8")
    parser.add_argument("--format")
    parser.add_argument("--environments", type=Path, default=Path("build/engines"))
    options = parser.parse_args()
    results = [fixes_load(release, options) for release in options.releases]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
