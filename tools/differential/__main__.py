"""Edits healthy checkpoints at random, and holds what `check` passes to real vLLM.

    python -m tools.differential VLLM_PYTHON [--seed N]... [--edits 2000] [--also FOLDER...]

vLLM is asked about every edit that passes, and about a share of the others, to count false errors.
It exits 1 on a false pass, or if a checkpoint that vLLM loads does not pass unedited.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import msgspec

import repack
from repack.engines.oracle.client import Answer
from repack.errors import RepackError
from tests.support.paths import CHECKPOINTS, EXPORTS
from tools import frontend_oracle
from tools.differential.edits import edit_at_random


class Oracle:
    """One warm process."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def objection(self, folder: Path, *, frontend_only: bool = False) -> str | None:
        """Why vLLM does not serve it: "" if it does, and None if the oracle cannot tell."""
        request = {"path": str(folder), "frontend_only": frontend_only}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = msgspec.json.decode(self._process.stdout.readline(), type=Answer)
        return None if answer.fell_short else " ".join(answer.fault.split())


def check(folder: Path) -> tuple[str, str]:
    """The verdict, and its first reason."""
    try:
        report = repack.check(folder, depth="headers", gpu="h100")
    except RepackError as error:
        return "fail", str(error)
    reasons = (f"{f.code}: {f.message}" for f in report.findings if f.verdict == report.verdict)
    return report.verdict, next(reasons, "")


def healthy(candidates: list[Path], oracle: Oracle, tally: Counter[str]) -> list[Path]:
    sources = []
    for folder in candidates:
        if oracle.objection(folder) == "":
            verdict, reason = check(folder)
            tally["healthy" if verdict == "pass" else "healthy, not passed"] += 1
            if verdict == "pass":
                sources.append(folder)
            else:
                print(f"{verdict} unedited: {folder.name}: {reason:.200}", flush=True)
    return sources


def try_edit(source: Path, folder: Path, random: Random, oracle: Oracle, audit: float) -> str:
    ignored = shutil.ignore_patterns("expected.json", "recipe.yaml")
    shutil.copytree(source, folder, ignore=ignored, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    edit = edit_at_random(folder, random)
    verdict, reason = check(folder)
    if verdict != "pass" and random.random() >= audit:
        return f"{verdict}, not asked"
    objection = oracle.objection(folder, frontend_only=edit.file in frontend_oracle.FILES)
    if objection is None:
        outcome = f"{verdict}, oracle unsure"
    else:
        outcome = f"{verdict}, vLLM {'refuses' if objection else 'loads'}"
    if outcome in ("pass, vLLM refuses", "fail, vLLM loads"):
        why = objection or reason
        print(f"{outcome}: {source.name}/{edit.file}: {edit.description} => {why:.200}", flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--edits", type=int, default=2000)
    parser.add_argument("--audit", type=float, default=0.1, help="the share of the others to ask")
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="more checkpoints")
    args = parser.parse_args()
    command = [args.python, "-m", "tools.frontend_oracle"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    candidates = sorted([*CHECKPOINTS.iterdir(), *EXPORTS.iterdir(), *args.also])
    total: Counter[str] = Counter()
    with (
        subprocess.Popen(command, text=True, **pipes) as process,
        tempfile.TemporaryDirectory() as scratch,
    ):
        oracle = Oracle(process)
        sources = healthy(candidates, oracle, total)
        print(dict(total), flush=True)
        for seed in args.seed or [Random().randrange(1 << 20)]:
            tally: Counter[str] = Counter()
            for number in range(args.edits):
                random, folder = Random(f"{seed} {number}"), Path(scratch, f"{seed}-{number}")
                tally[try_edit(random.choice(sources), folder, random, oracle, args.audit)] += 1
                shutil.rmtree(folder)
            print(f"seed {seed}: {dict(sorted(tally.items()))}", flush=True)
            total += tally
    return bool(total["pass, vLLM refuses"] or total["healthy, not passed"])


if __name__ == "__main__":
    sys.exit(main())
