"""Compares every tensor of two models, across formats and padding."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from repack.arrays import Array
from repack.checkpoint.tensor import NUMPY_NAMES, Values
from repack.errors import UnsupportedError
from repack.formats.weight import Weight, strips
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import plain_kv_name, stem_of
from repack.model.slots import Blueprint, Slot
from repack.model.unstacking import unstacked
from repack.rewrite.proof.alignment import (
    Alignment,
    Layouts,
    ModulePair,
    are_comparable,
    side_by_side,
)
from repack.rewrite.proof.exact import are_identical
from repack.rewrite.proof.measure import Difference, ErrorTally, measure
from repack.rewrite.proof.pairing import Pairing
from repack.rewrite.proof.settings import different_settings
from repack.rewrite.proof.shuffle import straighten
from repack.workers import Workers

Found = list[tuple[str, Difference | None]]

ONLY_IN_FIRST = Difference("only in the first")
ONLY_IN_SECOND = Difference("only in the second")
OTHER_ACTIVATIONS = Difference("activations are quantized differently", other_activations=True)


@dataclass(frozen=True)
class Comparison:
    compared: int
    """The number of modules and other tensors."""

    differences: Mapping[str, Difference]
    settings: Mapping[str, tuple[object, object]]

    @property
    def same(self) -> bool:
        return not self.settings and not any(d.matters for d in self.differences.values())


@dataclass
class _Block:
    """What two models hold under one parent, such as an MLP. Widths change block by block."""

    modules: list[tuple[Module, Module]] = field(default_factory=list)
    tensors: dict[str, tuple[Values | None, Values | None]] = field(default_factory=dict)
    layouts: dict[str, Layouts] = field(default_factory=dict)
    """By the name in the first model, where both architectures describe a tensor alike."""

    def nbytes(self) -> int:
        tensors = (tensor for pair in self.tensors.values() for tensor in pair if tensor)
        return sum(a.nbytes + b.nbytes for a, b in self.modules) + sum(t.nbytes for t in tensors)


def compare(a: Model, b: Model, workers: Workers, label: str = "Comparing") -> Comparison:
    if bool(a.stacks) != bool(b.stacks):
        with suppress(UnsupportedError):  # each stack is then only on one side
            a, b = (unstacked(model) if model.stacks else model for model in (a, b))
    blocks: dict[str, _Block] = defaultdict(_Block)
    found: Found = []
    layouts = _layout_finder(a, b)

    first, second = (
        {stem: model.modules[name] for stem, name in _by_stem(model.modules).items()}
        for model in (a, b)
    )
    if "lm_head" in first or "lm_head" in second:
        first, second = _tied_head(a) | first, _tied_head(b) | second
    for stem, module in (first | second).items():
        if stem in first and stem in second:
            block = blocks[stem.rpartition(".")[0] or stem]
            block.modules.append((first[stem], second[stem]))
            if both := layouts(first[stem].slot, second[stem].slot):
                block.layouts[first[stem].name] = both
        else:
            found.append((module.name, ONLY_IN_FIRST if stem in first else ONLY_IN_SECOND))

    names_a, names_b = _by_stem(a.tensors), _by_stem(b.tensors)
    for stem, name in (names_b | names_a).items():
        owner = stem.removesuffix(".bias")
        parent = owner.rpartition(".")[0]
        if not stem.endswith("inv_freq"):  # a cache that loaders compute anew
            pair = a.tensors.get(names_a.get(stem, "")), b.tensors.get(names_b.get(stem, ""))
            block = blocks[parent if parent in blocks else owner]
            block.tensors[name] = pair
            if both := layouts(_vector_slot(a, name), _vector_slot(b, names_b.get(stem, ""))):
                block.layouts[name] = both

    for results in workers.run(label, _compare_block, blocks.values(), _Block.nbytes):
        found += results
    differences = {name: difference for name, difference in found if difference}
    return Comparison(len(found), differences, different_settings(a, b))


def _layout_finder(a: Model, b: Model) -> Callable[[Slot | None, Slot | None], Layouts | None]:
    known: dict[tuple[Blueprint, Blueprint], Layouts | None] = {}

    def find(first: Slot | None, second: Slot | None) -> Layouts | None:
        if not (first and second and a.architecture and b.architecture):
            return None
        if (key := (first.blueprint, second.blueprint)) not in known:
            layouts = a.architecture.layout(first), b.architecture.layout(second)
            known[key] = layouts if layouts[0].sides and are_comparable(*layouts) else None
        return known[key]

    return find


def _vector_slot(model: Model, name: str) -> Slot | None:
    return model.architecture.vectors.get(name) if model.architecture else None


def _by_stem(names: Collection[str]) -> dict[str, str]:
    """Each name, by what is left without the prefixes that differ between ways of saving."""
    stems = {name: plain_kv_name(stem_of(name)) for name in names}
    uses = Counter(stems.values())
    return {stem if uses[stem] == 1 else name: name for name, stem in stems.items()}


def _tied_head(model: Model) -> dict[str, Module]:
    if not (
        model.architecture and model.architecture.tied and model.naming.embedding in model.modules
    ):
        return {}
    return {"lm_head": model.modules[model.naming.embedding]}


def _compare_block(block: _Block) -> Found:
    weights = [(a.weight(), b.weight()) for a, b in block.modules]
    pairs = {
        module.name: ModulePair(both, block.layouts[module.name])
        for (module, _), both in zip(block.modules, weights, strict=True)
        if module.name in block.layouts
    }
    alignment = Alignment(pairs.values())
    found: Found = []
    sides = {
        name: alignment.of(block.layouts[name]) for name in block.tensors if name in block.layouts
    }
    for (module, other), (a, b) in zip(block.modules, weights, strict=True):
        pair = pairs.get(module.name)
        rows, columns = alignment.of(pair.layouts) if pair and pair.fits else side_by_side(a, b)
        is_head = other.slot is not None and other.slot.role == "head"
        found.append(((other if is_head else module).name, _compare_weights(a, b, rows, columns)))
        sides[f"{module.name}.bias"] = [rows]
    for name, (first, second) in block.tensors.items():
        found.append((name, _compare_tensors(name, first, second, sides.get(name))))
    return found


def _compare_weights(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> Difference | None:
    a, b, rows, columns = straighten(a, b, rows, columns)
    difference = None if are_identical(a, b, rows, columns) else measure(a, b, rows, columns)
    if _activations(a) == _activations(b):
        return difference
    if difference is None:
        return OTHER_ACTIVATIONS
    reason = difference.reason if difference.matters else OTHER_ACTIVATIONS.reason
    return replace(difference, reason=reason, other_activations=True)


def _activations(weight: Weight) -> list[object]:
    if weight.spec.encoding.activations is None:
        return []
    scales = (t.array() for suffix, t in weight.companions.items() if "input" in suffix)
    return [weight.spec.encoding.activations, *(s.astype(np.float64).tobytes() for s in scales)]


def _compare_tensors(
    name: str, a: Values | None, b: Values | None, sides: list[Pairing] | None
) -> Difference | None:
    if a is None or b is None:
        lone = a or b
        is_zero_bias = lone and name.endswith(".bias") and not lone.array().any()
        return None if is_zero_bias else ONLY_IN_FIRST if b is None else ONLY_IN_SECOND
    first, second = a.array().reshape(-1), b.array().reshape(-1)
    is_moved = sides and any(not side.is_identity for side in sides)
    if (
        sides
        and is_moved
        and [prod(s.lengths[n] for s in sides) for n in (0, 1)] == [len(first), len(second)]
    ):
        if _has_live_padding(first, sides, 0) or _has_live_padding(second, sides, 1):
            return Difference("its padding is not zero")
        first, second = first[_matched(sides, 0)], second[_matched(sides, 1)]
    elif a.shape != b.shape and (first.size, second.size) != (1, 1):
        return Difference(f"shapes {list(a.shape)} and {list(b.shape)} differ")

    pieces = [(first[strip], second[strip]) for strip in strips(len(first), 8)]
    if a.dtype == b.dtype and all(x.tobytes() == y.tobytes() for x, y in pieces):
        return None
    if not {a.dtype, b.dtype} <= NUMPY_NAMES.keys() - {"C64"}:
        return Difference("bytes differ")
    tally = ErrorTally()
    for x, y in pieces:
        tally.add(x.astype(np.float64), y.astype(np.float64))
    return tally.difference()


def _matched(sides: list[Pairing], model: int) -> Array:
    """The flat positions that have a match, in the first or the second model's tensor."""
    grid = np.ix_(*((side.a, side.b)[model] for side in sides))
    return np.ravel(np.ravel_multi_index(grid, [side.lengths[model] for side in sides]))


def _has_live_padding(values: Array, sides: list[Pairing], model: int) -> bool:
    return bool(np.delete(values, _matched(sides, model)).any())
