"""Questions about a model's modules that several header rules ask."""

from collections.abc import Iterator

from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.module import Module


def comparable_kinds(model: Model) -> list[list[Module]]:
    """The kinds of module, if the config and the format are understood well enough to judge."""
    checkpoint = model.checkpoint
    if model.unknown_format or model.config_errors or not checkpoint.config:
        return []
    return model.kinds if checkpoint.tensors else []


def with_quirk(model: Model, quirk: Quirk) -> list[str]:
    def names() -> Iterator[str]:
        for kind in comparable_kinds(model):
            if kind[0].spec and quirk in kind[0].spec.encoding.quirks:
                yield from (module.name for module in kind)

    return list(names())
