"""The small integer tensors: zero points, group indices and stored shapes."""

from collections.abc import Iterator

import numpy as np

from repack.checkpoint.tensor import Tensor
from repack.engines.problem import Problem
from repack.errors import CheckpointError
from repack.formats.awq import Awq
from repack.formats.bits import WORD_BITS
from repack.formats.format import Format, Parts
from repack.formats.gptq import Gptq
from repack.formats.spec import Quirk, WeightSpec
from repack.formats.weight import groups_in_order
from repack.model.module import Module
from repack.validate.scan import damage
from repack.validate.scan.holes import LEAST_STRETCH

LEAST_ASYMMETRIC_SHARE = 0.1
"""Asymmetric quantizers put far more of their zero points off the midpoint. Damage moves fewer."""


def packed_zero_points(spec: WeightSpec, parts: Parts) -> Tensor | None:
    """An asymmetric module's zero points, if they are stored so that 0 is the lowest code."""
    zeros = parts.get("qzeros") or parts.get("weight_zero_point")
    is_asymmetric = spec.encoding.weights is not None and not spec.scheme.symmetric
    return zeros if zeros and zeros.dtype == "I32" and is_asymmetric else None


def check_zero_points(weight: Format) -> Iterator[Problem]:
    zeros = packed_zero_points(weight.spec, weight.parts)
    if zeros and zeros.nbytes < LEAST_STRETCH and not zeros.raw().any():  # too short for a hole
        yield damage.ZERO_STRETCH.at(weight.module, f"{zeros.name} holds only zero bytes")
    if not isinstance(weight, Gptq | Awq):
        return
    scheme, quirks, name = weight.spec.scheme, weight.spec.encoding.quirks, weight.module
    is_v1 = isinstance(weight, Gptq) and Quirk.V2_ZEROS not in quirks
    as_v1, as_v2 = scheme.midpoint - 1, scheme.midpoint
    usual, other = (as_v1, as_v2) if is_v1 else (as_v2, as_v1)
    if weight.zeros_are_all(usual):
        return
    if isinstance(weight, Gptq) and scheme.symmetric and weight.zeros_are_all(other):
        kind = damage.V2_ZEROS if is_v1 else damage.V1_ZEROS
        yield kind.at(name, f"{name}.qzeros holds {other} throughout")
    elif scheme.symmetric:
        yield from _off_midpoint(weight, usual)
    elif isinstance(weight, Gptq) and is_v1:
        yield from _check_wrapping(weight)


def _off_midpoint(weight: Gptq | Awq, usual: int) -> Iterator[Problem]:
    if isinstance(weight, Gptq):
        fields = weight.stored_zeros.T
    else:
        assert weight.zero_points is not None
        fields = weight.zero_points
    off = (fields != usual) & (weight.scales != 0)  # padding has any zero point
    if not off.any():
        return
    row, group = np.unravel_index(off.argmax(), off.shape)
    is_asymmetric = off.mean() >= LEAST_ASYMMETRIC_SHARE and np.ptp(fields[off]) > 0
    detail = (
        f"{weight.module}.qzeros holds {fields[row, group]} for row {row}, group {group}, "
        f"where a symmetric weight has {usual}"
    )
    kind = damage.ASYMMETRIC_ZEROS if is_asymmetric else damage.STRAY_ZEROS
    yield kind.at(weight.module, detail, int(off.sum()))


def _check_wrapping(weight: Gptq) -> Iterator[Problem]:
    try:
        weight.zero_points  # noqa: B018 (it raises if the bytes have two readings)
    except CheckpointError as error:
        yield damage.AMBIGUOUS_ZEROS.at(weight.module, str(error))
        return
    wrapped = weight.stored_zeros == (1 << weight.bits) - 1
    if not wrapped.any():
        return
    kind = damage.WRAPPED_ZEROS
    if Quirk.CLOBBERING_ZEROS in weight.spec.encoding.quirks:
        ends_word = np.arange(1, wrapped.shape[1] + 1) * weight.bits % WORD_BITS == 0
        if wrapped[:, ~ends_word].any():
            kind = damage.CLOBBERED_ZEROS
    group, row = np.unravel_index(wrapped.argmax(), wrapped.shape)
    detail = f"{weight.module}.qzeros has a field of all ones for row {row}, group {group}"
    yield kind.at(weight.module, detail, int(wrapped.sum()))


def check_group_index(module: Module, weight: Format) -> Iterator[Problem]:
    if (suffix := weight.index) not in weight.parts:
        return
    name, declared = f"{module.name}.{suffix}", module.declared.weights
    try:
        index = weight.group_index
    except CheckpointError as error:
        yield damage.BAD_GROUP_INDEX.at(module.name, str(error))
        return
    if index is None:
        if declared and declared.act_order:
            yield damage.UNUSED_ORDER.at(module.name, f"{name} is in natural order")
        return
    in_order = groups_in_order(len(index), weight.spec.tile[1], np.int32)
    wanted = np.bincount(in_order)
    sizes = np.bincount(index, minlength=len(wanted))
    if (uneven := np.flatnonzero(sizes != wanted)).size:
        group = uneven[0]
        detail = f"{name} gives group {group} {sizes[group]:,} inputs, not {wanted[group]:,}"
        yield damage.BAD_GROUP_INDEX.at(module.name, detail)
    elif suffix == "g_idx" and declared and not declared.act_order:
        first = int((index != in_order).argmax())
        detail = f"{name} puts input {first} in group {index[first]}, not {in_order[first]}"
        yield damage.UNDECLARED_ORDER.at(module.name, detail)


def check_stored_shape(module: Module, weight: Format) -> Iterator[Problem]:
    suffix = "weight_shape" if "weight_shape" in weight.parts else "shape"
    tensor = weight.parts.get(suffix)
    if tensor is None or any(mismatch.suffix == suffix for mismatch in module.reading.mismatches):
        return
    stored, (rows, columns) = tensor.array().reshape(-1)[:3].tolist(), weight.spec.shape
    # With no config to say otherwise, the last word of a row is taken to be full.
    slack = 1 if module.slot else WORD_BITS
    if len(stored) != 2 or stored[0] != rows or not columns - slack < stored[1] <= columns:
        detail = f"{tensor.name} holds {stored}, and the weight is {[rows, columns]}"
        yield damage.STORED_SHAPE.at(module.name, detail)
