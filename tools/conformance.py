"""Put fresh cases to real vLLM and to repack, and report where they differ.

    python -m tools.conformance ORACLE_PYTHON [--seed N] [--configs N] [--loads N] [--record DIR]

ORACLE_PYTHON is the interpreter of an environment made from oracle-requirements.txt. The exit
status is 1 if there is a false pass or a false error, or if over 1% of kernels differ.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tools.agreement import FIXTURES, Json, compare, open_case, write_verdicts, write_zeros
from tools.cases import draw_cases

ORACLE = Path(__file__).with_name("vllm_oracle.py")
LEAST_KERNEL_AGREEMENT = 0.99


def gather_cases(seed: int, configs: int, loads: int) -> dict[str, list[Json]]:
    folders = sorted(path.name for path in (FIXTURES / "checkpoints").iterdir() if path.is_dir())
    return {
        "configs": draw_cases(seed, configs),
        "loads": [case | {"weights": True} for case in draw_cases(seed, loads, small=True)],
        "checkpoints": [
            {"checkpoint": name, "tp": tp, "capability": capability, "cuda_toolkit": False}
            for name in folders
            for tp in (1, 2)
            for capability in (80, 90)
        ],
    }


def ask_oracle(python: str, suites: dict[str, list[Json]], scratch: Path) -> list[Json]:
    requests: list[Json] = [
        case | {"suite": suite} for suite, cases in suites.items() for case in cases
    ]
    requests.sort(key=lambda request: (request["capability"], request["cuda_toolkit"]))
    for number, request in enumerate(requests):
        if "checkpoint" in request:
            request["path"] = str(FIXTURES / "checkpoints" / request["checkpoint"])
        elif request.get("weights"):
            write_zeros(request["config"], scratch / f"asked-{number}")
            request["path"] = str(scratch / f"asked-{number}")
    reply = subprocess.run(
        [python, ORACLE, "--batch"],
        input="".join(json.dumps(request) + "\n" for request in requests),
        capture_output=True,
        text=True,
        check=False,
    )
    verdicts = [json.loads(line) for line in reply.stdout.splitlines()]
    if len(verdicts) != len(requests):
        sys.exit(f"The oracle answered {len(verdicts)} of {len(requests)} cases:\n{reply.stderr}")
    return verdicts


def report(suite: str, verdicts: list[Json], scratch: Path) -> bool:
    """Print the tally and every difference. Returns whether the suite conforms."""
    tally: Counter[str] = Counter()
    for number, verdict in enumerate(verdicts):
        if verdict["ok"] is None:
            tally["oracle fell short"] += 1
            print(f"oracle fell short: {verdict['error']:.200}")
            continue
        comparison = compare(verdict, open_case(verdict, scratch / f"{suite}-{number}"))
        tally[comparison.outcome] += 1
        tally["other kernel"] += not comparison.kernels_agree
        if not (comparison.agrees and comparison.kernels_agree):
            print(f"{comparison.outcome}: {comparison.detail}\n  {json.dumps(verdict)}")
    print(f"{suite}: {len(verdicts)} cases, {dict(sorted(tally.items()))}")
    kernels_agree = tally["other kernel"] <= (1 - LEAST_KERNEL_AGREEMENT) * tally["runs"]
    return kernels_agree and not tally["false pass"] and not tally["false error"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--configs", type=int, default=2000, help="cases that are only built")
    parser.add_argument("--loads", type=int, default=500, help="small cases that load weights")
    parser.add_argument("--record", type=Path, help="a folder to keep the verdicts in")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)

    suites = gather_cases(options.seed, options.configs, options.loads)
    conforms = True
    with tempfile.TemporaryDirectory() as scratch:
        answers = ask_oracle(options.python, suites, Path(scratch))
        for suite in suites:
            verdicts = [verdict for verdict in answers if verdict["suite"] == suite]
            if options.record:
                answered = (verdict for verdict in verdicts if verdict["ok"] is not None)
                write_verdicts(options.record / f"{suite}.jsonl.gz", answered)
            conforms &= report(suite, verdicts, Path(scratch))
    return int(not conforms)


if __name__ == "__main__":
    sys.exit(main())
