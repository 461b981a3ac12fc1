"""Record a release of an engine: install it, write its profile, and hold `check` to it.

    python -m tools.engines.record BASE_PYTHON vllm==0.37.0 [--rocm]

It adds the release's own files and rows, and leaves the others'. If the exit status is 1, the
release has changed something that a profile does not hold, and the cases are printed.
"""

import sys
import tempfile
from pathlib import Path

from repack.engines.chips import CHIPS
from repack.engines.releases import parse_release
from tools.engines.conformance import argument_parser, conforms
from tools.engines.environment import python_of
from tools.engines.profile import record_profile
from tools.engines.registry import record_registry

OLDEST_CAPABILITY = 75


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("release", type=parse_release)
    parser.add_argument("--rocm", action="store_true", help="on AMD's chips too")
    parser.set_defaults(record=True)
    options = parser.parse_args()
    release = options.release
    python = python_of(release, options.python, options.environments)
    chips = [
        chip
        for chip in CHIPS.values()
        if chip.like is None
        and chip.capability >= OLDEST_CAPABILITY
        and (chip.platform == "CUDA" or options.rocm)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        record_registry(release, python)
        record_profile(release, python, chips, Path(scratch))
        print(f"seed {options.seed}", flush=True)
        return int(not conforms(release, python, options, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
