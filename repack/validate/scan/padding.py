"""Whether rows of zeros are padding: channels or heads that the next module ignores too."""

from repack.errors import CheckpointError
from repack.model.axes import Axis
from repack.model.model import Model
from repack.model.module import Module
from repack.validate.scan.sparsity import live_weights

_WITNESS_ROWS = 8


def is_padding(model: Model, module: Module, rows: slice) -> bool:
    slot = module.slot
    if slot is None or model.architecture is None or slot.role.endswith("router"):
        return True
    if rows.stop - rows.start == 1:
        return True  # trained models have the odd dead channel
    if slot.blueprint.spec.kind in ("Embedding", "Head"):
        is_vocabulary = module.name in (model.naming.embedding, model.naming.head)
        is_at_end = rows.stop >= slot.blueprint.matrix[0]
        return is_at_end or not is_vocabulary or _are_spare_tokens(model, rows)
    offset = 0
    for axis in model.architecture.layout(slot).sides[0]:
        part = slice(max(rows.start - offset, 0), min(rows.stop - offset, axis.length))
        if part.start < part.stop and not _is_ignored(model, module, axis, part):
            return not slot.blueprint.is_text
        offset += axis.length
    return True


def _are_spare_tokens(model: Model, rows: slice) -> bool:
    """Reserved tokens are never trained. A whole run of ordinary ones always is."""
    tokenizer = model.side_files.tokenizer
    if tokenizer is None or rows.stop > (tokenizer.last_id or 0):
        return True
    return any(rows.start <= token.id < rows.stop for token in tokenizer.added_tokens)


def _is_ignored(model: Model, module: Module, axis: Axis, part: slice) -> bool:
    if axis.key is None:
        return False
    consumer = _consumer(model, module, axis)
    if consumer is None or consumer.spec is None:
        return True
    # Heads map onto the consumer's inputs in proportion, whether they are query or KV heads.
    (outputs, inputs), length = consumer.spec.shape, axis.length
    columns = slice(part.start * inputs // length, part.stop * inputs // length)
    try:
        witnesses = live_weights(consumer.weight(), slice(0, min(_WITNESS_ROWS, outputs)))
    except CheckpointError:
        return True
    return bool(witnesses.any() and not witnesses[:, columns].any())  # a blank one proves nothing


def _consumer(model: Model, module: Module, axis: Axis) -> Module | None:
    """The module of the same block, and of the same expert, that takes this axis as its inputs."""
    architecture, slot = model.architecture, module.slot
    assert architecture and slot
    for blueprint in architecture.inventory.blueprints:
        if blueprint.block == slot.blueprint.block and blueprint.spec.kind:
            inputs = architecture.layout(slot._replace(blueprint=blueprint)).sides[1][0]
            are_delta_heads = {inputs.key, axis.key} <= {*architecture.axes.delta_keys}
            are_heads = (inputs.kind, axis.kind) == ("heads", "kv heads")
            if inputs.key == axis.key or are_heads or are_delta_heads:
                return model.modules.get(slot.sibling(module.name, blueprint.spec.name))
    return None
