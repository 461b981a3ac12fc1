"""Several targets at once, as `--target tp=4,gpu=a100` names each."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args, get_type_hints

import msgspec

from repack import wording
from repack.engines.target import Target, parse_target
from repack.errors import UsageError

MOST_TARGETS = 64

Options = Mapping[str, Any]
Fleet = str | Options | Sequence[str | Options]
"""Each target is a text such as `tp=4,gpu=a100`, or a mapping of the same keywords."""


def parse_fleet(fleet: Fleet, shared: Options, tp_sizes: Sequence[int] = ()) -> list[Target]:
    """A target that states no TP size stands for each of `tp_sizes`, if there are any."""
    stated = [{**shared, "tp": size} for size in tp_sizes] or [dict(shared)]
    options = (each for defaults in stated for each in fleet_options(fleet, defaults))
    return list(dict.fromkeys(parse_target(**each) for each in options))


def fleet_options(fleet: Fleet, shared: Options) -> tuple[dict[str, Any], ...]:
    """Each target's keywords, on top of `shared`, which stands alone if there is no target."""
    entries = [fleet] if isinstance(fleet, str | Mapping) else fleet
    if len(entries) > MOST_TARGETS:
        raise UsageError(f"--target may be given {MOST_TARGETS} times at most")
    return tuple({**shared, **_own_options(entry)} for entry in entries or [{}])


def _own_options(entry: str | Options) -> dict[str, Any]:
    if isinstance(entry, str):
        parts = (part.strip().partition("=") for part in entry.split(","))
        stated: Options = {name: value if has_value else True for name, has_value, value in parts}
    else:
        stated = entry
    kinds = get_type_hints(parse_target) if stated else {}
    kinds.pop("return", None)
    options = {}
    for name, value in stated.items():
        if (key := name.replace("-", "_")) not in kinds:
            names = wording.listing((key.replace("_", "-") for key in kinds), "or", most=len(kinds))
            raise UsageError(f"--target {entry}: {name!r} is not one of {names}")
        kind, *_ = get_args(kinds[key]) or [kinds[key]]
        try:
            options[key] = None if value is None else msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise UsageError(f"--target {entry}: {name} needs a valid value") from None
    return options


def fleet_flags(targets: Sequence[Target]) -> list[str]:
    """The arguments that name these targets to repack."""
    if len(targets) == 1:
        return targets[0].flags()
    texts = (" ".join(target.flags() or ["--tp", "1"]).removeprefix("--") for target in targets)
    return [w for text in texts for w in ("--target", text.replace(" --", ",").replace(" ", "="))]


def short_names(targets: Sequence[Target]) -> list[str]:
    """What tells each target from the others, such as `TP 4, A100`."""
    words = [str(target).split(", ") for target in targets]
    common = set.intersection(*map(set, words))
    return [
        ", ".join(word for word in own if word not in common or word.startswith("TP "))
        for own in words
    ]
