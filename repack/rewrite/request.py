"""What the user asks of `fix`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from repack.engines.target import Target, parse_target
from repack.errors import UsageError
from repack.model.needs import OUTPUT_METHODS

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


@dataclass(frozen=True)
class FixRequest:
    targets: Sequence[Target]
    """In rising order of TP size."""

    format: str | None = None
    channel_scales: bool = False


def parse_request(targets: Sequence[Target], format: str | None, scales: str | None) -> FixRequest:
    if format not in (None, *OUTPUT_METHODS):
        raise UsageError(f"--format must be one of {', '.join(OUTPUT_METHODS)}, not {format!r}")
    if scales not in (None, "channel"):
        raise UsageError(f"--scales must be channel, not {scales!r}")
    if scales and format not in (None, "compressed-tensors"):
        raise UsageError(f"--scales channel writes compressed-tensors, so not --format {format}")
    return FixRequest(sorted(targets, key=lambda target: target.tp), format, bool(scales))


def parse_tp_sizes(tp: int | str | Sequence[int]) -> list[int]:
    if isinstance(tp, str):
        if not re.fullmatch(r"\s*\d{1,6}(\s*,\s*\d{1,6})*\s*", tp):
            raise UsageError(f"--tp must be a number, or a list such as 2,4,8, not {tp!r}")
        tp = [int(size) for size in tp.split(",")]
    sizes = tp if isinstance(tp, Sequence) and tp else [tp]
    return sorted({parse_target(tp=size).tp for size in sizes})  # type: ignore[arg-type]


def parse_size(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip().upper())
    if not match or not float(match[1]):
        raise UsageError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {size!r}")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
