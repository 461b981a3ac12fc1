"""Fix every fixture for each TP size and GPU, and have real vLLM load what comes out.

    python -m tools.fix_conformance ORACLE_PYTHON [--allow-lossy] [NAME_OR_FOLDER ...]

The exit status is 1 if vLLM refuses an output, splits a group or leaves a tensor unloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import repack
from tools.agreement import FIXTURES
from tools.conformance import ORACLE

CAPABILITIES = (80, 90)
TP_SIZES = (1, 2, 4, 8)
SYMPTOMS = ("error", "split_groups", "never_loaded", "partly_loaded")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--allow-lossy", action="store_true")
    parser.add_argument("--format")
    arguments = parser.parse_args()
    fixtures = FIXTURES / "checkpoints"
    sources = [fixtures / name for name in arguments.sources] or sorted(fixtures.iterdir())
    options = {"allow_lossy": arguments.allow_lossy, "format": arguments.format}

    requests, refusals = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for capability, source, tp in product(CAPABILITIES, sources, TP_SIZES):
            out = Path(scratch, f"{source.name}-sm{capability}-tp{tp}")
            try:
                repack.fix(source, out, tp=tp, gpu=f"sm_{capability}", **options)
                requests.append({"path": str(out), "tp": tp, "capability": capability})
            except repack.FixRefusedError as refusal:
                refusals[source.name, str(refusal).partition("\n")[0]].append(
                    f"sm{capability}/{tp}"
                )
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        command = [arguments.python, ORACLE, "--batch"]
        answers = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)

    for (name, reason), targets in refusals.items():
        print(f"refused {name} at {', '.join(targets)}: {reason}")
    loaded = 0
    for verdict in map(json.loads, answers.stdout.splitlines()):
        if faults := {key: verdict[key] for key in SYMPTOMS if verdict.get(key)}:
            print(f"FAULT {Path(verdict['path']).name}: {faults}")
        loaded += not faults
    print(f"vLLM loaded {loaded} of {len(requests)} outputs cleanly.")
    return int(loaded != len(requests))


if __name__ == "__main__":
    sys.exit(main())
