"""Needs that edit a setting wherever a checkpoint states it."""

from contextlib import suppress

from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json, read_json
from repack.errors import CheckpointError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.needs import EditJson

Path = tuple[str, ...]


def text_path(config: Json) -> Path:
    """Where the text model's settings are in config.json."""
    return () if text_config(config) is config else ("text_config",)


def side_configs(model: Model) -> dict[str, Json]:
    """The quantization configs that lie beside config.json, and can be read."""
    store, found = model.checkpoint.store, {}
    for name in SIDE_CONFIGS:
        if name in store.files:
            with suppress(CheckpointError):
                found[name] = read_json(store, name)
    return found


def quantization_place(model: Model) -> tuple[str, Path]:
    """The file of the quantization config that loaders read, and its path in that file."""
    origin = model.method.origin
    if origin in SIDE_CONFIGS:
        return origin, ()
    return CONFIG, (origin,) if model.config.get(origin) else ("text_config", origin)


def edit_quantization(
    model: Model, path: Path, value: object = None, *, delete: bool = False
) -> tuple[EditJson, ...]:
    """Edits the quantization config, and each side file that repeats the key."""
    file, root = quantization_place(model)
    copies = [
        name for name, side in side_configs(model).items() if name != file and path[0] in side
    ]
    return (
        EditJson(file, root + path, value, delete),
        *(EditJson(name, path, value, delete) for name in copies if len(path) == 1),
    )
