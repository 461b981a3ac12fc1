"""A copy of a checkpoint that holds nothing but its settings and the shapes of its tensors."""

from contextlib import suppress
from pathlib import Path

from repack.checkpoint.checkpoint import CONFIG, Checkpoint
from repack.checkpoint.json_file import Json, dump_json, read_json
from repack.checkpoint.writer import Entry, create_shards
from repack.errors import CheckpointError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.formats.methods.method import KEY, LEGACY_KEY

_PROCESSOR_CONFIGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def write_headers(checkpoint: Checkpoint, folder: Path, *, with_tensors: bool) -> None:
    """The shards are sparse files, which take no room."""
    _write_files(folder, settings_files(checkpoint))
    if with_tensors:
        tensors = checkpoint.tensors
        create_shards(folder, ({name: Entry(t.dtype, t.shape)} for name, t in tensors.items()))


def write_unquantized_config(checkpoint: Checkpoint, folder: Path) -> None:
    _write_files(folder, _without(settings_files(checkpoint), (KEY, LEGACY_KEY, *SIDE_CONFIGS)))


def settings_files(checkpoint: Checkpoint) -> dict[str, Json]:
    """What an engine reads while it builds the model, less any mention of the checkpoint's code."""
    files = {CONFIG: checkpoint.config}
    for name in (*_PROCESSOR_CONFIGS, *SIDE_CONFIGS):
        if name in checkpoint.store.files:
            with suppress(CheckpointError):  # a rule reports it
                files[name] = read_json(checkpoint.store, name)
    return _without(files, ("auto_map",))


def _write_files(folder: Path, files: dict[str, Json]) -> None:
    folder.mkdir()
    for name, settings in files.items():
        (folder / name).write_bytes(dump_json(settings))


def _without(settings: Json, keys: tuple[str, ...]) -> Json:
    """At any depth, as a wrapper's text model has its own."""
    return {
        key: _without(value, keys) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in keys
    }
