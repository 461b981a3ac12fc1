"""Tensors with the wrong name, shape or dtype, and tensors that the model has no place for."""

from collections import defaultdict
from collections.abc import Iterator

from repack import wording
from repack.checkpoint.tensor import FLOAT_DTYPES, Shape
from repack.engines.problem import (
    EVERY_READER,
    NOT_KNOWN,
    OTHER_LOADERS,
    REFUSED,
    SUSPICIOUS,
    WRONG_NUMBERS,
    Problem,
)
from repack.formats.reading import SCALE_SUFFIXES, Mismatch
from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import flat_spelling, is_mangled
from repack.model.needs import DropTensors, Reencode, Relabel, Resave
from repack.model.settings import keys_of
from repack.model.slots import Blueprint
from repack.validate.modules import (
    comparable_kinds,
    is_all_zero,
    modules_by,
    names_of,
    readers_of,
    unexpected_names,
    with_quirk,
)
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

UNKNOWN_NAME = r"There is no module or parameter named", r"KeyError: '[\w.]+'"


@header_rule(
    remedy="Rename the tensors.",
    symptoms=(r"language_model\.language_model|_orig_mod|'model\.model\.",),
)
def misnamed_tensor(subject: Subject) -> Iterator[Problem]:
    """Tensor names have a prefix that loaders do not look for.

    transformers 5.5 repeated `language_model`, and `torch.compile` leaves `_orig_mod`. Loaders
    refuse the names, or skip them and run on uninitialised weights. Names that merely lack the
    leading `model.` are a warning, as current loaders add it.
    """
    model = subject.model
    architecture = model.architecture
    if not architecture and (names := list(filter(is_mangled, model.checkpoint.tensors))):
        yield Problem(
            REFUSED, f"{names[0]} has a prefix that no loader looks for{and_more(names)}.", names
        )
    renamed = {name: right for name, right in model.renamed.items() if flat_spelling(right) != name}
    if not (renamed and architecture and comparable_kinds(model)):
        return
    wrong = [name for name, right in renamed.items() if right != f"model.{name}"]
    if wrong or architecture.generates:
        names = wrong or list(renamed)
        yield Problem(
            REFUSED,
            f"{names[0]} should be {renamed[names[0]]}{and_more(names)}.",
            names,
            (Resave(),),
            readers=EVERY_READER if wrong else (OTHER_LOADERS,),
        )


@header_rule(
    remedy="Put vision_model after vision_tower in the tensor names and in the ignore list.",
    blame="target",
    symptoms=(r"no module or parameter named 'vision_tower\.(embeddings|encoder)",),
)
def vision_tower_names(subject: Subject) -> Iterator[Problem]:
    """A CLIP or SigLIP tower was saved without `vision_model` in its names.

    transformers 5 dropped that level, and reads both. vLLM's Gemma 3 and LLaVA look for the old
    names, and so do not start unless images are switched off.
    """
    model = subject.model
    if names := [name for name, right in model.renamed.items() if flat_spelling(right) == name]:
        yield Problem(
            REFUSED,
            f"The engine looks for {model.renamed[names[0]]}, and refuses "
            f"{names[0]}{and_more(names)}.",
            needs=(Resave(), Relabel()) if model.method.raw else (Resave(),),
        )


@header_rule(remedy="Delete the tensors, or give the config that has them.", symptoms=UNKNOWN_NAME)
def unexpected_tensor(subject: Subject) -> Iterator[Problem]:
    """A tensor has no place in the model that the config describes, and vLLM refuses it.

    What engines skip is not reported: rotary buffers, KV-cache scales and draft
    layers. Extra biases have a rule of their own. Where vLLM's class may know more tensors than
    transformers' does, as in a tower, the verdict is `incomplete`.
    """
    model = subject.model
    by_suffixes = modules_by(model, _unexpected_parts) if model.method.raw else {}
    for suffixes, modules in by_suffixes.items():
        names = names_of(modules)
        unexpected = {f"{m.name}.{s}": m.parts[s] for m in modules for s in suffixes}
        is_idle = all(
            n.endswith("_zero_point") and is_all_zero(model, t) for n, t in unexpected.items()
        )
        yield Problem(
            REFUSED,
            f"{names[0]} has {wording.listing(suffixes)}{and_more(names)}, which its scheme "
            f"({modules[0].declared}) does not use. The engine refuses it.",
            names,
            (DropTensors(tuple(unexpected)),) if is_idle else (),
            readers=readers_of(model, names),
        )
    by_certainty: dict[bool, list[str]] = defaultdict(list)
    for name in unexpected_names(model):
        by_certainty[_may_have_a_place(model, name)].append(name)
    for is_unknown, names in by_certainty.items():
        assert model.architecture
        fact = (
            f"{model.architecture.model_type} has no place for "
            f"{wording.listing(wording.module_patterns(names))}."
        )
        if is_unknown:
            yield Problem(
                NOT_KNOWN, f"{fact} repack does not know what the engine does with it.", names
            )
        elif model.architecture.model_class.unexpected.get("other") == "skipped":
            yield Problem(SUSPICIOUS, f"{fact} The engine skips it without an error.", names)
        else:
            yield Problem(REFUSED, f"{fact} The engine refuses unknown tensors.", names)


def _may_have_a_place(model: Model, name: str) -> bool:
    assert model.architecture
    model_class, naming = model.architecture.model_class, model.naming
    is_vendors = model_class.has_own_config and "auto_map" in model.config
    is_in_tower = naming.multimodal and not (naming.is_text(name) or name.startswith(naming.head))
    return bool(model_class.failure) or is_vendors or is_in_tower


def _unexpected_parts(module: Module) -> tuple[str, ...]:
    """In another format than the declared one they follow from the label, which a rule reports."""
    is_as_declared = module.spec and module.spec.encoding.format == module.declared.format
    return module.mismatched_parts("unexpected") if is_as_declared else ()


@header_rule(
    remedy="Download the checkpoint again. If it is the same, quantize the model again.",
    symptoms=(r"The size of tensor a \(\d+\) must match", r"size mismatch for"),
)
def malformed_tensor(subject: Subject) -> Iterator[Problem]:
    """A part of a module has a shape or a dtype that does not fit the module's other parts.

    Float weights beside scales are one case: nothing says whether the scales were applied.
    """
    model = subject.model
    by_cause = modules_by(
        model, lambda m: (mismatch := _misfit(m)) and (mismatch.kind, mismatch.suffix)
    )
    for modules in by_cause.values():
        first, names, mismatch = modules[0], names_of(modules), _misfit(modules[0])
        assert mismatch and mismatch.found and mismatch.expected and first.spec
        found, expected = (
            part.dtype if mismatch.kind == "dtype" else list(part.shape or ())
            for part in (mismatch.found, mismatch.expected)
        )
        yield Problem(
            REFUSED,
            f"{first.name}.{mismatch.suffix} is {found}{and_more(names)}. A "
            f"{list(first.spec.shape)} weight in {first.spec.encoding} needs {expected}.",
            names,
            readers=readers_of(model, names),
        )


def _misfit(module: Module) -> Mismatch | None:
    return next(
        (mismatch for mismatch in module.reading.mismatches if mismatch.kind in ("shape", "dtype")),
        None,
    )


@header_rule(
    remedy="Store the same scales in the shape that the format has.",
    symptoms=(r"assert .*\.shape == loaded_weight\.shape",),
)
def scale_layout(subject: Subject) -> Iterator[Problem]:
    """Scales are all there, but transposed or with a dimension too few or too many.

    compressed-tensors wants `[outputs, groups]`, also for one group. vLLM dies on a bare
    assertion otherwise.
    """
    model = subject.model
    for quirk in (Quirk.TRANSPOSED_SCALES, Quirk.RESHAPED_SCALES):
        names = with_quirk(model, quirk)
        if not model.method.has_channel_scales:  # it has no such layout to depart from
            specs = ((name, model.modules[name].spec) for name in names)
            names = [name for name, spec in specs if spec and spec.scheme.strategy != "channel"]
        if names:
            module = model.modules[names[0]]
            assert module.spec
            scales = next(
                module.parts[suffix] for suffix in SCALE_SUFFIXES if suffix in module.parts
            )
            yield Problem(
                REFUSED,
                f"{scales.name} is {list(scales.shape)}{and_more(names)}: {quirk} for a "
                f"{list(module.spec.shape)} weight in {module.spec.scheme}.",
                names,
                (Reencode(),),
            )


@header_rule(
    remedy="Restore the config that the tensors were saved with.",
    symptoms=(r"size mismatch for", r"loaded_weight\.shape\[output_dim\] == self\.org_vocab_size"),
    needs_geometry=True,
)
def wrong_shape(subject: Subject) -> Iterator[Problem]:
    """A matrix, norm or bias is not of the size that the config gives it.

    The tensors do not settle on another value, or more than one edit of the config would explain
    them, so nothing can be repaired.
    """
    model = subject.model
    if not model.architecture or not comparable_kinds(model):
        return
    faults: dict[str, tuple[Shape, Blueprint]] = {}
    for kind in model.kinds:
        slot, spec = kind[0].slot, kind[0].spec
        if slot and spec and kind[0].reading.decodable and spec.shape != kind[0].expected_shape:
            faults |= dict.fromkeys((m.name for m in kind), (spec.shape, slot.blueprint))
    for name, slot in model.architecture.vectors.items():
        tensor = model.tensors.get(name)
        if tensor is not None and not _fits(name, tensor.shape, slot.blueprint.shape):
            faults[name] = tensor.shape, slot.blueprint
    if names := list(faults):
        found, blueprint = faults[names[0]]
        wanted, formulas = blueprint.shape or (), blueprint.spec.shape or ()
        if names[0] in model.modules and model.modules[names[0]].expected_shape != wanted:
            wanted, formulas = wanted[::-1], formulas[::-1]  # a Conv1D is stored transposed
        wrong = (f for n, f in enumerate(formulas) if found[n : n + 1] != wanted[n : n + 1])
        stored_key = model.architecture.settings.stored_key
        keys = dict.fromkeys(stored_key(key) for formula in wrong for key in keys_of(formula))
        yield Problem(
            REFUSED,
            f"{names[0]} is {list(found)}{and_more(names)}. From "
            f"{wording.listing(keys) or 'the config'} it should be {list(wanted)}.",
            names,
            readers=readers_of(model, names),
        )


def _fits(name: str, found: Shape, wanted: Shape | None) -> bool:
    """Vendors give convolutions and a mixer's own parameters extra axes of length one."""
    if wanted is None or found == wanted:
        return True
    is_norm_or_bias = len(wanted) == 1 and name.endswith((".weight", ".bias"))
    same_sides = [n for n in found if n != 1] == [n for n in wanted if n != 1]
    return same_sides and len(found) != len(wanted) and not is_norm_or_bias


@header_rule(remedy="Take the tensors from the base model.", needs_geometry=True)
def vector_dtype(subject: Subject) -> Iterator[Problem]:
    """A norm, a bias or another parameter is stored as integers or FP8, with no scale.

    A cast of the whole model did it. Loaders cast it back, but its precision is gone.
    """
    model = subject.model
    vectors = model.architecture.vectors if model.architecture and comparable_kinds(model) else {}
    names = [
        name
        for name, slot in vectors.items()
        if name in model.tensors and model.tensors[name].dtype not in FLOAT_DTYPES
        if slot.blueprint.spec.holds != "integers"
    ]
    if names:
        yield Problem(
            WRONG_NUMBERS, f"{names[0]} is {model.tensors[names[0]].dtype}{and_more(names)}.", names
        )
