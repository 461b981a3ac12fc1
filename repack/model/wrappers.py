"""A wrapper such as LLaVA, around another text model than the one that it was recorded with."""

import re
from functools import cache
from typing import TypeVar

from msgspec.structs import replace

from repack.model.catalog import (
    MODEL_CLASSES,
    Group,
    ModelClass,
    Refusal,
    Scope,
    TensorSpec,
    UnlistedError,
)
from repack.model.inventory import is_loaded
from repack.model.settings import TEXT_CONFIG

Value = TypeVar("Value")

_ROOT = re.compile(r"\bc\b")


@cache
def with_text_model(model_type: str, position: int, text_type: str) -> ModelClass:
    """`position` is that of the wrapper's entry, among those of its model type."""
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
            group.is_tied,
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
