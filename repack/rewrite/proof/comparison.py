"""Compares every tensor of two models, across formats and padding."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from repack.checkpoint.tensor import NUMPY_DTYPES, Values
from repack.errors import UnsupportedError
from repack.formats.weight import Weight, strips
from repack.model.geometry import Geometry
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import plain_kv_name, split_wrappers
from repack.model.unstacking import unstacked
from repack.rewrite.proof.alignment import Alignment, side_by_side
from repack.rewrite.proof.exact import are_identical
from repack.rewrite.proof.measure import Difference, Tally, measure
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

    geometries: tuple[Geometry, Geometry] | None
    modules: list[tuple[Module, Module]] = field(default_factory=list)
    tensors: dict[str, tuple[Values | None, Values | None]] = field(default_factory=dict)

    def nbytes(self) -> int:
        tensors = (tensor for pair in self.tensors.values() for tensor in pair if tensor)
        return sum(a.nbytes + b.nbytes for a, b in self.modules) + sum(t.nbytes for t in tensors)


def compare(a: Model, b: Model, workers: Workers, label: str = "Comparing") -> Comparison:
    if bool(a.stacks) != bool(b.stacks):
        with suppress(UnsupportedError):  # each stack is then only on one side
            a, b = (unstacked(model) if model.stacks else model for model in (a, b))
    geometries = None
    if a.architecture and b.architecture:
        geometries = a.architecture.geometry, b.architecture.geometry
    blocks: dict[str, _Block] = defaultdict(lambda: _Block(geometries))
    found: Found = []

    first, second = (
        {stem: model.modules[name] for stem, name in _by_stem(model.modules).items()}
        for model in (a, b)
    )
    if "lm_head" in first or "lm_head" in second:
        first, second = _tied_head(a) | first, _tied_head(b) | second
    for stem, module in (first | second).items():
        if stem in first and stem in second:
            blocks[stem.rpartition(".")[0] or stem].modules.append((first[stem], second[stem]))
        else:
            found.append((module.name, ONLY_IN_FIRST if stem in first else ONLY_IN_SECOND))

    names_a, names_b = _by_stem(a.tensors), _by_stem(b.tensors)
    for stem, name in (names_b | names_a).items():
        owner = stem.removesuffix(".bias")
        parent = owner.rpartition(".")[0] if owner in first else ""
        if not stem.endswith("inv_freq"):  # a cache that loaders compute anew
            pair = a.tensors.get(names_a.get(stem, "")), b.tensors.get(names_b.get(stem, ""))
            blocks[parent or owner].tensors[name] = pair

    for results in workers.run(label, _compare_block, blocks.values(), _Block.nbytes):
        found += results
    differences = {name: difference for name, difference in found if difference}
    return Comparison(len(found), differences, different_settings(a, b))


def _by_stem(names: Collection[str]) -> dict[str, str]:
    """Each name, by what is left without the prefixes that differ between ways of saving."""
    stems = {name: plain_kv_name(split_wrappers(name)[1]) for name in names}
    uses = Counter(stems.values())
    return {stem if uses[stem] == 1 else name: name for name, stem in stems.items()}


def _tied_head(model: Model) -> dict[str, Module]:
    if not (model.architecture and model.architecture.tied):
        return {}
    return {"lm_head": model.modules[f"{model.naming.text}embed_tokens"]}


def _compare_block(block: _Block) -> Found:
    weights = [(a.weight(), b.weight()) for a, b in block.modules]
    roles = [a.slot.role if a.slot and b.slot else None for a, b in block.modules]
    alignment = None
    if block.geometries:
        by_role = {role: pair for role, pair in zip(roles, weights, strict=True) if role}
        alignment = Alignment(by_role, *block.geometries)

    found: Found = []
    biases = {}
    for (module, other), (a, b), role in zip(block.modules, weights, roles, strict=True):
        rows, columns = alignment.of(role) if alignment and role else side_by_side(a, b)
        is_head = other.slot is not None and other.slot.role == "head"
        found.append(((other if is_head else module).name, _compare_weights(a, b, rows, columns)))
        biases[f"{module.name}.bias"] = rows
    for name, (first, second) in block.tensors.items():
        found.append((name, _compare_tensors(name, first, second, biases.get(name))))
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
    scales = (t.array() for suffix, t in weight.companions.items() if "input" in suffix)
    return [weight.spec.encoding.activations, *(s.astype(np.float64).tobytes() for s in scales)]


def _compare_tensors(
    name: str, a: Values | None, b: Values | None, rows: Pairing | None
) -> Difference | None:
    if a is None or b is None:
        lone = a or b
        is_zero_bias = lone and name.endswith(".bias") and not lone.array().any()
        return None if is_zero_bias else ONLY_IN_FIRST if b is None else ONLY_IN_SECOND
    first, second = a.array().reshape(-1), b.array().reshape(-1)
    if rows and rows.lengths == (len(first), len(second)):
        gaps = zip((first, second), rows.unmatched, strict=True)
        if any(values[gap].any() for values, spans in gaps for gap in spans):
            return Difference("its padding is not zero")
        first, second = first[rows.a], second[rows.b]
    elif a.shape != b.shape and (first.size, second.size) != (1, 1):
        return Difference(f"shapes {list(a.shape)} and {list(b.shape)} differ")

    pieces = [(first[strip], second[strip]) for strip in strips(len(first), 8)]
    if a.dtype == b.dtype and all(x.tobytes() == y.tobytes() for x, y in pieces):
        return None
    if not {a.dtype, b.dtype} <= NUMPY_DTYPES.keys() - {"C64"}:
        return Difference("bytes differ")
    tally = Tally()
    for x, y in pieces:
        tally.add(x.astype(np.float64), y.astype(np.float64))
    return tally.difference()
