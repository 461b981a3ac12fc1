"""Record a release of an engine: install it, write its profile, and hold `check` to it.

    python -m tools.engines.record BASE_PYTHON vllm==0.37.0 [--rocm]

It adds the rows that the release's profile lacks, and leaves the other releases' files. If the exit
status is 1, the release has changed something that no profile holds, and the cases are printed.
"""

import sys
import tempfile
from pathlib import Path

from repack.engines.releases import parse_release
from tools.engines.answers import Answers
from tools.engines.conformance import HEADING, argument_parser, chips_of, conforms
from tools.engines.profile import record_profile
from tools.engines.registry import record_registry


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("release", type=parse_release)
    parser.add_argument("--rocm", action="store_true", help="on AMD's chips too")
    parser.set_defaults(record=True)
    options = parser.parse_args()
    release = options.release
    chips = chips_of("CUDA") + (chips_of("ROCm") if options.rocm else [])
    with (
        tempfile.TemporaryDirectory() as scratch,
        Answers(release, options.python, options.environments, Path(scratch)) as answers,
    ):
        record_registry(release, answers.python)
        record_profile(answers, chips)
        print(f"seed {options.seed}\n{HEADING}", flush=True)
        return int(not conforms(answers, options))


if __name__ == "__main__":
    sys.exit(main())
