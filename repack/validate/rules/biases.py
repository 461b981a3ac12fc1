"""Biases on modules that the config gives none."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.tensor import Tensor
from repack.engines.problem import OTHER_LOADERS, REFUSED, WRONG_NUMBERS, Problem
from repack.model.inventory import Inventory
from repack.model.model import Model
from repack.model.needs import DropTensors, Need
from repack.validate.edits import edit_settings
from repack.validate.modules import comparable_kinds, is_all_zero, is_draft
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

_SAMPLE_BYTES = 1 << 16


@header_rule(remedy="Drop the biases if they are zero, or else declare them.", needs_geometry=True)
def undeclared_bias(subject: Subject) -> Iterator[Problem]:
    """A module has a bias that the config does not give it.

    vLLM skips such a bias without a word, so one that is not zero is an error. AutoGPTQ adds an
    all-zero bias to every module, which stricter loaders refuse: a warning. On the Hub, the first
    bias of each kind of module stands for the others.
    """
    model = subject.model
    architecture = model.architecture
    if not (architecture and not architecture.model_class.failure and comparable_kinds(model)):
        return
    extra = sorted(
        name
        for name in model.tensors.keys() - architecture.vectors.keys()
        if name.endswith(".bias") and _is_in_text_model(model, name) and not is_draft(model, name)
    )
    if live := _live_biases(model, extra):
        yield Problem(
            WRONG_NUMBERS,
            f"{live[0]} is not zero{and_more(live)}, but the config gives its module no bias. vLLM "
            "skips it without an error.",
            live,
            _needs_to_declare(model, live),
        )
    elif extra:
        yield Problem(
            REFUSED,
            f"{extra[0]} is all zeros{and_more(extra)}, and the config gives its module no bias. "
            "vLLM skips it, but stricter loaders refuse it.",
            extra,
            (DropTensors(tuple(extra)),),
            readers=(OTHER_LOADERS,),
        )


def _live_biases(model: Model, names: list[str]) -> list[str]:
    store = model.checkpoint.store
    if store.folder:
        return [name for name in names if not is_all_zero(model, model.tensors[name])]
    live = []
    for alike in wording.module_families(names).values():
        first = model.tensors[alike[0]]
        if isinstance(first, Tensor):
            stored = store.read(first.file.name, first.offset, min(first.nbytes, _SAMPLE_BYTES))
            live += alike if any(stored) else []
    return live


def _is_in_text_model(model: Model, name: str) -> bool:
    """And of a matrix or a norm: GPT-2's `attn.bias` is a mask."""
    owner = name.removesuffix(".bias")
    has_weight = owner in model.modules or f"{owner}.weight" in model.tensors
    return has_weight and (model.naming.is_text(name) or owner == model.naming.head)


def _needs_to_declare(model: Model, live: list[str]) -> tuple[Need, ...]:
    """Sets the config's flags, if they call for all of these biases and for no absent one."""
    assert model.architecture
    stock, settings, covered = model.architecture.inventory, {}, set()
    for key in model.architecture.bias_flags:
        flagged = Inventory(
            stock.model_class,
            stock.settings.replacing({key: True}),
            stock.stored,
            stock.text_prefix,
        )
        flagged.take_stock()
        biases = flagged.vectors.keys() - stock.vectors.keys()
        is_loaded = all(flagged.vectors[name].blueprint.spec.fate == "loaded" for name in biases)
        if is_loaded and biases <= model.tensors.keys() and not biases.isdisjoint(live):
            settings[key] = True
            covered |= biases
    return edit_settings(model, settings) if covered.issuperset(live) else ()
