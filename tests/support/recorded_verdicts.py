"""Compares repack's prediction with the verdicts of vLLM 0.36.0 that fixtures/vllm keeps."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repack.checkpoint.source import open_checkpoint
from repack.engines.installed import AFTER_LOADING, WHILE_LOADING
from repack.engines.kernels.names import short_name
from repack.engines.predict import predict
from repack.engines.target import Target, parse_target
from repack.model.model import Model, read_model
from tools.engines.checkpoints import read_config, write_headers
from tools.engines.evidence import ROLES

Json = dict[str, Any]

FIXTURES = Path(__file__).parents[2] / "fixtures"
REQUEST_KEYS = ("tp", "capability", "dtype", "quantization", "expert_parallel", "cuda_toolkit")
SILENT_FAULTS = ("split_groups", "never_loaded", "partly_loaded")
"""What the oracle observes in a model that vLLM accepts."""

_NOT_COMPARED = ("gate", "shared_gate", "tower")


@dataclass(frozen=True)
class Comparison:
    outcome: str
    """`runs`, `refused` or `wrong` if both agree, `unseen: CODE`, `false pass` or `false error`."""

    kernels_agree: bool
    detail: str

    @property
    def agrees(self) -> bool:
        return not self.outcome.startswith("false")


def compare(verdict: Json, model: Model) -> Comparison:
    prediction = predict(model, target_of(verdict))
    errors = prediction.errors
    faults = {key: verdict[key] for key in SILENT_FAULTS if verdict.get(key)}
    if not verdict["ok"] or faults:
        outcome = "false pass" if not errors else "wrong" if verdict["ok"] else "refused"
        return Comparison(outcome, True, str(faults if verdict["ok"] else verdict["error"]))
    if errors:
        unseen = AFTER_LOADING | (WHILE_LOADING if model.checkpoint.config_only else {})
        first = min(errors, key=lambda error: error.code in unseen)
        outcome = f"unseen: {first.code}" if first.code in unseen else "false error"
        return Comparison(outcome, True, first.message)

    theirs = {
        ROLES.get(role, role): "+".join(sorted({*map(short_name, names.split("+"))}))
        for role, names in verdict["kernels"].items()
        if role not in _NOT_COMPARED
    }
    ours = {role: prediction.kernels.get(role) for role in theirs}
    agree = ours == theirs and prediction.dtype == verdict["resolved_dtype"]
    return Comparison("runs", agree, f"vLLM: {theirs}; repack: {ours} in {prediction.dtype}")


def target_of(request: Json) -> Target:
    options = {key: request[key] for key in REQUEST_KEYS if key in request}
    return parse_target(gpu=f"sm_{options.pop('capability')}", **options)


def open_case(case: Json, scratch: Path) -> Model:
    """The model that a case is about. One with `weights` is written to `scratch` first."""
    if "checkpoint" in case:
        return read_model(open_checkpoint(FIXTURES / "checkpoints" / case["checkpoint"]))
    if case.get("weights"):
        write_headers(case["config"], scratch)
        return read_model(open_checkpoint(scratch))
    return read_config(case["config"])


def read_verdicts(path: Path) -> list[Json]:
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
