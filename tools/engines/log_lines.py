"""Records the errors that real engines print for the damaged checkpoints of the tests.

    python -m tools.engines.log_lines vllm=PYTHON sglang=PYTHON

Beside each go the errors that `check` finds there, to which the tests hold `explain`.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import repack
from repack.engines.chips import cuda_chip
from repack.engines.oracle.client import Oracle, Request
from tests.support.faults import CASES
from tests.support.paths import CHECKPOINTS
from tests.support.reported import REPORTED

RECORDED = CHECKPOINTS.parent / "log-lines.json"


def damaged(scratch: Path) -> Iterator[tuple[Path, int]]:
    """Each with a TP size."""
    yield from ((case.write(scratch), 1) for case in CASES if not case.warns)
    for case in REPORTED:
        case.write(scratch / case.write.__name__)
        yield scratch / case.write.__name__, 1
    yield from ((folder, 4) for folder in sorted(CHECKPOINTS.iterdir()))


def main(pythons: dict[str, str]) -> None:
    lines = {}
    with tempfile.TemporaryDirectory() as scratch:
        cases = list(damaged(Path(scratch)))
        for engine, python in pythons.items():
            with Oracle(python, engine, cuda_chip(90)) as oracle:
                for folder, tp in cases:
                    report = repack.check(folder, depth="headers", engine=engine, gpu="h100", tp=tp)
                    codes = {f.code for f in report.findings if f.severity == "error"}
                    answer = codes and oracle.ask(Request(str(folder), tp, reads_values=True))
                    # A bare assertion says nothing without its traceback.
                    if answer and not answer.fell_short and ": " in (answer.error or ""):
                        line = lines.setdefault(
                            answer.error[:300], {"engines": set(), "codes": set()}
                        )
                        line["engines"].add(engine)
                        line["codes"] |= codes
    rows = [{"log": log, **line} for log, line in sorted(lines.items())]
    RECORDED.write_text(json.dumps(rows, indent=1, default=sorted) + "\n")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
