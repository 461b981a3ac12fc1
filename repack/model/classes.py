"""Finds the entry of the table that describes a config."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

from msgspec.structs import replace

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.model.catalog import (
    CONFIG_FORMULAS,
    MODEL_CLASSES,
    Group,
    ModelClass,
    Refusal,
    Scope,
    TensorSpec,
)
from repack.model.inventory import is_loaded
from repack.model.settings import Settings

Value = TypeVar("Value")

TEXT_CONFIG = "text_config"
_HEADLESS = re.compile(
    r"((?<!LMHead)Model|For\w*Classification|ForQuestionAnswering|For\w*RewardModel)$"
)
_INTERCHANGEABLE = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"}
"""Many models borrow these classes, whose tensors are alike, under the other's model type."""

_ROOT = re.compile(r"\bc\b")


class UnlistedError(UnsupportedError):
    """The table has no entry for the model type, though transformers may have a class."""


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
        raise UnlistedError(f"the architecture {stated!r:.60}")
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
            is_default = text_type == entry.sub_types.get(TEXT_CONFIG)
            return entry if is_default else _with_text_model(
                model_type, position, text_type
            ), settings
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


@cache
def _with_text_model(model_type: str, position: int, text_type: str) -> ModelClass:
    """A wrapper's entry, with another text model in place of the one that it was recorded with."""
    wrapper, texts = MODEL_CLASSES[model_type][position], MODEL_CLASSES.get(text_type)
    if not texts or texts[0].sub_types or not texts[0].text_prefixes[0]:
        raise UnlistedError(f"{model_type} with the text model {text_type!r:.60}")
    text, own = texts[0], max(wrapper.text_prefixes, key=len)

    def is_text(group: Group) -> bool:
        return any(form[0].name.startswith(own) for form in group.forms)

    embedding = next(group for group in wrapper.groups if is_text(group))
    prefixes = {
        max((p for p in wrapper.text_prefixes if form[0].name.startswith(p)), key=len): form
        for form in embedding.forms
    }
    inner = text.text_prefixes[0]
    groups = [
        Group(
            _nested_scope(group.scope),
            tuple(
                tuple(_nested_spec(spec, inner, prefix, is_loaded(outer)) for spec in form)
                for prefix, outer in prefixes.items()
                for form in group.forms
                if form[0].name.startswith(inner)
            ),
        )
        for group in text.groups
        if group.forms[0][0].kind != "Head"
    ]

    def merged(outer: dict[str, Value], nested: dict[str, Value]) -> dict[str, Value]:
        kept = {key: value for key, value in outer.items() if not key.startswith(TEXT_CONFIG)}
        return kept | {f"{TEXT_CONFIG}.{key}": value for key, value in nested.items()}

    return replace(
        wrapper,
        groups=[*groups, *(group for group in wrapper.groups if not is_text(group))],
        sub_types=wrapper.sub_types | {TEXT_CONFIG: text_type},
        refusals=[
            Refusal(_nested_scope(each.scope), _nested(each.message)) for each in text.refusals
        ],
        failure=wrapper.failure or text.failure,
        sharing=merged(wrapper.sharing, text.sharing),
        padding=merged(wrapper.padding, text.padding),
        ignored_keys=[f"{TEXT_CONFIG}.{key}" for key in text.ignored_keys],
        gpu_refusals=text.gpu_refusals,
        offset_norms=text.offset_norms,
    )


def _nested(formula: str) -> str:
    return _ROOT.sub(f"c.{TEXT_CONFIG}", formula)


def _nested_scope(scope: Scope) -> Scope:
    return tuple((variable, _nested(formula)) for variable, formula in scope)


def _nested_spec(spec: TensorSpec, old: str, new: str, is_found: bool) -> TensorSpec:
    placement = spec.placement
    if placement:
        parts = (replace(p, size=_nested(p.size), heads=_nested(p.heads)) for p in placement.parts)
        placement = replace(
            placement, parts=tuple(parts), layer=new + placement.layer.removeprefix(old)
        )
    return replace(
        spec,
        name=new + spec.name.removeprefix(old),
        shape=spec.shape and tuple(map(_nested, spec.shape)),
        experts=_nested(spec.experts),
        fate=spec.fate if is_found else "refused",
        placement=placement,
    )
