"""repack.toml in the working folder: a team's defaults for the command line."""

from pathlib import Path
from typing import Any

import click

from repack import wording
from repack.errors import UsageError

FILE = Path("repack.toml")
_NOT_DEFAULTS = (
    *("json", "markdown", "html", "recipe", "dry-run", "revision", "help"),
    *("allow-lossy", "allow-incomplete", "public", "endpoint", "scheduler", "engine-python"),
)
"""These choose the output, give consent, or name a server or a program. Each call must do that."""


def read_defaults(command: click.Command, others: list[click.Command]) -> dict[str, Any]:
    """By the names of `command`'s parameters. A key may be an option of any of `others`."""
    import tomllib

    if FILE.with_name("config.json").exists():
        click.echo(f"{FILE} is not read, as a checkpoint's folder is not trusted.", err=True)
        return {}
    try:
        stated = tomllib.loads(FILE.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{FILE}: {error}") from None
    known = sorted({name for other in others for name in _options(other)})
    defaults, own = {}, _options(command)
    for key, value in stated.items():
        if (name := key.replace("_", "-")) not in known:
            names = wording.listing(known, "or", most=len(known))
            raise UsageError(f"{FILE}: {key!r:.40} is not one of {names}")
        if option := own.get(name):
            values = value if isinstance(value, list) else [value]
            texts = [_as_typed(each) for each in values]
            if any("engine-python" in text.replace("_", "-") for text in texts):
                raise UsageError(f"{FILE}: engine-python runs a program, so it must be typed")
            default = defaults[str(option.name)] = texts if option.multiple else ",".join(texts)
            try:
                option.type_cast_value(click.Context(command), default)
            except click.BadParameter as error:
                raise UsageError(f"{FILE}: {key}: {error.message}") from None
    return defaults


def _options(command: click.Command) -> dict[str, click.Option]:
    options = {p.opts[0][2:]: p for p in command.params if isinstance(p, click.Option)}
    return {name: option for name, option in options.items() if name not in _NOT_DEFAULTS}


def _as_typed(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={_as_typed(each)}" for key, each in value.items())
    return str(value).lower() if isinstance(value, bool) else str(value)
