"""The ignore list: the modules that a quantizer must leave as floats."""

import re
from collections.abc import Iterable

from repack.engines.layers import NOT_LINEAR
from repack.model.architecture import Architecture
from repack.model.slots import TOWER, Blueprint

_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba")
"""A gated delta net's: one row for each head, on which its whole state depends."""

_DRAFT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def always_ignored(architecture: Architecture) -> list[str]:
    """The head, routers, towers and draft layers, and whatever vLLM builds as floats."""
    kept = (
        each
        for each in architecture.inventory.blueprints
        if each.spec.kind not in (None, "Embedding")
        and (each.role in (*NOT_LINEAR, *_GATES) or each.module_class != "Linear")
    )
    drafts = [_subtree("mtp")] if any(map(architecture.size, _DRAFT_KEYS)) else []
    return [*entries_for(kept), *drafts]


def entries_for(blueprints: Iterable[Blueprint]) -> list[str]:
    """Patterns that match whatever prefix a loader gives the names."""
    return list(dict.fromkeys(map(_entry, blueprints)))


def _entry(blueprint: Blueprint) -> str:
    name = blueprint.spec.name
    if blueprint.role == TOWER:
        return _subtree(name.removeprefix("model.").partition(".")[0])
    if name == "lm_head":
        return name
    tail = name.rpartition("{i}.")[2] if "{i}." in name else name.rpartition(".")[2]
    return r"re:(.*\.)?" + re.sub(r"\\\{\w\\\}", r"\\d+", re.escape(tail)) + "$"


def _subtree(stem: str) -> str:
    return rf"re:(.*\.)?{re.escape(stem)}(\..*)?$"
