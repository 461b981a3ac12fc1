"""Parses the `--target` options of `serve`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from repack import wording
from repack.engines.target import parse_target
from repack.errors import UsageError
from repack.hub.webhook.settings import TargetOptions


def parse_targets(texts: Sequence[str], shared: Mapping[str, Any]) -> tuple[TargetOptions, ...]:
    """One target for each `tp=4,gpu=a100`, on top of `shared`, which stands alone without any."""
    targets = tuple(_parse_target(text, shared) for text in texts) or (dict(shared),)
    for target in targets:
        parse_target(**target)
    return targets


def _parse_target(text: str, shared: Mapping[str, Any]) -> TargetOptions:
    target = dict(shared)
    for part in text.split(","):
        name, has_value, value = part.strip().partition("=")
        key = name.replace("-", "_")
        if key not in shared:
            names = wording.listing((key.replace("_", "-") for key in shared), most=len(shared))
            raise UsageError(f"--target {text}: {name!r} is not one of {names}")
        kind = str if shared[key] is None else type(shared[key])
        try:
            target[key] = msgspec.convert(value if has_value else True, kind, strict=False)
        except msgspec.ValidationError:
            raise UsageError(f"--target {text}: {name} needs a valid value") from None
    return target
