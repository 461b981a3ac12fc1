"""Builds transformers' own class with no weights, for a config that the table cannot follow."""

import copy
import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repack import limits
from repack.checkpoint.json_file import Json
from repack.model.catalog import ConfigFormulas, Group, ModelClass, TensorSpec
from repack.model.classes import class_name
from repack.model.settings import Settings

if TYPE_CHECKING:
    import torch

NOT_RECORDED = "repack has no record of how vLLM builds it"
_COUNT = re.compile(r"layers?$|depth$|experts$|blocks$")


@dataclass(frozen=True)
class Built:
    raw: Json
    settings: Json
    """The config as its class holds it."""

    tensors: list[TensorSpec]
    """Under the names that they are saved with."""

    def as_recorded(self) -> tuple[ModelClass, Settings]:
        model_type = str(self.raw["model_type"])
        groups = [Group((), ((spec,),)) for spec in self.tensors]
        model_class = ModelClass(model_type, [], groups, failure=NOT_RECORDED)
        settings = Settings(self.raw, ConfigFormulas(model_type, {}))
        return model_class, settings.replacing(
            {k: v for k, v in self.settings.items() if not isinstance(v, dict)}
        )


def build(config: Json) -> Built | None:
    """None if transformers has no such class, or cannot build it. No remote code is run."""
    if not (_has_module(str(config.get("model_type"))) and _is_within_limits(config)):
        return None
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model_class: Any = getattr(transformers, class_name(config))
            real = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
                copy.deepcopy(config)
            )
            model = model_class._from_config(real)
            tied = model.all_tied_weights_keys
            own = {name: t for name, t in model.state_dict().items() if name not in tied}
            saved = revert_weight_conversion(model, own)
    except Exception:  # whatever a class that we do not know raises for a config that we do not
        return None
    return Built(config, real.to_dict(), [_spec(name, tensor) for name, tensor in saved.items()])


def _has_module(model_type: str) -> bool:
    """Importing transformers takes seconds, which a type that it lacks should not cost."""
    package = find_spec("transformers")
    if not (package and package.origin and re.fullmatch(r"[\w-]{1,60}", model_type)):
        return False
    return Path(package.origin).with_name("models").joinpath(model_type.replace("-", "_")).is_dir()


def _is_within_limits(config: Json) -> bool:
    return all(
        _is_within_limits(value)
        if isinstance(value, dict)
        else not (type(value) is int and _COUNT.search(key) and value > limits.LAYERS)
        for key, value in config.items()
    )


def _spec(name: str, tensor: "torch.Tensor") -> TensorSpec:
    sides = tuple(map(str, tensor.shape))
    if len(sides) != 2 or not name.endswith(".weight"):
        return TensorSpec(name, sides, holds="floats" if tensor.is_floating_point() else "integers")
    module = name.removesuffix(".weight")
    if module.endswith("lm_head"):
        return TensorSpec(module, sides, "Head")
    return TensorSpec(module, sides, "Embedding" if "embed" in module else "Linear")
