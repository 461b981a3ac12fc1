"""Which setting gives each stretch of a tensor its length, found by varying the settings."""

import re
from functools import cached_property
from typing import Literal, NamedTuple

from repack.errors import CheckpointError
from repack.model.catalog import ModelClass
from repack.model.settings import Settings, UntracedError
from repack.model.slots import Blueprint, Indices

HEADS, KV_HEADS, HEAD_DIM = "num_attention_heads", "num_key_value_heads", "head_dim"
COUNT = re.compile(r"heads?$|heads_per_layer|groups$|head_num$|n_head")
"""Settings that count the heads or groups which ranks take whole."""

AxisKind = Literal["width", "heads", "kv heads"]


class Axis(NamedTuple):
    """A stretch of a side. `key` is the dotted path of the setting that it grows with, if any."""

    key: str | None
    length: int
    unit: int = 1
    """How much longer it gets when the setting goes up by one."""

    kind: AxisKind = "width"


class Heads(NamedTuple):
    heads: int
    kv_heads: int


class Layout(NamedTuple):
    sides: tuple[tuple[Axis, ...], ...]
    """For each side of a tensor, its axes end to end."""

    heads: Heads
    """Those of its layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(axis.length for axis in side) for side in self.sides)


class Axes:
    def __init__(self, model_class: ModelClass, settings: Settings) -> None:
        self._model_class, self._settings = model_class, settings
        self._axes: dict[tuple[str, Indices], list[Axis]] = {}
        self._sides: dict[Blueprint, tuple[tuple[Axis, ...], ...]] = {}
        self.heads_key, self.kv_heads_key, self.head_dim_key = (
            settings.text_key(key) for key in (HEADS, KV_HEADS, HEAD_DIM)
        )
        self.delta_keys = [k for k, kind in model_class.padding.items() if kind == "delta heads"]
        """Those for a delta net's key heads and its value heads, if they can be padded."""
        self._text = settings.text

    @cached_property
    def head_dim(self) -> int:
        text = self._text
        size = text.get(HEAD_DIM) or text.get("hidden_size // c.num_attention_heads")
        return size if type(size) is int else 0

    def heads(self, layer: int | None = None) -> Heads:
        """The attention heads of a layer of the text model."""
        text = self._settings.in_layer(layer).text
        heads = text.get(HEADS) if type(text.get(HEADS)) is int else 1
        return Heads(heads, text.get(KV_HEADS) if type(text.get(KV_HEADS)) is int else heads)

    def counts_heads(self, key: str) -> bool:
        return key in (self.heads_key, self.kv_heads_key)

    def of_formula(self, formula: str, indices: Indices) -> list[Axis]:
        """An axis for each setting that the formula grows with. Those that can be padded lead."""
        if (formula, indices) not in self._axes:
            self._axes[formula, indices] = self._find_axes(formula, indices)
        return self._axes[formula, indices]

    def _find_axes(self, formula: str, indices: Indices) -> list[Axis]:
        length, axes = self._settings.count(formula, indices, most=1 << 62), []
        kinds: dict[str, AxisKind] = {self.kv_heads_key: "kv heads", self.heads_key: "heads"}
        for key, (value, doubled) in self._probes.items():
            try:
                growth = doubled.evaluate(formula, indices) - length
            except (CheckpointError, UntracedError):
                continue
            if growth > 0 and growth % value == 0:
                axes.append(Axis(key, growth, growth // value, kinds.get(key, "width")))
        return axes or [Axis(None, length)]

    def sides(self, blueprint: Blueprint, block: list[Blueprint]) -> tuple[tuple[Axis, ...], ...]:
        """The axes of each side, end to end. `block` is the rest of its MLP or attention."""
        if blueprint not in self._sides:
            formulas = zip(blueprint.spec.shape or (), blueprint.shape or (), strict=True)
            self._sides[blueprint] = tuple(
                self._side(formula, length, blueprint, block) for formula, length in formulas
            )
        return self._sides[blueprint]

    def _side(
        self, formula: str, length: int, blueprint: Blueprint, block: list[Blueprint]
    ) -> tuple[Axis, ...]:
        axes = {axis.key: axis for axis in self.of_formula(formula, blueprint.indices)}
        query, kv = axes.get(self.heads_key), axes.get(self.kv_heads_key)
        if query and kv and query.length + kv.length == length:
            return query, *_split(kv, 2)
        first = next(iter(axes.values()))
        if [*axes] == self.delta_keys and sum(axis.length for axis in axes.values()) == length:
            return self._delta_side(first, axes[self.delta_keys[1]], blueprint)
        if first.length != length:
            return (Axis(None, length),)
        parts = blueprint.spec.placement.parts if blueprint.spec.placement else ()
        if first.kind == "heads" and len(parts) > 1 and formula in (blueprint.spec.shape or ())[:1]:
            return _split(first, len(parts))  # as when every head has its own keys and values
        narrowest = min(
            axis.length
            for other in block
            for side in other.spec.shape or ()
            for axis in self.of_formula(side, other.indices)
            if axis.key == first.key
        )
        is_gated = self._model_class.padding.get(first.key or "") == "width"
        return _split(first, 2) if is_gated and length == 2 * narrowest else (first,)

    def _delta_side(self, keys: Axis, values: Axis, blueprint: Blueprint) -> tuple[Axis, ...]:
        """Queries, keys and values lie end to end, or else together for each key head."""
        placement = blueprint.spec.placement
        if placement is None or len(placement.parts) > 1:
            return *_split(keys, 2), values
        length = keys.length + values.length
        return (Axis(keys.key, length, length * keys.unit // keys.length),)

    @cached_property
    def _probes(self) -> dict[str, tuple[int, Settings]]:
        """For each count and width: its value, and the settings with it doubled."""
        padding, sharing = self._model_class.padding, self._model_class.sharing
        keys = dict.fromkeys([*padding, self.heads_key, self.kv_heads_key, *sharing])
        values = {key: self._settings.get(key) for key in keys if not key.endswith("experts")}
        fixed = {self.head_dim_key: self.head_dim} if self.head_dim else {}
        return {
            key: (value, self._settings.replacing(fixed | {key: 2 * value}))
            for key, value in values.items()
            if type(value) is int and value > 0
        }


def _split(axis: Axis, parts: int) -> tuple[Axis, ...]:
    return (axis._replace(length=axis.length // parts, unit=axis.unit // parts),) * parts
