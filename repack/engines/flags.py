"""Flags of the engine that get a model past a target, with nothing rewritten."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repack.engines.features import HUMMING_FP8
from repack.engines.predict import Prediction, predict
from repack.engines.target import Target
from repack.model.model import Model

_FLAGS: dict[str, dict[str, Any]] = {
    "--expert-parallel": {"expert_parallel": True},
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--dtype float16": {"dtype": "float16"},
}


def cure_by_flag(model: Model, targets: Sequence[Target]) -> str | None:
    """The first flag with which every target that refuses the model takes it."""
    failing = [target for target in targets if not predict(model, target).runs]
    for flag, changes in _FLAGS.items() if failing else ():
        if all(predict(model, replace(target, **changes)).verdict == "pass" for target in failing):
            return flag
    return None


def channel_scale_advice(prediction: Prediction) -> list[str]:
    """Which flag gives per-channel FP8 to Marlin, if the target may choose Humming for it."""
    kernels = prediction.kernels.values()
    if not prediction.target.release.has(HUMMING_FP8) or (kernels and "Humming" not in kernels):
        return []
    return [
        "On GPUs without FP8 hardware (before sm89) vLLM runs per-channel FP8 on Humming, and on "
        "later ones on CUTLASS. For Marlin, serve with --linear-backend marlin."
    ]
