"""Compares repack's prediction with a verdict of real vLLM."""

import gzip
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repack.checkpoint.checkpoint import CONFIG, read_checkpoint
from repack.checkpoint.source import open_checkpoint
from repack.checkpoint.store import MemoryStore
from repack.checkpoint.writer import Entry, create_shards
from repack.engines.predict import predict
from repack.engines.target import Target, parse_target
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import WeightSpec
from repack.model.model import Model, read_model

Json = dict[str, Any]

FIXTURES = Path(__file__).parents[1] / "fixtures"
REQUEST_KEYS = ("tp", "capability", "dtype", "quantization", "expert_parallel", "cuda_toolkit")
SILENT_FAULTS = ("split_groups", "never_loaded", "partly_loaded")
"""What the oracle observes in a model that vLLM accepts."""

UNSEEN_WITHOUT_WEIGHTS = {
    "mixed-fusion": "the fused layer is built one way, and its other parts cannot be loaded",
    "misread-config": "the layer is built otherwise than it is stored",
    "word-split": "the loader cuts packed tensors between words only",
    "group-split": "the loader expects fewer groups than are stored",
    "block-split": "the loader expects fewer shrunken blocks than it makes",
    "expert-zero-points": "the loader has no place for them, or uses the experts' global numbers",
    "unsupported-format": "AWQ's version and GPTQ's checkpoint_format are not checked",
}
UNSEEN = {
    "dtype-refused": "quantized kernels refuse a dtype only when they are launched",
    "kernel-limit": "the kernel refuses it after loading",
    "kernel-fault": "the kernel computes wrong numbers",
    "routing-settings": "the router loads, and scores its experts with the wrong function",
}
"""The errors that vLLM meets later than the oracle looks, each with its reason."""

_KERNELS = (
    "unquantized", "FlashInfer", "DeepGEMM", "CUTLASS", "Machete", "Marlin", "Humming", "Triton",
    "AWQ",
)  # fmt: skip
_ROLES = {"fused_qkv_a": "qkv_a", "kv_a_proj_with_mqa": "kv_a"}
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
        unseen = UNSEEN | (UNSEEN_WITHOUT_WEIGHTS if model.checkpoint.config_only else {})
        first = min(errors, key=lambda error: error.code in unseen)
        outcome = f"unseen: {first.code}" if first.code in unseen else "false error"
        return Comparison(outcome, True, first.message)

    theirs = {
        _ROLES.get(role, role): "+".join(sorted({*map(short_name, names.split("+"))}))
        for role, names in verdict["kernels"].items()
        if role not in _NOT_COMPARED
    }
    ours = {role: prediction.kernels.get(role) for role in theirs}
    agree = ours == theirs and prediction.dtype == verdict["resolved_dtype"]
    return Comparison("runs", agree, f"vLLM: {theirs}; repack: {ours} in {prediction.dtype}")


def short_name(kernel_class: str) -> str:
    name = re.sub("(?i)trtllm", "FlashInfer", kernel_class).lower()
    return next((kernel for kernel in _KERNELS if kernel.lower() in name), kernel_class)


def target_of(request: Json) -> Target:
    options = {key: request[key] for key in REQUEST_KEYS if key in request}
    return parse_target(gpu=f"sm_{options.pop('capability')}", **options)


def open_case(case: Json, scratch: Path) -> Model:
    """The model that a case is about. One with `weights` is written to `scratch` first."""
    if "checkpoint" in case:
        return read_model(open_checkpoint(FIXTURES / "checkpoints" / case["checkpoint"]))
    if case.get("weights"):
        write_zeros(case["config"], scratch)
        return read_model(open_checkpoint(scratch))
    return read_config(case["config"])


def read_config(config: Json) -> Model:
    store = MemoryStore(CONFIG, {CONFIG: json.dumps(config).encode()})
    return read_model(read_checkpoint(store, config_only=True))


def write_zeros(config: Json, folder: Path) -> None:
    """A checkpoint with every tensor that `config` declares, in a sparse file."""
    model = read_config(config)
    architecture = model.architecture
    assert architecture, model.config_errors
    entries = {
        name: Entry("BF16", slot.blueprint.shape or ())
        for name, slot in architecture.vectors.items()
    }
    for name, module in model.modules.items():
        assert module.slot
        dtype = "F32" if model.method.name == "fp8" and module.declared.weights else "BF16"
        dtype = getattr(FORMATS[module.declared.format], "scale_dtype", dtype)
        spec = WeightSpec(module.slot.blueprint.matrix, module.declared, dtype)
        for suffix, part in full_layout(spec).items():
            entries[f"{name}.{suffix}"] = Entry(part.dtype, part.shape or ())
    folder.mkdir(parents=True)
    create_shards(folder, [entries])
    (folder / CONFIG).write_text(json.dumps(config))


def read_verdicts(path: Path) -> list[Json]:
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def write_verdicts(path: Path, verdicts: Iterable[Json]) -> None:
    lines = (json.dumps(_compact(verdict), separators=(",", ":")) + "\n" for verdict in verdicts)
    path.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


def _compact(verdict: Json) -> Json:
    kept = ("probe", "checkpoint", "config", "weights", *REQUEST_KEYS, "resolved_dtype", "kernels")
    compact = {key: verdict[key] for key in kept if verdict.get(key)} | {"ok": verdict["ok"]}
    compact |= {key: str(verdict[key])[:200] for key in SILENT_FAULTS if verdict.get(key)}
    return compact | ({} if verdict["ok"] else {"error": verdict["error"][:300]})
