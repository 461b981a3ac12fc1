"""Asks real vLLM about folders with stray or oddly placed weight files, and about their fixes.

    python -m tools.engines.folders VLLM_PYTHON

It rewrites fixtures/vllm/folders.json, to which the tests hold `check`.
"""

import json
import sys
import tempfile
from pathlib import Path

import repack
from repack.engines.chips import CHIPS
from repack.engines.oracle.client import Answer, Oracle, Request
from repack.engines.releases import VLLM
from tests.support.folders import CASES, RECORDED, make_folder


def ask(python: str, folders: list[Path]) -> list[Answer]:
    with Oracle(python, VLLM, CHIPS["sm_80"]) as oracle:
        return [oracle.ask(Request(str(folder), reads_values=True)) for folder in folders]


def main(python: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        sources = [make_folder(case, Path(scratch)) for case in CASES]
        fixed = [repack.fix(source, f"{source}-fixed", gpu="a100").out for source in sources]
        answers = ask(python, sources + fixed)
    loads = [answer.is_sound for answer in answers]
    RECORDED.write_text(json.dumps(dict(zip(CASES, loads, strict=False)), indent=2) + "\n")
    refused = [case for case, ok in zip(CASES, loads[len(CASES) :], strict=True) if not ok]
    print(
        f"vLLM loads {sum(loads[: len(CASES)])} of {len(CASES)} folders. Fixes refused: {refused}"
    )
    return bool(refused)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
