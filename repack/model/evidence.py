"""The config values that the tensors' shapes contradict, and what the shapes say in their place."""

import re
from collections.abc import Collection, Iterator

from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError
from repack.model.architecture import Architecture
from repack.model.module import Module
from repack.model.settings import Settings, UntracedError, keys_of
from repack.model.slots import Indices

Rows = set[tuple[str, Indices, int]]
"""For each kind of matrix: the formula for its rows, where it holds, and the rows it has."""


def measured_settings(architecture: Architecture, kinds: Collection[list[Module]]) -> Json:
    """The settings that every module disagrees with, and agrees on another value for."""
    settings = architecture.settings
    rows: Rows = {
        (slot.blueprint.spec.shape[0], slot.blueprint.indices, spec.shape[0])
        for module, *_ in kinds
        if (slot := module.slot) and (spec := module.spec) and slot.blueprint.spec.shape
        if module.expected_shape == slot.blueprint.shape
    }
    measured = {}
    for formula, indices, length in sorted(rows):
        if settings.evaluate(formula, indices) != length:
            match [*_explanations(settings, formula, indices, length, rows)]:
                case [(key, value)] if not key.endswith("head_dim"):
                    measured[key] = value

    layers = _stored_layers(architecture, kinds)
    text = architecture.text
    is_fixed = "layer_types" in text.raw or text.get("num_nextn_predict_layers")
    if layers > architecture.layers > 0 and not is_fixed:
        measured[settings.text_key("num_hidden_layers")] = layers
    return measured


def _explanations(
    settings: Settings, formula: str, indices: Indices, length: int, rows: Rows
) -> Iterator[tuple[str, int]]:
    """Each edit of one setting that gives `length`, and suits every matrix that depends on it."""
    keys = keys_of(formula)
    for key in keys:
        if type(value := settings.get(key)) is not int:
            continue
        if not all(settings.is_stated(other) for other in keys if other != key):
            continue  # the other may follow from this one
        try:
            now = settings.evaluate(formula, indices)
            step = settings.replacing({key: value + 1}).evaluate(formula, indices) - now
            if not step or (length - now) % step:
                continue
            edited = settings.replacing({key: value + (length - now) // step})
            if all(edited.evaluate(f, i) == n for f, i, n in rows if key in keys_of(f)):
                yield key, edited.get(key)
        except (CheckpointError, UntracedError):
            continue


def _stored_layers(architecture: Architecture, kinds: Collection[list[Module]]) -> int:
    layer = re.compile(re.escape(architecture.naming.text) + r"layers\.(\d{1,4})\.")
    unlisted = (layer.match(m.name) for kind in kinds if kind[0].slot is None for m in kind)
    return max((int(match[1]) + 1 for match in unlisted if match), default=0)
