"""Where a checkpoint runs, as it is or after `fix`: one cell for each GPU and TP size."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from repack.engines.gpus import Gpu, find_gpu
from repack.engines.memory.budget import float_bytes, plan_memory
from repack.engines.memory.weights import weight_bytes
from repack.engines.predict import predict
from repack.errors import CheckpointError, FixRefusedError
from repack.rewrite.offer import repair_from_headers
from repack.rewrite.planner.plan import index_source, make_plan
from repack.rewrite.planner.source_index import SourceIndex
from repack.rewrite.request import FixRequest
from repack.validate.finding import Finding
from repack.validate.subject import Subject

TP_SIZES = (1, 2, 4, 8)
GPUS = ("T4", "A10", "A100", "4090", "L40S", "H100", "B200")

Status = Literal["runs", "runs slowly", "fixable", "no", "unknown"]


@dataclass(frozen=True)
class Cell:
    gpu: Gpu
    tp: int
    status: Status
    kernels: dict[str, str]
    """After the fix, if it takes one."""

    weight_bytes: int
    fits: bool | None
    is_lossy: bool = False


def usual_gpus() -> list[Gpu]:
    return [find_gpu(name) for name in GPUS]


def support_matrix(
    subject: Subject, findings: tuple[Finding, ...], gpus: Sequence[Gpu], tp_sizes: Sequence[int]
) -> list[Cell]:
    """`findings` are those of the header rules."""
    model = sample = subject.model
    if model.architecture:
        kinds = SourceIndex(model).kinds
        sample = replace(model, modules={kind: model.modules[kind] for kind in kinds})
    is_damaged = any(f.severity == "error" and not f.predicted for f in findings)
    is_unknown = any(f.verdict == "incomplete" and not f.predicted for f in findings)
    source = source_index = None
    with suppress(FixRefusedError, CheckpointError):
        source = repair_from_headers(subject, findings)
        source_index = index_source(source)

    def cell(gpu: Gpu, tp: int, nbytes: int) -> Cell:
        target = replace(subject.target, gpu=gpu, tp=tp)
        prediction = predict(sample, target)

        def with_memory(status: Status, kernels: dict[str, str], growth: float = 0) -> Cell:
            weights = int(nbytes * (1 + growth))
            memory = plan_memory(model, target, prediction.dtype, weights)
            return Cell(
                gpu, tp, status, kernels, weights, memory.verdict != "fail" if memory else None
            )

        if not is_damaged and prediction.runs:
            if is_unknown or prediction.verdict == "incomplete":
                return with_memory("unknown", {})
            return with_memory("runs slowly" if prediction.slow else "runs", prediction.kernels)
        with suppress(FixRefusedError, CheckpointError):
            if source and source_index:
                plan = make_plan(source, FixRequest([target]), source_index)
                (after,) = plan.draft.predictions
                if after.verdict == "incomplete":
                    return with_memory("unknown", {})
                fixed = with_memory("fixable", after.kernels, plan.draft.growth)
                return replace(fixed, is_lossy=plan.needs_consent)
        return with_memory("no", {})

    width = float_bytes(subject.target.dtype)
    sizes = {tp: weight_bytes(model, replace(subject.target, tp=tp), width) for tp in tp_sizes}
    return [cell(gpu, tp, sizes[tp]) for gpu in gpus for tp in tp_sizes]
