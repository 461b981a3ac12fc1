"""Tells from a commit's files whether it holds a model, and whether its upload is over."""

import re

from repack import limits
from repack.checkpoint.checkpoint import CONFIG, INDEX
from repack.checkpoint.json_file import read_json
from repack.checkpoint.store import Store
from repack.errors import CheckpointError

_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_LARGEST_INDEX = limits.INDEX_BYTES // 8  # this runs in the server, outside the check's limits


def holds_model(store: Store) -> bool:
    has_weights = any(name.endswith(".safetensors") or name == INDEX for name in store.files)
    return has_weights and CONFIG in store.files


def awaited_file(store: Store) -> str | None:
    """A file that a later commit of the same upload may yet bring."""
    for match in filter(None, map(_SHARD.fullmatch, store.files)):
        stem, number, total = match.groups()
        for neighbour in (int(number) - 1, int(number) + 1):
            name = f"{stem}-{neighbour:0{len(number)}}-of-{total}.safetensors"
            if 1 <= neighbour <= int(total) and name not in store.files:
                return name
    if INDEX not in store.files:
        return INDEX if any(map(_SHARD.fullmatch, store.files)) else None
    try:
        listed = read_json(store, INDEX, _LARGEST_INDEX).get("weight_map")
    except CheckpointError:
        return None
    names = map(str, listed.values()) if isinstance(listed, dict) else ()
    return next((name for name in names if name not in store.files), None)
