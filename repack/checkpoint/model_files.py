"""The files that make up a model, with those that its own files point to."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.json_file import read_file, read_json
from repack.checkpoint.manifest import ADAPTER_CONFIG, CONFIG, INDEX, PICKLE_INDEX, SINGLE_FILE
from repack.checkpoint.store import Store
from repack.errors import CheckpointError

_PIPELINE = "modules.json"
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.([\w.]*)[ \t]+import[ \t]+(.*)", re.MULTILINE)


class _Stage(msgspec.Struct):
    path: str = ""


def model_files(checkpoint: Checkpoint) -> list[str]:
    """All that some loader reads to run the model."""
    manifest = checkpoint.manifest
    weights = {*manifest.shards, *checkpoint.shards}
    weights.update(filter(manifest.consolidated.__contains__, manifest.engine_weights))
    weights = weights or {*checkpoint.unread_weight_files, PICKLE_INDEX, ADAPTER_CONFIG}
    names = {*weights, *side_files(checkpoint), *_pipeline_files(checkpoint.store)}
    return sorted(names & checkpoint.store.tree.keys())


def side_files(checkpoint: Checkpoint) -> list[str]:
    """The model's files that hold no weights."""
    manifest = checkpoint.manifest
    index = [INDEX] if INDEX in manifest.names else []
    return [*index, *manifest.settings_files, *manifest.tokenizer_files, *code_files(checkpoint)]


def code_files(checkpoint: Checkpoint) -> list[str]:
    """The Python files that an `auto_map` names, and those that they import. None is run."""
    store = checkpoint.store
    if not any(name.endswith(".py") for name in store.files):
        return []
    found: set[str] = set()
    modules = list(_mapped_modules(checkpoint))
    while modules:
        name = f"{modules.pop()}.py"
        if name in store.tree and name not in found:
            found.add(name)
            modules += _imported_modules(store, name)
    return sorted(found)


def _mapped_modules(checkpoint: Checkpoint) -> Iterator[str]:
    manifest = checkpoint.manifest
    for name in (*manifest.settings_files, *manifest.tokenizer_files):
        if name.endswith(CONFIG):
            with suppress(CheckpointError):
                yield from _modules_in(read_json(checkpoint.store, name).get("auto_map"))


def _modules_in(auto_map: object) -> Iterator[str]:
    match auto_map:
        case str():
            yield auto_map.rpartition(".")[0]
        case dict():
            yield from _modules_in(list(auto_map.values()))
        case list():
            for entry in auto_map:
                yield from _modules_in(entry)


def _imported_modules(store: Store, name: str) -> Iterator[str]:
    with suppress(CheckpointError):
        code = read_file(store, name).decode(errors="replace")
        for module, imported in _RELATIVE_IMPORT.findall(code):
            for each in [module] if module else re.findall(r"\w+", imported):
                yield posixpath.join(posixpath.dirname(name), each.replace(".", "/"))


def _pipeline_files(store: Store) -> Iterator[str]:
    """What sentence-transformers runs after the model, such as pooling and a dense head."""
    if _PIPELINE in store.files:
        with suppress(CheckpointError, msgspec.DecodeError, RecursionError):
            for stage in msgspec.json.decode(read_file(store, _PIPELINE), type=list[_Stage]):
                for name in (CONFIG, SINGLE_FILE, "pytorch_model.bin"):
                    yield f"{stage.path}/{name}"
