"""Opens a source as a model, and refuses one that is too damaged for what follows."""

from repack.checkpoint.card import base_in_card
from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.source import Source, open_checkpoint
from repack.errors import CheckpointError, UnsupportedError, UsageError
from repack.model.model import Model, read_model


def open_model(
    source: Source | Checkpoint, revision: str | None = None, *, download: bool = True
) -> Model:
    if isinstance(source, Checkpoint):
        return read_model(source)
    return read_model(open_checkpoint(source, revision, download=download))


def open_sound(
    source: Source | Checkpoint, revision: str | None = None, *, download: bool = True
) -> Model:
    """A model whose config and headers can be read."""
    model = open_model(source, revision, download=download)
    for damage in (*model.checkpoint.unreadable.values(), *model.config_errors):
        raise CheckpointError(f"{model.label}: {damage}")
    return model


def name_base(base: Source | Checkpoint, model: Model) -> Source | Checkpoint:
    """What `--base` stands for: `auto` is the repo that the model's card names."""
    return f"hf://{base_in_card(model.checkpoint.store)}" if base == "auto" else base


def open_decodable(source: Source | Checkpoint, revision: str | None = None) -> Model:
    """A model whose every weight can be decoded."""
    model = open_sound(source, revision)
    if model.unknown_format:
        raise UnsupportedError(f"{model.label}: repack does not read {model.unknown_format}")
    if not model.checkpoint.tensors:
        raise UsageError(f"{model.label} has no weights")
    try:
        for module in model.modules.values():
            if not module.reading.decodable:
                module.weight()
    except CheckpointError as error:
        raise CheckpointError(f"{model.label}: {error}") from None
    return model
