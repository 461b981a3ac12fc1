"""Questions about a model's modules that several header rules ask."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from repack.arrays import np
from repack.checkpoint.tensor import Values
from repack.engines.problem import EVERY_READER, SPECULATIVE_DECODING, Reader
from repack.errors import CheckpointError
from repack.formats.spec import Quirk
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import KV_SUFFIXES

Cause = TypeVar("Cause")

_IGNORED_BY_ENGINES = (
    *(".bias", "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
    ".position_ids",
    *KV_SUFFIXES,
    "_proj.output_scale",
)


def comparable_kinds(model: Model) -> list[list[Module]]:
    """The kinds of module, if the config and the format are understood well enough to judge."""
    checkpoint = model.checkpoint
    if model.unknown_format or model.config_errors or not checkpoint.config:
        return []
    return model.kinds if checkpoint.tensors else []


def modules_by(
    model: Model, cause_in: Callable[[Module], Cause | None]
) -> dict[Cause, list[Module]]:
    """The modules that have each cause of a problem. One of each kind is asked."""
    by_cause: dict[Cause, list[Module]] = defaultdict(list)
    for kind in comparable_kinds(model):
        if cause := cause_in(kind[0]):
            by_cause[cause] += kind
    return by_cause


def modules_where(model: Model, test: Callable[[Module], object]) -> list[Module]:
    return [module for kind in comparable_kinds(model) if test(kind[0]) for module in kind]


def with_quirk(model: Model, quirk: Quirk) -> list[str]:
    return names_of(modules_where(model, lambda m: m.spec and quirk in m.spec.encoding.quirks))


def names_of(modules: Iterable[Module]) -> list[str]:
    return [module.name for module in modules]


def phantom_tensors(model: Model) -> list[str]:
    """What the index lists and no file has, unless a module is already known to lack it."""
    index, tensors = model.checkpoint.index, model.checkpoint.tensors
    if not index or model.checkpoint.index_is_exact:
        return []
    vectors = model.architecture.vectors if model.architecture else {}

    def is_known(name: str) -> bool:
        module = model.modules.get(name.rpartition(".")[0])
        return name in vectors or bool(module and module.reading.mismatches)

    absent = index.keys() - tensors.keys() - {*model.renamed.values()}
    is_judged = bool(comparable_kinds(model))
    return sorted(n for n in absent if not (is_judged and is_known(n)))


def is_placed(model: Model, name: str) -> bool:
    """Whether the architecture says all that there should be under this name."""
    is_judged = model.architecture is not None and bool(comparable_kinds(model))
    return is_judged and not is_draft(model, name) and _is_described(model, name)


def _is_described(model: Model, name: str) -> bool:
    """A head of a model's own, such as a classifier's, is not."""
    assert model.architecture
    return model.architecture.generates or name.startswith(f"{model.naming.text}layers.")


def is_draft(model: Model, name: str) -> bool:
    """Whether a module or tensor serves multi-token prediction, which engines load on request."""
    if ".mtp" in f".{name}":
        return True
    architecture = model.architecture
    if architecture is None or not architecture.text.get("num_nextn_predict_layers"):
        return False
    return _is_beyond_last_layer(architecture, name)


def _is_beyond_last_layer(architecture: Architecture, name: str) -> bool:
    layer = name.removeprefix(f"{architecture.naming.text}layers.").partition(".")[0]
    return layer.isdecimal() and int(layer[:9]) >= architecture.layers


def unexpected_names(model: Model) -> list[str]:
    """The modules and tensors that the architecture has no place for, and loaders do not skip."""
    architecture = model.architecture
    if not (architecture and comparable_kinds(model)):
        return []
    names = [module.name for kind in model.kinds if not kind[0].slot for module in kind]
    names += sorted(model.tensors.keys() - architecture.vectors.keys())
    ignored = architecture.model_class.ignored_tensors
    return [
        name
        for name in names
        if not (name.endswith(_IGNORED_BY_ENGINES) or model.method.is_rotation_matrix(name))
        if _is_described(model, name) and not _is_skipped_draft(model, name)
        if not any(
            re.search(pattern, name) or re.search(pattern, f"{name}.weight") for pattern in ignored
        )
    ]


def _is_skipped_draft(model: Model, name: str) -> bool:
    assert model.architecture
    if not is_draft(model, name):
        return False
    is_recorded = name.startswith(("mtp.", f"{model.naming.text}layers."))
    place = "mtp" if name.startswith("mtp.") else "draft"
    return not (is_recorded and model.architecture.model_class.unexpected.get(place) == "refused")


def is_factor(model: Model, name: str) -> bool:
    """Whether a tensor multiplies what passes through it, as most norms do."""
    slot = model.architecture.vectors.get(name) if model.architecture else None
    return bool(slot and slot.blueprint.spec.holds == "factors" and not name.endswith("bias"))


def is_all_zero(model: Model, tensor: Values) -> bool:
    """Whether a small tensor is known to be zero. It is not fetched from the Hub to find out."""
    if model.checkpoint.store.folder is None or tensor.dtype == "C64":
        return False
    try:
        with np.errstate(all="ignore"):
            return not tensor.array().astype(np.float32).any()
    except CheckpointError:
        return False


def readers_of(model: Model, names: Iterable[str]) -> tuple[Reader, ...]:
    """Who loads these modules or tensors."""
    is_optional = all(is_draft(model, name) for name in names)
    return (SPECULATIVE_DECODING,) if is_optional else EVERY_READER
