"""A checkpoint as a set of files: its config, index and tensor headers, and any damage to them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from repack import limits, wording
from repack.checkpoint.header import count_entries, fetch_header, parse_header
from repack.checkpoint.json_file import Json, read_json
from repack.checkpoint.store import Store
from repack.checkpoint.tensor import Tensor
from repack.collector import without_collection
from repack.errors import CheckpointError, SourceError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")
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

    @property
    def unread_weight_files(self) -> list[str]:
        """Files that hold weights in some form, but were not taken as part of the model."""
        taken = self.shards.keys() | self.unreadable.keys()
        return [name for name in self.store.files if is_weight_file(name) and name not in taken]


def is_weight_file(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not name.startswith((".", "training_args"))


@without_collection()
def read_checkpoint(store: Store, config_only: bool = False) -> Checkpoint:
    """Read the config and every header. Damage is recorded, not raised."""
    if CONFIG not in store.files and not any(map(is_weight_file, store.files)):
        raise SourceError(f"{store.label} holds no model: it has no {CONFIG} and no weight files")
    checkpoint = Checkpoint(store, config_only)
    _read_config(checkpoint)
    _read_index(checkpoint)

    candidates = _safetensors_files(store)
    listed = set((checkpoint.index or {}).values())
    _read_shards(checkpoint, [name for name in candidates if not listed or name in listed])
    if listed:
        is_stale = not listed <= store.files.keys()
        series = {name.partition("-of-")[2] for name in listed} - {""}
        unlisted = (name for name in candidates if name not in listed)
        _adopt_shards(
            checkpoint, [n for n in unlisted if is_stale or n.partition("-of-")[2] in series]
        )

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
        index = read_json(checkpoint.store, INDEX, limits.INDEX_BYTES, limits.TENSORS)
        files = index.get("weight_map")
        if not isinstance(files, dict) or set(map(type, files.values())) != {str}:
            raise CheckpointError(f"{INDEX}: weight_map must give a file name for each tensor")
        checkpoint.index = files
    except CheckpointError as error:
        checkpoint.unreadable[INDEX] = str(error)


def _safetensors_files(store: Store) -> list[str]:
    names = [name for name in store.files if name.endswith(".safetensors") and is_weight_file(name)]
    names = [name for name in names if not name.startswith("adapter_")]
    # Mistral ships a second copy of the weights, under its own names, beside the usual one.
    return [name for name in names if not name.startswith("consolidated")] or names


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

    with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
        fetched = map(fetch, names) if store.folder else pool.map(fetch, names)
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
                pool.shutdown(cancel_futures=True)
                return {}
    return headers


def _adopt_shards(checkpoint: Checkpoint, unlisted: list[str]) -> None:
    """Take the unlisted files that hold nothing but tensors which no listed file has."""
    present = {tensor for shard in checkpoint.shards.values() for tensor in shard}
    _read_shards(checkpoint, unlisted)
    for name in unlisted:
        if not present.isdisjoint(checkpoint.shards.get(name, ())):
            del checkpoint.shards[name]
