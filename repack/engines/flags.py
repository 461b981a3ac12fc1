"""Flags of the engine that get a model past a target, with nothing rewritten."""

from collections.abc import Sequence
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


def cure_by_flag(model: Model, targets: Sequence[Target]) -> str | None:
    """The first flag with which every target that refuses the model takes it."""
    failing = [target for target in targets if not predict(model, target).runs]
    for flag, changes in _FLAGS.items() if failing else ():
        if all(predict(model, replace(target, **changes)).verdict == "pass" for target in failing):
            return flag
    return None
