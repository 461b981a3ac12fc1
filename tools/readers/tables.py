"""What the scripts that ask the readers share."""

import gzip
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from repack.model.accepted import KINDS

Json = dict[str, Any]


def succeeds(attempt: Callable[..., object], *arguments: object, **keywords: object) -> bool:
    try:
        attempt(*arguments, **keywords)
    except Exception:  # a reader refuses with whatever its code happens to raise
        return False
    return True


def accepted(validate: Callable[[Any], object], words: Iterable[str] = ()) -> Json | None:
    """Tries each kind of value, and each word. None if the reader takes them all."""
    kinds = [kind for kind, sample in KINDS.items() if succeeds(validate, sample)]
    items = [kind for kind, sample in KINDS.items() if succeeds(validate, [sample, sample])]
    if len(kinds) == len(items) == len(KINDS):
        return None
    if items and "a list" not in kinds:
        kinds.append("a list")
    taken = (
        [] if "text" in kinds else [word for word in sorted({*words}) if succeeds(validate, word)]
    )
    return {"kinds": kinds} | without_empty({"items": items, "words": taken})


def without_empty(row: Json) -> Json:
    return {key: value for key, value in row.items() if value}


def read_table(path: Path) -> Json:
    return json.loads(gzip.decompress(path.read_bytes())) if path.exists() else {}


def write_table(path: Path, rows: Json) -> None:
    """One row to a line, so that `zdiff` shows what a new release changed."""
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in rows.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"{path.name}: {len(rows)} rows, {path.stat().st_size:,} bytes")
