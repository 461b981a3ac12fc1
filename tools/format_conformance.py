"""Put small models in ModelOpt's, auto-round's, Quark's and MX formats to vLLM and to `check`.

    python -m tools.format_conformance ORACLE_PYTHON [--seed N] [--count N] [--record FILE]

Geometries, schemes and targets are drawn at random. The exit status is 1 if there is a false pass
or a false error.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random, randrange

import repack
from repack.formats.methods.auto_round import PACKINGS
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import FP8_PER_CHANNEL, FP8_PER_TENSOR, FP8_PER_TOKEN, MXFP4, Encoding
from tests.support.families import family_config
from tests.support.synthetic import integer, write_checkpoint
from tools.agreement import SILENT_FAULTS, short_name
from tools.vllm_oracle import Json

ORACLE = Path(__file__).with_name("vllm_oracle.py")
HOSTS = [(capability, False) for capability in (75, 80, 80, 89, 90, 90, 100, 120)]
HOSTS += [(90, True), (100, True), (120, True)]
FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_moe", "mixtral")
AFTER_LOADING = {"kernel-limit", "kernel-fault", "dtype-refused"}
"""Errors that the oracle stops short of. tools/gpu runs them."""

SCHEMES = {
    **{f"modelopt {name}": ("modelopt", encoding) for name, encoding in ALGORITHMS.items()},
    "mxfp8": ("compressed-tensors", ALGORITHMS["MXFP8"]),
    "quark tensor": ("quark", Encoding("quark-fp8", FP8_PER_TENSOR, FP8_PER_TENSOR)),
    "quark token": ("quark", Encoding("quark-fp8", FP8_PER_CHANNEL, FP8_PER_TOKEN)),
    "quark tensor, token": ("quark", Encoding("quark-fp8", FP8_PER_TENSOR, FP8_PER_TOKEN)),
    "quark channel, tensor": ("quark", Encoding("quark-fp8", FP8_PER_CHANNEL, FP8_PER_TENSOR)),
    "quark w8a16": ("quark", Encoding("quark-fp8", FP8_PER_CHANNEL)),
    "quark w4a4": ("quark", Encoding("quark-mxfp4", MXFP4, replace(MXFP4, dynamic=True))),
    "quark w4a16": ("quark", Encoding("quark-mxfp4", MXFP4)),
}


def draw_case(random: Random) -> Json:
    tp = random.choice((1, 1, 2, 2, 4))

    def width() -> int:
        step = random.choice((16, 32, 64, 128, 32 * tp, 64 * tp, 128 * tp, 128 * tp, 128 * tp))
        return step * random.randint(1, max(2, 512 // step))

    family = random.choice(FAMILIES)
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": random.choice((160, 192, 256, 256, 256, 320, 384, 512, 512)),
        "intermediate_size": width(),
        "num_key_value_heads": random.choice((1, 2, 4)),
        "head_dim": random.choice((32, 64, 128, 128, 128)),
    }
    if family == "qwen3_moe":
        sizes["moe_intermediate_size"] = width()
    scheme = random.choice([*SCHEMES, *["auto-round"] * 7])
    if scheme == "auto-round":
        packing = random.choice([*PACKINGS, *list(PACKINGS)[:2] * 4])
        is_awq = PACKINGS[packing].format == "awq"
        bits = 4 if is_awq else random.choice((2, 3, 4, 4, 4, 4, 8))
        size = random.choice((0, 16, 32, 64, 128, 128, 128))
        scheme = [packing, bits, size, is_awq == (random.random() < 0.15)]
    capability, cuda_toolkit = random.choice(HOSTS)
    return {
        "family": family,
        "sizes": sizes,
        "scheme": scheme,
        "tp": tp,
        "capability": capability,
        "cuda_toolkit": cuda_toolkit,
        "dtype": random.choice(("auto",) * 6 + ("float16",)),
        "expert_parallel": family in FAMILIES[2:] and random.random() < 0.2,
    }


def write_case(case: Json, folder: Path) -> Path:
    if isinstance(case["scheme"], str):
        scheme = SCHEMES[case["scheme"]]
    else:
        packing, bits, size, symmetric = case["scheme"]
        weights = integer(bits, size, symmetric=symmetric)
        scheme = "auto-round", replace(PACKINGS[packing], weights=weights)
    return write_checkpoint(folder, family_config(case["family"], **case["sizes"]), scheme)


def compare(verdict: Json, folder: Path) -> tuple[str, str]:
    """How `check` stands to vLLM's verdict, and the evidence."""
    options = {key: verdict[key] for key in ("tp", "cuda_toolkit", "dtype", "expert_parallel")}
    report = repack.check(folder, depth="headers", gpu=f"sm_{verdict['capability']}", **options)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    fault = verdict["error"] or next(filter(None, map(verdict.get, SILENT_FAULTS)), None)
    if report.verdict == "incomplete":
        return "incomplete", str(fault)
    if fault:
        return "both refuse" if errors else "false pass", str(fault)
    if errors:
        first = min(errors, key=lambda error: error.code in AFTER_LOADING)
        return "after loading" if first.code in AFTER_LOADING else "false error", first.message
    theirs = _kernels(verdict["kernels"])
    ours = _kernels(report.to_dict()["kernels"])
    return "both run" if ours == theirs else "other kernel", f"vLLM: {theirs}; repack: {ours}"


def _kernels(by_role: dict[str, str]) -> Json:
    names = {role: {*map(short_name, each.split("+"))} for role, each in by_role.items()}
    return {role: each for role, each in names.items() if each != {"unquantized"}}


def ask_oracle(python: str, requests: list[Json]) -> list[Json]:
    lines = "".join(json.dumps(request | {"headers": True}) + "\n" for request in requests)
    command = [python, ORACLE, "--batch"]
    reply = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    verdicts = [json.loads(line) for line in reply.stdout.splitlines()]
    if len(verdicts) != len(requests):
        sys.exit(f"The oracle answered {len(verdicts)} of {len(requests)} cases:\n{reply.stderr}")
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python")
    parser.add_argument("--seed", type=int, default=randrange(1_000_000))
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--record", type=Path, help="a .jsonl.gz to keep the verdicts in")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)

    random, tally = Random(options.seed), Counter()
    cases = [draw_case(random) for _ in range(options.count)]
    cases.sort(key=lambda case: (case["capability"], case["cuda_toolkit"]))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_case(case, Path(scratch, str(n))) for n, case in enumerate(cases)]
        requests = [case | {"path": str(path)} for case, path in zip(cases, folders, strict=True)]
        recorded = []
        for case, verdict in zip(cases, ask_oracle(options.python, requests), strict=True):
            if verdict["ok"] is None:
                outcome, detail = "oracle fell short", verdict["error"]
            else:
                outcome, detail = compare(verdict, Path(verdict["path"]))
                kept = {key: verdict.get(key) for key in ("error", "kernels", *SILENT_FAULTS)}
                recorded.append(case | kept)
            tally[outcome] += 1
            if outcome not in ("both run", "both refuse", "after loading"):
                print(f"{outcome}: {detail:.300}\n  {json.dumps(case)}")
    if options.record:
        lines = "".join(json.dumps(verdict) + "\n" for verdict in recorded)
        options.record.write_bytes(gzip.compress(lines.encode(), mtime=0))
    print(dict(sorted(tally.items())))
    return int(bool(tally["false pass"] or tally["false error"]))


if __name__ == "__main__":
    sys.exit(main())
