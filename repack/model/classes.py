"""Finds the entry of the table that describes a config."""

import re
from collections.abc import Iterator

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.model.catalog import CONFIG_FORMULAS, MODEL_CLASSES, ModelClass, UnlistedError
from repack.model.settings import TEXT_CONFIG, Settings
from repack.model.wrappers import with_text_model

_HEADLESS = re.compile(
    r"((?<!LMHead)Model|For\w*Classification|ForQuestionAnswering|For\w*RewardModel)$"
)
_INTERCHANGEABLE = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"}
"""Many models borrow these classes, whose tensors are alike, under the other's model type."""


def class_name(config: Json) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def generates(config: Json) -> bool:
    """Whether it predicts tokens. An embedding or reward model has no head, or one of its own."""
    return not _HEADLESS.search(class_name(config))


def find_model_class(config: Json, real: Json | None = None) -> tuple[ModelClass, Settings]:
    """`real` is the config as the real class holds it, where the formulas fall short."""
    name, stated = class_name(config), str(config.get("model_type"))
    # A vendor's own model type, such as kimi_k2, is served by the class that it names.
    # Its config class has defaults of its own, so it must state its sizes.
    is_borrowed = (
        not CONFIG_FORMULAS.get(stated) and {"num_hidden_layers", "hidden_size"} <= config.keys()
    )
    model_type = (_model_type_of(name) if is_borrowed else None) or stated
    formulas, entries = CONFIG_FORMULAS.get(model_type), MODEL_CLASSES.get(model_type)
    if not (formulas and entries):
        is_named = "model_type" in config
        raise UnlistedError(
            f"the architecture {stated!r:.60}" if is_named else "a model of no stated type"
        )
    if not _is_class_of(name, entries[0]):
        raise UnsupportedError(f"the class {name!r:.60}, which is not one of {model_type}'s own")
    settings = Settings(config, formulas)
    if real:
        settings = settings.replacing(dict(_leaves(real, settings)))
    inner = {key: settings.evaluate(f"c.{key}") for key in formulas.sub_configs}
    sub_types = {key: each.formulas.model_type for key, each in inner.items() if each}
    text_type = sub_types.pop(TEXT_CONFIG, None)
    for position, entry in enumerate(entries):
        if sub_types.items() <= entry.sub_types.items():
            if text_type == entry.sub_types.get(TEXT_CONFIG):
                return entry, settings
            return with_text_model(model_type, position, text_type), settings
    raise UnlistedError(f"{model_type} with {', '.join(sub_types.values())}")


def _model_type_of(class_name: str) -> str | None:
    return next(
        (key for key, (entry, *_) in MODEL_CLASSES.items() if class_name in entry.classes), None
    )


def _leaves(real: Json, settings: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in real.items():
        if key in settings.formulas.settings:
            yield prefix + key, value
        elif key in settings.formulas.sub_configs and value and (inner := settings.get(key)):
            yield from _leaves(value, inner, f"{prefix}{key}.")


def _is_class_of(name: str, entry: ModelClass) -> bool:
    """Vendors spell classes in their own case. A draft model or remote code only borrows a type."""
    stem = re.sub(r"For[A-Z]\w+$|LMHeadModel$", "", entry.classes[0]).lower()
    if _HEADLESS.search(name):
        return _HEADLESS.sub("", name).lower() in (stem, f"{stem}text")
    if {name, entry.classes[0]} <= _INTERCHANGEABLE:
        return True
    return not name or name.lower() in (each.lower() for each in entry.classes)
