"""Writes the table of config classes. Run it with the Python that has vLLM installed."""

import dataclasses
import inspect
import json
import os
import re
import typing
from collections import defaultdict
from copy import deepcopy

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", TRANSFORMERS_VERBOSITY="critical")

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.configuration_utils import ALLOWED_LAYER_TYPES
from transformers.models.auto import modeling_auto
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from repack.model.config_classes import CONFIG_CLASSES
from tools.readers.tables import Json, accepted, succeeds, without_empty, write_table

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "su", "llama3", "proportional")
COMMON_FIELDS = {field.name for field in dataclasses.fields(PreTrainedConfig)}


def describe(cls: type[PreTrainedConfig], models: list[str]) -> Json:
    row = {"defaults": defaults_of(cls)}
    if (rope_types := rope_types_of(cls)) is not None:
        row["rope_types"] = rope_types
    return row | without_empty(
        {
            "accepted": accepted_values(cls),
            "aliases": cls.attribute_map,
            "parts": parts_of(cls),
            "layer_types": own_layer_types(cls),
            "rope_ignores_head_dim": rope_ignores_head_dim(cls, rope_types or {}),
            "models": models,
            "suits_vllm_backend": suits_vllm_backend(cls),
        }
    )


def defaults_of(cls: type[PreTrainedConfig]) -> Json:
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    if "rope_parameters" in defaults and isinstance(cls.default_theta, int | float):
        defaults.setdefault("rope_theta", cls.default_theta)
    return {
        key: value
        for key, value in defaults.items()
        if key not in COMMON_FIELDS and succeeds(json.dumps, value, allow_nan=False)
    }


def accepted_values(cls: type[PreTrainedConfig]) -> Json:
    validators = getattr(cls, "__validators__", {})
    found = {}
    for field in dataclasses.fields(cls):

        def validate(value: object, name: str = field.name) -> None:
            for validator in validators.get(name, ()):
                validator(value)

        found[field.name] = accepted(validate, literals(field.type))
    return without_empty(found)


def literals(annotation: object) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in typing.get_args(annotation) for word in literals(argument)]


def parts_of(cls: type[PreTrainedConfig]) -> Json:
    return {
        key: {
            "model_type": spec.model_type or "",
            "is_fixed": issubclass(spec.config_class, PreTrainedConfig),
        }
        for key, spec in cls.sub_configs_defaults.items()
    }


def own_layer_types(cls: type[PreTrainedConfig]) -> list[str]:
    """The words in the class's source that it takes as a type of layer."""
    if not succeeds(cls) or not getattr(config := cls(), "layer_types", None):
        return []
    source = inspect.getsource(inspect.getmodule(cls))
    words = {*re.findall(r'"(\w*(?:attention|mamba|conv|moe|mlp)\w*)"', source)}
    layers = len(config.layer_types)
    return [
        word
        for word in sorted({*words, *config.layer_types} - {*ALLOWED_LAYER_TYPES})
        if succeeds(cls, layer_types=[word] * layers)
    ]


def rope_of(rope_type: str, head_dim: int, partial: float = 1.0) -> Json:
    factors = [1.0] * (int(head_dim * partial) // 2)
    scaling = {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    lengths = {"original_max_position_embeddings": 64}
    return {"rope_type": rope_type, "short_factor": factors, "long_factor": factors} | (
        scaling | lengths
    )


def rope_types_of(cls: type[PreTrainedConfig]) -> Json | None:
    """Only what the class refuses or renames. A refused type is read as nothing."""
    if "rope_parameters" not in {field.name for field in dataclasses.fields(cls)}:
        return None
    if not succeeds(cls) or "rope_type" not in (rope := cls().rope_parameters or {}):
        return {}
    head_dim, partial = head_dim_of(cls()), rope.get("partial_rotary_factor") or 1.0
    sizes = {"head_dim": head_dim} if "head_dim" in defaults_of(cls) else {}
    read_as = {}
    for name in ROPE_TYPES:
        stated = {"rope_parameters": rope_of(name, head_dim, partial)} | sizes
        is_taken = succeeds(cls, **deepcopy(stated))
        read_as[name] = cls(**stated).rope_parameters["rope_type"] if is_taken else ""
    if not read_as["default"]:  # it wants settings of its own, so the refusals say nothing
        return {}
    return {name: read for name, read in read_as.items() if read != name}


def head_dim_of(config: PreTrainedConfig) -> int:
    if succeeds(lambda: config.head_dim + 0):
        return config.head_dim
    is_implied = succeeds(lambda: config.hidden_size // config.num_attention_heads)
    return config.hidden_size // config.num_attention_heads if is_implied else 64


def rope_ignores_head_dim(cls: type[PreTrainedConfig], rope_types: Json) -> bool:
    if not succeeds(cls) or rope_types.get("longrope") == "":
        return False
    usual = head_dim_of(cls())
    return succeeds(cls, head_dim=2 * usual, rope_parameters=rope_of("longrope", usual)) and (
        not succeeds(cls, head_dim=2 * usual, rope_parameters=rope_of("longrope", 2 * usual))
    )


def suits_vllm_backend(cls: type[PreTrainedConfig]) -> bool:
    """The test in vLLM's `_try_resolve_transformers`."""
    name = modeling_auto.MODEL_MAPPING_NAMES.get(cls.model_type, "")
    name = name[0] if isinstance(name, tuple) else name
    if not succeeds(lambda: getattr(transformers, name).is_backend_compatible()):
        return False
    model = getattr(transformers, name)
    return model.is_backend_compatible() or model._can_set_attn_implementation()


def model_classes() -> dict[type, set[str]]:
    classes = defaultdict(set)
    for name, mapping in vars(modeling_auto).items():
        for model_type, models in mapping.items() if name.endswith("_MAPPING_NAMES") else ():
            if model_type in CONFIG_MAPPING:
                models = [models] if isinstance(models, str) else models
                classes[CONFIG_MAPPING[model_type]].update(models)
    return classes


def main() -> None:
    classes = {name: CONFIG_MAPPING[name] for name in CONFIG_MAPPING}
    classes |= {name: _CONFIG_REGISTRY[name] for name in _CONFIG_REGISTRY}
    for cls in list(classes.values()):
        for spec in cls.sub_configs_defaults.values():
            if issubclass(spec.config_class, PreTrainedConfig) and spec.model_type:
                classes.setdefault(spec.model_type, spec.config_class)
    models = model_classes()
    rows = {name: describe(cls, sorted(models[cls])) for name, cls in sorted(classes.items())}
    for name in rows.keys() - CONFIG_MAPPING.keys():
        rows[name]["in_transformers"] = False
    write_table(CONFIG_CLASSES.path, rows)


if __name__ == "__main__":
    main()
