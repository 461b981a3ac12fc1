"""A checkpoint as a set of files: its config, index and tensor headers, and any damage to them."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

from repack import limits, wording
from repack.checkpoint.header import count_entries, fetch_header, parse_header
from repack.checkpoint.json_file import Json, read_json
from repack.checkpoint.manifest import ADAPTER_CONFIG as ADAPTER_CONFIG
from repack.checkpoint.manifest import CONFIG as CONFIG
from repack.checkpoint.manifest import INDEX as INDEX
from repack.checkpoint.manifest import SINGLE_FILE as SINGLE_FILE
from repack.checkpoint.manifest import Manifest, is_weight_file
from repack.checkpoint.store import Store
from repack.checkpoint.tensor import Tensor
from repack.errors import CheckpointError, SourceError
from repack.gc_pause import collecting_rarely

REMOTE_REQUESTS = 16


@dataclass
class Checkpoint:
    store: Store
    config_only: bool = False
    """The source is a lone config.json, so no tensor is expected."""

    config: Json = field(default_factory=dict)
    index: dict[str, str] | None = None
    """The file that the index gives for each tensor."""

    shards: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The tensors of each weight file that was read."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each file that could not be parsed, a message that names it and the cause."""

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest(self.store.tree.keys(), frozenset((self.index or {}).values()))

    @cached_property
    def index_is_exact(self) -> bool:
        """Whether the index gives the right file for every tensor, and lists no other."""
        files: dict[str, str] = {}
        for file, shard in self.shards.items():
            files |= dict.fromkeys(shard, file)
        return files == self.index

    @property
    def lost_shards(self) -> list[str]:
        """The absent files whose tensors are not in other files."""
        absent = self.manifest.absent_shards
        if not absent or not self.index:
            return absent
        lacking = {file for name, file in self.index.items() if name not in self.tensors}
        return [file for file in absent if file in lacking]

    @property
    def is_partial(self) -> bool:
        """Whether a weight file is lost or unreadable, which explains any missing tensor."""
        unreadable = any(name.endswith(".safetensors") for name in self.unreadable)
        return unreadable or bool(self.lost_shards) or CONFIG in self.unreadable

    @property
    def unread_weight_files(self) -> list[str]:
        """Top-level files that hold weights in some form, but are no part of the model."""
        taken = self.shards.keys() | self.unreadable.keys()
        return [name for name in self.store.files if is_weight_file(name) and name not in taken]


@collecting_rarely()
def read_checkpoint(store: Store, config_only: bool = False) -> Checkpoint:
    """Read the config and every header. Damage is recorded, not raised."""
    if CONFIG not in store.files and not any(map(is_weight_file, store.files)):
        lack = f"{store.label} holds no model: it has no {CONFIG} and no weight files"
        inner = sorted(store.folder.glob(f"*/{CONFIG}")) if store.folder else []
        names = wording.listing((path.parent.name for path in inner), "or")
        raise SourceError(f"{lack}. Name a folder inside it: {names}" if inner else lack)
    checkpoint = Checkpoint(store, config_only)
    _read_config(checkpoint)
    _read_index(checkpoint)

    manifest = checkpoint.manifest
    _read_shards(checkpoint, manifest.shards)
    if listed := manifest.indexed:
        series = {name.partition("-of-")[2] for name in listed} - {""}
        unlisted = [name for name in manifest.loose_shards if name not in listed]
        if not manifest.absent_shards:
            unlisted = [name for name in unlisted if name.partition("-of-")[2] in series]
        _adopt_shards(checkpoint, unlisted)

    for shard in checkpoint.shards.values():
        checkpoint.tensors.update(shard)
    checkpoint.unreadable = dict(sorted(checkpoint.unreadable.items()))
    return checkpoint


def _read_config(checkpoint: Checkpoint) -> None:
    if CONFIG not in checkpoint.store.files:
        return
    try:
        checkpoint.config = read_json(checkpoint.store, CONFIG)
    except CheckpointError as error:
        checkpoint.unreadable[CONFIG] = str(error)


def _read_index(checkpoint: Checkpoint) -> None:
    if INDEX not in checkpoint.store.files:
        return
    try:
        checkpoint.index = read_index(checkpoint.store)
    except CheckpointError as error:
        checkpoint.unreadable[INDEX] = str(error)


def read_index(store: Store, limit: int = limits.INDEX_BYTES) -> dict[str, str]:
    """The file of each tensor, with `./a` spelled `a`."""
    files = read_json(store, INDEX, limit, limits.TENSORS).get("weight_map")
    if not isinstance(files, dict) or set(map(type, files.values())) != {str}:
        raise CheckpointError(f"{INDEX}: weight_map must give a file name for each tensor")
    plain = {file: PurePosixPath(file).as_posix() for file in set(files.values())}
    is_plain = all(file == spelling for file, spelling in plain.items())
    return files if is_plain else {name: plain[file] for name, file in files.items()}


def _read_shards(checkpoint: Checkpoint, names: list[str]) -> None:
    for name, header in _fetch_headers(checkpoint, names).items():
        try:
            checkpoint.shards[name] = parse_header(checkpoint.store, name, header)
        except CheckpointError as error:
            checkpoint.unreadable[name] = str(error)


def _fetch_headers(checkpoint: Checkpoint, names: list[str]) -> dict[str, bytes]:
    """The limits hold for all headers together, and are applied before any is parsed."""
    store, headers, entries, size = checkpoint.store, {}, 0, 0

    def fetch(name: str) -> bytes | CheckpointError:
        try:
            return fetch_header(store, name)
        except CheckpointError as error:
            return error

    def fetch_all() -> Generator[bytes | CheckpointError]:
        if store.folder or len(names) < 2:
            yield from map(fetch, names)
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
            yield from pool.map(fetch, names)

    with closing(fetch_all()) as fetched:
        for name, header in zip(names, fetched, strict=True):
            if isinstance(header, CheckpointError):
                checkpoint.unreadable[name] = str(header)
                continue
            headers[name] = header
            entries, size = entries + count_entries(header), size + len(header)
            if entries > limits.TENSORS or size > limits.INDEX_BYTES:
                checkpoint.unreadable[name] = (
                    f"{name}: the model's headers are over the limit of {limits.TENSORS:,} "
                    f"tensors or {wording.size(limits.INDEX_BYTES)}"
                )
                return {}
    return headers


def _adopt_shards(checkpoint: Checkpoint, unlisted: list[str]) -> None:
    """Take the unlisted files that hold nothing but tensors which no listed file has."""
    if not unlisted:
        return
    present = {tensor for shard in checkpoint.shards.values() for tensor in shard}
    _read_shards(checkpoint, unlisted)
    for name in unlisted:
        if not present.isdisjoint(checkpoint.shards.get(name, ())):
            del checkpoint.shards[name]
