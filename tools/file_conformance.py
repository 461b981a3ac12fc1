"""Asks real vLLM about folders with stray or oddly placed weight files, and about their fixes.

    python -m tools.file_conformance VLLM_PYTHON

It rewrites fixtures/vllm/folders.json, to which the tests hold `check`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import repack
from tests.support.folders import CASES, RECORDED, make_folder

ORACLE = Path(__file__).with_name("vllm_oracle.py")


def ask(python: str, folders: list[Path]) -> list[dict[str, object]]:
    requests = "".join(json.dumps({"path": str(folder)}) + "\n" for folder in folders)
    oracle = subprocess.run(
        [python, ORACLE, "--batch"], input=requests, stdout=subprocess.PIPE, text=True, check=True
    )
    return list(map(json.loads, oracle.stdout.splitlines()))


def main(python: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        sources = [make_folder(case, Path(scratch)) for case in CASES]
        fixed = [repack.fix(source, f"{source}-fixed", gpu="a100").out for source in sources]
        answers = ask(python, sources + fixed)
    loads = [bool(answer["ok"] and not answer.get("never_loaded")) for answer in answers]
    RECORDED.write_text(json.dumps(dict(zip(CASES, loads, strict=False)), indent=2) + "\n")
    refused = [case for case, ok in zip(CASES, loads[len(CASES) :], strict=True) if not ok]
    print(
        f"vLLM loads {sum(loads[: len(CASES)])} of {len(CASES)} folders. Fixes refused: {refused}"
    )
    return bool(refused)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
