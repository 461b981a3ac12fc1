"""A module: what the config declares for it, beside what its tensors hold."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from repack.checkpoint.tensor import DTYPE_BITS, FLOAT_DTYPES, Tensor, Values
from repack.errors import CheckpointError
from repack.formats import bitmask
from repack.formats.format import Format, Parts
from repack.formats.reading import FORMATS, SUFFIXES, Reading, find_mismatches
from repack.formats.spec import Encoding, Matrix, Scheme, WeightSpec
from repack.model.slots import Blueprint, Slot
from repack.model.stacks import Stack, unstacked_names


class Kind(NamedTuple):
    """What is true of one module holds for all of its kind, so each kind is judged once."""

    reading: Reading
    blueprint: Blueprint | None


@dataclass(slots=True)
class Module:
    name: str
    slot: Slot | None
    """None for a module that the architecture does not list."""

    declared: Encoding
    parts: Parts
    reading: Reading
    stack: Stack | None = None
    """The stack that it is an expert of. Its name is then `STACK.E`, and its parts are slices."""

    @property
    def kind(self) -> Kind:
        return Kind(self.reading, self.slot and self.slot.blueprint)

    @property
    def expert(self) -> int:
        """Its place in its stack."""
        return int(self.name.rpartition(".")[2])

    @property
    def is_stacked(self) -> bool:
        """Whether it is an expert of a stack, or would be once a lone config's model is saved."""
        return bool(self.stack or (self.slot and self.slot.blueprint.is_stacked))

    @property
    def expected_shape(self) -> Matrix | None:
        return self.slot.blueprint.stored_shape(self.parts) if self.slot else None

    @property
    def copies(self) -> int:
        """How many modules it stands for, which is more than one only in a lone config."""
        return self.slot.copies if self.slot else 1

    @property
    def fused_name(self) -> str:
        """What vLLM calls the layer that holds it."""
        return self.slot.fused_name if self.slot else self.name

    @property
    def listed_names(self) -> list[str]:
        """What loaders call it when they look it up in a quantization config."""
        return unstacked_names(self.name) if self.is_stacked else [self.name]

    @property
    def spec(self) -> WeightSpec | None:
        return self.reading.spec

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parts.values())

    def mismatched_parts(self, kind: str) -> tuple[str, ...]:
        """The suffixes of the tensors that have this kind of mismatch."""
        return tuple(
            mismatch.suffix for mismatch in self.reading.mismatches if mismatch.kind == kind
        )

    def weight(self) -> Format:
        """A fresh reader of the values. It caches scales, so let it go after use."""
        spec = self.reading.spec
        if spec is None or not self.reading.decodable:
            mismatch = self.reading.mismatches[0]
            fault = "is missing" if mismatch.kind == "missing" else f"has the wrong {mismatch.kind}"
            raise CheckpointError(f"{self.name}.{mismatch.suffix} {fault}")
        parts = self.parts
        if self.reading.mismatches and (unexpected := self.mismatched_parts("unexpected")):
            parts = {suffix: part for suffix, part in parts.items() if suffix not in unexpected}
        return FORMATS[spec.encoding.format](self.name, spec, parts)


def sort_tensors(
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, Slot],
    is_rotation: Callable[[str], bool],
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Values]]:
    """The parts of each module with a matrix, and every other tensor."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others: dict[str, Values] = {}
    for name, tensor in tensors.items():
        owner, _, suffix = name.rpartition(".")
        if suffix in SUFFIXES and (suffix != "scale" or _holds_codes(tensors, owner)):
            groups[owner][suffix] = tensor
        else:
            others[name] = tensor

    for owner in [owner for owner in groups if owner not in matrices]:
        parts = groups[owner]
        if _is_sparse_vector(parts):
            others[owner] = bitmask.SparseVector(parts["compressed"], parts["bitmask"])
        elif owner.endswith(".weight") and parts.keys() <= {*bitmask.Bitmask.suffixes}:
            groups[owner.removesuffix(".weight")] |= parts  # compressed-tensors 0.5's names
        elif (
            owner
            and not (owner.endswith("norm") or is_rotation(f"{owner}.weight"))
            and _is_matrix(parts)
        ):
            continue
        else:
            others |= {f"{owner}.{suffix}".lstrip("."): part for suffix, part in parts.items()}
        del groups[owner]
    return dict(groups), others


def mark_misshapen_scales(modules: Iterable[Module], stated: Collection[Encoding]) -> None:
    """Mark as misshapen the modules that only fit a coarser scheme than their fellows.

    Half of a scale tensor looks like groups of twice the size. That reading is believed only if
    it fits every module that the config treats alike, or is `stated` somewhere in the config.
    """
    kinds: dict[Reading, list[Module]] = defaultdict(list)
    for module in modules:
        if module.declared.weights and module.spec and module.spec.encoding.weights:
            kinds[module.reading].append(module)
    for members in kinds.values():
        declared, spec = members[0].declared, members[0].spec
        assert spec and declared.weights
        if spec.encoding.format != declared.format or not _is_coarser(spec, declared.weights):
            continue
        if spec.encoding in stated:
            continue
        fellows = (m[0].spec for m in kinds.values() if m[0].declared == declared)
        if all(fellow and _fits(spec.scheme, fellow) for fellow in fellows):
            continue
        as_declared = replace(spec, encoding=replace(spec.encoding, weights=declared.weights))
        reading = Reading(as_declared, find_mismatches(as_declared, members[0].parts))
        for module in members:
            module.reading = reading


def _is_coarser(spec: WeightSpec, declared: Scheme) -> bool:
    (rows, groups), (declared_rows, declared_groups) = spec.grid, declared.grid(spec.shape)
    return spec.scheme.bits < declared.bits or rows * groups < declared_rows * declared_groups


def _fits(scheme: Scheme, spec: WeightSpec) -> bool:
    return scheme.bits == spec.scheme.bits and scheme.grid(spec.shape) == spec.grid


def _holds_codes(tensors: Mapping[str, Tensor], owner: str) -> bool:
    """Beside floats, a tensor that is just called `scale` is a parameter of the model's own."""
    weight = tensors.get(f"{owner}.weight")
    return weight is not None and weight.dtype not in FLOAT_DTYPES


def _is_sparse_vector(parts: Parts) -> bool:
    return (
        "compressed" in parts
        and "bitmask" in parts
        and len(parts["bitmask"].shape) == 1
        and DTYPE_BITS[parts["compressed"].dtype] >= 8
    )


def _is_matrix(parts: Parts) -> bool:
    weight = parts.get("weight")
    if weight is not None:
        return len(weight.shape) == 2 and (len(parts) > 1 or weight.dtype.startswith(("F", "BF")))
    return any(format.main in parts for format in FORMATS.values())
