"""A copy of a checkpoint that holds nothing but its settings and the shapes of its tensors."""

from pathlib import Path

from repack.checkpoint.checkpoint import CONFIG, Checkpoint
from repack.checkpoint.json_file import Json, dump_json, read_json
from repack.checkpoint.writer import Entry, create_shards
from repack.errors import CheckpointError
from repack.formats.methods.detect import SIDE_CONFIGS

_PROCESSOR_CONFIGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def write_headers(checkpoint: Checkpoint, folder: Path, *, with_tensors: bool) -> None:
    """The shards are sparse files, which take no room."""
    _write_settings(checkpoint, folder, checkpoint.config, (*_PROCESSOR_CONFIGS, *SIDE_CONFIGS))
    if with_tensors:
        tensors = checkpoint.tensors
        create_shards(folder, ({name: Entry(t.dtype, t.shape)} for name, t in tensors.items()))


def write_unquantized_config(checkpoint: Checkpoint, folder: Path) -> None:
    config = _without(checkpoint.config, _QUANTIZATION_KEYS)
    _write_settings(checkpoint, folder, config, _PROCESSOR_CONFIGS)


def _write_settings(
    checkpoint: Checkpoint, folder: Path, config: Json, side_files: tuple[str, ...]
) -> None:
    folder.mkdir()
    files = {CONFIG: config}
    for name in filter(checkpoint.store.files.__contains__, side_files):
        try:
            files[name] = read_json(checkpoint.store, name)
        except CheckpointError:
            continue  # a rule reports it
    for name, settings in files.items():
        (folder / name).write_bytes(dump_json(_without(settings, ("auto_map",))))


def _without(settings: Json, keys: tuple[str, ...]) -> Json:
    """At any depth, as a wrapper's text model has its own."""
    return {
        key: _without(value, keys) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in keys
    }
