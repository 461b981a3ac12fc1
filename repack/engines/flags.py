"""Flags of the engine that get a model past a target, with nothing rewritten."""

from dataclasses import replace
from typing import Any

from repack.engines.predict import predict
from repack.engines.target import Target
from repack.model.model import Model

_FLAGS: dict[str, dict[str, Any]] = {
    "--expert-parallel": {"expert_parallel": True},
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--dtype float16": {"dtype": "float16"},
}


def cure_by_flag(model: Model, target: Target) -> tuple[str, Target] | None:
    """The first flag with which the model passes, and the target with that flag."""
    for flag, changes in _FLAGS.items():
        other = replace(target, **changes)
        if other != target and predict(model, other).verdict == "pass":
            return flag, other
    return None
