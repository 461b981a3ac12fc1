"""Compare what whole vLLM did with what repack predicted.

    python -m tools.gpu.summary < results.jsonl

The exit status is 1 if there is a false pass or a false error, or if a control went unnoticed.
"""

import json
import sys
from collections import Counter

from repack.checkpoint.json_file import Json


def behaviour(result: Json) -> str:
    """`right`, `wrong` or `stops`; `runs` with no reference; `no answer` if it ran out of time."""
    if not result["ok"]:
        return "no answer" if result["ok"] is None else "stops"
    if not result["finite"]:
        return "wrong"
    if "distance" not in result:
        return "runs"
    median = max(result["distance"][0], result["distance_short"][0])
    return "right" if median <= result["tolerance"] else "wrong"


def disagreement(result: Json) -> str | None:
    did, verdict = behaviour(result), result["predicted"]["verdict"]
    if result["variant"] == "control":
        return None if did == "wrong" else "unnoticed control"
    if verdict == "pass" and did in ("wrong", "stops"):
        return "false pass"
    return "false error" if verdict == "fail" and did == "right" else None


def main() -> int:
    tally, disagreements = Counter(), 0
    for result in sorted(map(json.loads, sys.stdin), key=lambda result: result["id"]):
        group = result["variant"] if result["variant"] in ("source", "control") else "fix"
        tally[group, result["predicted"]["verdict"], behaviour(result)] += 1
        if kind := disagreement(result):
            disagreements += 1
            detail = result.get("error") or result.get("distance") or "not finite"
            print(f"{kind}: {result['id']}: {detail} {result['findings']}")
    for (group, verdict, did), count in sorted(tally.items()):
        print(f"{group:8}{verdict:12}{did:10}{count:5}")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
