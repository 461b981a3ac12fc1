"""Whether rows of zeros are padding: channels or heads that the next module ignores too."""

from repack.errors import CheckpointError
from repack.model.geometry import ROLE_AXES, Axis, Geometry
from repack.model.model import Model
from repack.model.module import Module

_CONSUMERS: dict[Axis, str] = {
    **dict.fromkeys(("query", "kv", "latent_kv"), "o_proj"),
    **dict.fromkeys(("mlp", "expert", "shared"), "down_proj"),
}
_WITNESS_ROWS = 8


def is_padding(model: Model, module: Module, rows: slice) -> bool:
    slot = module.slot
    if slot is None or model.architecture is None or slot.role == "router":
        return True
    if rows.stop - rows.start == 1:
        return True  # trained models have the odd dead channel
    if slot.role in ("embedding", "head"):
        return rows.stop >= model.architecture.geometry.vocab or _are_spare_tokens(model, rows)
    geometry, offset = model.architecture.geometry, 0
    for axis in ROLE_AXES[slot.role][0]:
        length = geometry.size(axis)
        part = slice(max(rows.start - offset, 0), min(rows.stop - offset, length))
        if part.start < part.stop and not _is_ignored(model, module, geometry, axis, part):
            return False
        offset += length
    return True


def _are_spare_tokens(model: Model, rows: slice) -> bool:
    """Reserved tokens are never trained. A whole run of ordinary ones always is."""
    tokenizer = model.side_files.tokenizer
    if tokenizer is None or rows.stop > (tokenizer.last_id or 0):
        return True
    return any(rows.start <= token.id < rows.stop for token in tokenizer.added_tokens)


def _is_ignored(model: Model, module: Module, geometry: Geometry, axis: Axis, part: slice) -> bool:
    if axis not in _CONSUMERS:
        return False
    parent = module.name.rpartition(".")[0]
    consumer = model.modules.get(f"{parent}.{_CONSUMERS[axis]}") or model.modules.get(
        f"{parent}.w2"
    )
    if consumer is None or consumer.spec is None:
        return True
    # Heads map onto the consumer's inputs in proportion, whether they are query or KV heads.
    (outputs, inputs), length = consumer.spec.shape, geometry.size(axis)
    columns = slice(part.start * inputs // length, part.stop * inputs // length)
    try:
        witnesses = consumer.weight().values(slice(0, min(_WITNESS_ROWS, outputs)))
    except CheckpointError:
        return True
    return bool(witnesses.any() and not witnesses[:, columns].any())  # a blank one proves nothing
