"""What a model's weights take on each GPU."""

from math import prod

from repack.checkpoint.tensor import DTYPE_BITS
from repack.engines.layers import NOT_LINEAR, quantizes_at_load
from repack.engines.sharding import cut_matrix, least_expert_width
from repack.engines.target import Target
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import Encoding, Matrix, WeightSpec, ceil_div
from repack.model.model import Model
from repack.model.module import Module


def weight_bytes(model: Model, target: Target, float_bytes: int) -> int:
    """On the fullest rank, before a kernel pads them. Draft layers are not loaded."""
    shapes = [tensor.shape for tensor in model.tensors.values()]
    if model.checkpoint.config_only and model.architecture:
        shapes = [slot.blueprint.shape or () for slot in model.architecture.vectors.values()]
    vectors = sum(map(prod, shapes)) * float_bytes
    return vectors + sum(_kind_bytes(kind, model, target, float_bytes) for kind in model.kinds)


def _kind_bytes(kind: list[Module], model: Model, target: Target, float_bytes: int) -> int:
    module, slot, architecture = kind[0], kind[0].slot, model.architecture
    if slot is None or architecture is None or slot.blueprint.shape is None:
        return sum(each.nbytes for each in kind) // target.tp
    if slot.role == "head" and architecture.tied:
        return 0
    count = sum(each.copies for each in kind if each.slot and not each.slot.is_draft)
    if (experts := slot.blueprint.experts) and target.expert_parallel:
        count = count * ceil_div(experts, target.tp) // experts
    shard = cut_matrix(slot.blueprint, architecture, target)
    shape = shard.width, shard.inputs.size
    if experts and (least := least_expert_width(architecture.model_type, target)):
        shape = max(shape[0], least), max(shape[1], least)
    encoding = module.spec.encoding if module.spec else module.declared
    if encoding.weights and encoding.format in FORMATS and all(shape):
        return count * _packed_bytes(shape, encoding)
    is_fp8 = quantizes_at_load(model, target) and slot.role not in NOT_LINEAR
    return count * prod(shape) * (1 if is_fp8 else float_bytes)


def _packed_bytes(shape: Matrix, encoding: Encoding) -> int:
    assert encoding.weights
    parts = full_layout(WeightSpec(shape, encoding, "F16")).values()
    if any(part.shape is None for part in parts):  # a bitmask's values, taken as dense
        return prod(shape) * encoding.weights.bits // 8
    return sum(prod(part.shape or ()) * DTYPE_BITS[part.dtype] for part in parts) // 8
