"""Tells from a commit's files whether it holds a model, and whether its upload is over."""

from repack import limits
from repack.checkpoint.checkpoint import read_index
from repack.checkpoint.manifest import CONFIG, INDEX, Manifest, is_numbered_shard
from repack.checkpoint.store import Store
from repack.errors import CheckpointError

_LARGEST_INDEX = limits.INDEX_BYTES // 8  # this runs in the server, outside the check's limits


def holds_model(store: Store) -> bool:
    has_weights = INDEX in store.files or bool(Manifest(store.files.keys()).top_safetensors)
    return has_weights and CONFIG in store.files


def awaited_file(store: Store) -> str | None:
    """A file that a later commit of the same upload may yet bring."""
    unindexed = Manifest(store.tree.keys())
    if INDEX not in store.files:
        lacks_index = any(map(is_numbered_shard, unindexed.shards))
        return next(iter(unindexed.absent_shards), INDEX if lacks_index else None)
    try:
        indexed = Manifest(store.tree.keys(), set(read_index(store, _LARGEST_INDEX).values()))
    except CheckpointError:
        indexed = unindexed
    # An old index may be whole while the shards of a new model are still arriving.
    return next(iter(unindexed.absent_shards or indexed.absent_shards), None)
