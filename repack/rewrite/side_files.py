"""What becomes of each file of the source, other than the weights that are written anew."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from repack import limits, wording
from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.folder import is_own_file
from repack.checkpoint.header import has_header, read_header
from repack.checkpoint.json_file import Json, dump_json, read_file
from repack.checkpoint.manifest import (
    CONFIG,
    INDEX,
    MISTRAL_CONFIG,
    QUANTIZATION_CONFIGS,
    SINGLE_FILE,
    WEIGHT_SUFFIXES,
    Manifest,
    is_consolidated,
    is_hidden,
    is_numbered_shard,
    is_weight_file,
)
from repack.checkpoint.tensor import Tensor
from repack.errors import CheckpointError
from repack.formats.methods.detect import parse_method
from repack.formats.methods.method import KEY, Method
from repack.rewrite.planner.plan import Plan
from repack.rewrite.recipe import RECIPE

SET_ASIDE = ".unused"
_COMPARED_BYTES = 8 << 20


@dataclass
class CarriedFiles:
    contents: dict[str, Path | bytes] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)
    """The files of the source that the output lacks, each with the reason."""

    set_aside: list[str] = field(default_factory=list)
    """Weight files that get another name, as a loader would take them for the model."""

    @property
    def nbytes(self) -> int:
        values = self.contents.values()
        return sum(len(v) if isinstance(v, bytes) else v.stat().st_size for v in values)

    @property
    def needs_index(self) -> bool:
        """Without one, vLLM would load these files together with the model."""
        return bool(Manifest(self.contents).engine_weights)

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                shutil.copyfile(content, folder / name)

    def notes(self) -> list[str]:
        notes = []
        if kept := list(filter(is_weight_file, self.contents)):
            notes.append(f"Other weights were copied as they are, unchecked: {_every(kept)}.")
        if self.set_aside:
            notes.append(
                f"Kept with {SET_ASIDE} added to the name, so that no loader "
                f"opens it: {_every(self.set_aside)}."
            )
        for reason in dict.fromkeys(self.left_behind.values()):
            names = [name for name, its in self.left_behind.items() if its == reason]
            notes.append(f"Not copied, as {reason}: {_every(names)}.")
        return notes


def gather_side_files(plan: Plan, config: Json) -> CarriedFiles:
    checkpoint = plan.source.model.checkpoint
    store, carried, stale = checkpoint.store, CarriedFiles(), _stale_files(plan)
    assert store.folder
    for name in sorted(store.tree.keys() - {*checkpoint.shards, INDEX, *plan.source.files}):
        if is_hidden(name):
            if name.endswith(WEIGHT_SUFFIXES):
                carried.left_behind[name] = "it is hidden"
        elif name in stale:
            carried.left_behind[name] = "it describes the model as it was"
        elif not (store.folder / name).exists():
            carried.left_behind[name] = "it is not in the cache"
        elif not is_own_file(store.folder, name):
            carried.left_behind[name] = "it is a link that leads out of the folder"
        elif _is_copy(checkpoint, name):
            carried.left_behind[name] = "the model holds every tensor in it, byte for byte"
        elif _would_pass_for_the_model(name) or _is_junk(checkpoint, name):
            carried.set_aside.append(name)
            carried.contents[_unused_name(checkpoint, name)] = store.folder / name
        else:
            carried.contents[name] = _as_utf8(checkpoint, name) or store.folder / name
    for path in sorted(store.folder.iterdir()):
        if path.is_symlink() and not path.is_file() and not is_hidden(path.name):
            carried.left_behind[path.name] = "it is a link to a folder, or to nothing"

    carried.contents |= {name: new for name, new in plan.source.files.items() if name not in stale}
    if stale.issuperset(QUANTIZATION_CONFIGS):
        for name, content in _output_method(plan, config).side_file_contents().items():
            carried.contents[name] = dump_json(content)
            carried.left_behind.pop(name, None)
    if config != checkpoint.config or CONFIG not in carried.contents:
        carried.contents[CONFIG] = dump_json(config)
    return carried


def _output_method(plan: Plan, config: Json) -> Method:
    """A side file may be the only config, as ModelOpt's can."""
    if config.get(KEY):
        return parse_method(config[KEY])
    return plan.source.model.method if plan.draft.model.method.raw else Method({})


def _stale_files(plan: Plan) -> set[str]:
    stale: set[str] = set()
    if plan.draft.model.method.raw != plan.source.original_labels:
        stale.update(QUANTIZATION_CONFIGS)
    if any(before.encoding != after.encoding for _, before, after in plan.draft.changed()):
        stale.add(RECIPE)
    if plan.draft.changed() and not plan.source.model.checkpoint.manifest.consolidated:
        stale.add(MISTRAL_CONFIG)
    return stale


def _is_copy(checkpoint: Checkpoint, name: str) -> bool:
    """Only safetensors can be shown to be one, as a pickle is never opened."""
    if not name.endswith(".safetensors"):
        return False
    try:
        tensors = read_header(checkpoint.store, name).values()
        return all(_are_equal(tensor, checkpoint.tensors.get(tensor.name)) for tensor in tensors)
    except CheckpointError:
        return False


def _are_equal(a: Tensor, b: Tensor | None) -> bool:
    if b is None or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    pieces = (slice(at, at + _COMPARED_BYTES) for at in range(0, a.nbytes, _COMPARED_BYTES))
    return all(np.array_equal(a.raw()[piece], b.raw()[piece]) for piece in pieces)


def _would_pass_for_the_model(name: str) -> bool:
    is_shard = name == SINGLE_FILE or (name.startswith("model-") and is_numbered_shard(name))
    return is_consolidated(name) or (is_shard and "/" not in name)


def _is_junk(checkpoint: Checkpoint, name: str) -> bool:
    """vLLM may parse the header of any file at the top, and stop at one that has none."""
    return name in checkpoint.manifest.top_safetensors and not has_header(checkpoint.store, name)


def _unused_name(checkpoint: Checkpoint, name: str) -> str:
    while name in checkpoint.store.tree:
        name += SET_ASIDE
    return name


def _as_utf8(checkpoint: Checkpoint, name: str) -> bytes | None:
    """A JSON file that is in another encoding, or has a byte order mark, which loaders refuse."""
    store = checkpoint.store
    if not (name.endswith(".json") and name in store.files):
        return None
    if (encoding := json.detect_encoding(store.read(name, 0, 4))) == "utf-8":
        return None
    return read_file(store, name, limits.INDEX_BYTES).decode(encoding, "replace").encode()


def _every(names: list[str]) -> str:
    return wording.listing(names, most=len(names))
