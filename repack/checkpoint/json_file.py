"""A checkpoint's JSON files, read within limits."""

import json
import math
from typing import Any

from repack import limits, wording
from repack.checkpoint.store import Store, size_of
from repack.errors import CheckpointError

Json = dict[str, Any]

LFS_POINTER = b"version https://git-lfs"


def read_file(store: Store, name: str, limit: int = limits.CONFIG_BYTES) -> bytes:
    size = size_of(store, name)
    if size > limit:
        raise CheckpointError(
            f"{name}: {wording.size(size)}, over the limit of {wording.size(limit)}"
        )
    content = store.read(name, 0, size)
    refuse_lfs_pointer(name, content)
    return content


def read_json(
    store: Store, name: str, limit: int = limits.CONFIG_BYTES, values: int = limits.JSON_VALUES
) -> Json:
    content = read_file(store, name, limit)
    refuse_crowded(name, content, values)
    too_deep = CheckpointError(f"{name}: nested deeper than {limits.JSON_DEPTH} levels")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{name}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{name}: not a JSON object")
    if _is_too_deep(value):
        raise too_deep
    return value


def refuse_crowded(name: str, content: bytes, values: int = limits.JSON_VALUES) -> None:
    """Three bytes of JSON can cost a hundred of memory, so values are counted before parsing."""
    if len(content) > values and sum(map(content.count, b",[{")) > values:
        raise CheckpointError(f"{name}: more values than the limit of {values:,}")


def dump_json(value: Json) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise CheckpointError(f"{name}: a Git LFS pointer, not the file. Run `git lfs pull`")


def _is_too_deep(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        children = (node.values() if type(node) is dict else node for node in level)
        level = [node for nodes in children for node in nodes if type(node) in (dict, list)]
    return bool(level)


def with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
