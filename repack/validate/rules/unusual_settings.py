"""Settings that transformers takes, and that vLLM's own classes may read otherwise."""

import json
import re
from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.model.architecture import Architecture
from repack.model.config_classes import CONFIG_CLASSES, KNOWN_NAMES, Section, sections, text_section
from repack.model.settings import keys_of
from repack.validate.edits import edit_text_settings
from repack.validate.subject import Subject, config_rule

_OFTEN_NULL = re.compile(
    r"token_id|window|lora_rank|head_dim|key_value_heads|softcap|dropout|shared|chunk_size|limit"
)
_USUAL_ACTIVATIONS = {"hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh"}
_SCALED_ROPES = ("linear", "dynamic", "yarn", "longrope", "llama3")
_DERIVED = ("head_dim", "num_key_value_heads")
_BIAS_FLAGS = ("attention_bias", "mlp_bias", "qkv_bias")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@config_rule("warning", remedy="Restore the base model's value, or try the model on the engine.")
def unusual_setting(subject: Subject) -> Iterator[Problem]:
    """A setting has a value with which repack has not seen vLLM build this architecture.

    vLLM's classes fix much that transformers reads from the config, such as the activation, and its
    own config classes check no types. The verdict is `incomplete` at best.
    """
    model, architecture = subject.model, subject.model.architecture
    if architecture is None or not architecture.model_class.is_native:
        return
    for section in sections(model.config):
        for key in _of_another_kind(section):
            path, value = ".".join((*section.path, key)), section.stated[key]
            is_filled_in = value is None and architecture.settings.get(path) is not None
            if architecture.model_class.has_own_config or not is_filled_in:
                yield _unusual(path, value)
    text = text_section(model.config)
    for tower in (each for each in sections(model.config) if each.path not in ((), text.path)):
        rope = tower.stated.get("rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type") in _SCALED_ROPES:
            yield _unusual(".".join((*tower.path, "rope_parameters")), rope)
    if text.config_class is None:
        return
    has_shared = any(b.role.startswith("shared_") for b in architecture.inventory.blueprints)
    if has_shared and text.stated.get("n_shared_experts") == 0:
        yield _unusual("n_shared_experts", 0)
    defaults = text.config_class.defaults
    for key, usual in _USUAL_ACTIVATIONS.items():
        activation = str(text.stated.get(key))
        if defaults.get(key) == usual != activation and _is_common(activation):
            yield _unusual(key, activation)
    for key in () if architecture.experts else _EXPERT_COUNTS:
        if (
            key in defaults
            and not defaults[key]
            and text.stated.get(key) not in (None, defaults[key])
        ):
            yield _unusual(key, text.stated[key])
    if _routes_otherwise(architecture, dense := text.settings.get("first_k_dense_replace")):
        yield _unusual("first_k_dense_replace", dense)
    if text.path and not _is_known_type(named := text.stated.get("model_type", text.model_type)):
        yield _unusual("text_config.model_type", named)
    has_biases = any(name.endswith(".bias") for name in architecture.vectors)
    for key in () if has_biases else _BIAS_FLAGS:
        if text.stated.get(key):
            yield _unusual(key, text.stated[key])
    if architecture.model_class.has_own_config:
        for key, value in _other_defaults(architecture, defaults).items():
            yield Problem(
                REFUSED,
                f"{CONFIG} leaves out {key}, which transformers takes to be {value!r:.40} and "
                "the engine's own config class does not.",
                needs=edit_text_settings(model, {key: value}),
                code="missing-setting",
            )


def _unusual(key: str, value: object) -> Problem:
    return Problem(
        NOT_KNOWN,
        f"{CONFIG}: {key} is {json.dumps(value):.40}, and repack does not know whether the "
        "engine's class for this model takes that.",
    )


def _is_known_type(name: object) -> bool:
    return isinstance(name, str) and name in CONFIG_CLASSES


def _is_common(activation: str) -> bool:
    return activation in KNOWN_NAMES["5"].activations


def _of_another_kind(section: Section) -> Iterator[str]:
    """The keys whose default is a number or a flag, and whose value no class has checked.

    A negative count is one of those.
    """
    config_class = section.config_class
    for key, value in section.stated.items() if config_class else ():
        assert config_class
        usual, accepted = config_class.defaults.get(key), config_class.accepted.get(key)
        kinds = {bool: (bool,), int: (int,), float: (int, float)}.get(type(usual))
        if type(value) is int and value < 0 and key.startswith(("n_", "num_")) and value != usual:
            yield key
        if kinds is None or type(value) in kinds:
            continue
        if value is None and (accepted is None or accepted.takes(None)):
            yield from [key] if usual and not _OFTEN_NULL.search(key) else ()
        elif not config_class.accepted:
            yield key


def _routes_otherwise(architecture: Architecture, dense_layers: object) -> bool:
    """vLLM goes by `first_k_dense_replace`, where transformers goes by `mlp_layer_types`."""
    layers = (each.layer for each in architecture.inventory.blueprints if each.experts)
    first = min((layer for layer in layers if layer is not None), default=architecture.layers)
    return type(dense_layers) is int and first != min(dense_layers, architecture.layers)


def _other_defaults(architecture: Architecture, defaults: Json) -> Json:
    """The sizes that shape tensors, are left out, and have another default in vLLM."""
    text = architecture.text
    formulas = {
        side for each in architecture.inventory.blueprints for side in each.spec.shape or ()
    }
    keys = {key.removeprefix(text.path) for formula in formulas for key in keys_of(formula)}
    return {
        key: text.get(key)
        for key in sorted(keys & defaults.keys())
        if type(text.get(key)) is int
        and text.raw.keys().isdisjoint(name.removeprefix(text.path) for name in text.spellings(key))
        and defaults[key] != text.get(key)
        and key not in _DERIVED
    }
