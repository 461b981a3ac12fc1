"""Needs that edit a setting wherever a checkpoint states it."""

from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.needs import EditJson
from repack.model.settings import with_settings

Path = tuple[str, ...]


def edit_text_settings(model: Model, settings: Json) -> tuple[EditJson, ...]:
    """Sets values of the text model, also where a wrapper repeats them on top."""
    config = model.checkpoint.config
    text = text_config(config)
    nested = () if text is config else settings
    on_top = [k for k in settings if not nested or (k in config and config[k] == text.get(k))]
    return (
        *(EditJson(CONFIG, (key,), settings[key]) for key in on_top),
        *(EditJson(CONFIG, ("text_config", key), settings[key]) for key in nested),
    )


def edit_settings(model: Model, values: Json) -> tuple[EditJson, ...]:
    """Sets values by their dotted paths, under whichever names the config has for them."""
    assert model.architecture
    config = model.checkpoint.config
    edited = with_settings(model.architecture.settings.reading(config), values)
    return tuple(_edits(config, edited, ()))


def _edits(before: Json, after: Json, path: Path) -> Iterator[EditJson]:
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            yield from _edits(before[key], value, (*path, key))
        elif key not in before or before[key] != value:
            yield EditJson(CONFIG, (*path, key), value)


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
    copies = [n for n in SIDE_CONFIGS if n != file and path[0] in model.side_files.json(n)]
    return (
        EditJson(file, root + path, value, delete),
        *(EditJson(name, path, value, delete) for name in copies if len(path) == 1),
    )


def set_quantization(model: Model, settings: Json) -> tuple[EditJson, ...]:
    return tuple(
        edit for key, value in settings.items() for edit in edit_quantization(model, (key,), value)
    )
