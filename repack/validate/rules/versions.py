"""Configs that other versions of the libraries refuse or misread."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import TRANSFORMERS, WRONG_NUMBERS, Problem
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.model.needs import EditJson
from repack.validate.edits import edit_quantization, quantization_place
from repack.validate.modules import comparable_kinds
from repack.validate.subject import Subject, config_rule, header_rule


@config_rule(
    "warning", remedy=f"Name the block {KEY}, and set its quantization_status to compressed."
)
def legacy_config(subject: Subject) -> Iterator[Problem]:
    """The compressed-tensors config is in its 2024 form, which transformers loads as garbage.

    transformers 5 ignores `compression_config`, and takes `quantization_status: frozen` to mean
    that weights are not packed. Either way it logs a report of keys and carries on with random or
    unscaled weights. vLLM reads both.
    """
    model = subject.model
    faults = model.method.outdated_forms()
    # Renaming would lose the date of marlin-24 scales, and transformers would be none the better.
    if not faults or model.method.transformers_fault():
        return
    file, path = quantization_place(model)
    current = model.method.modernized()
    needs = [EditJson(file, (*path[:-1], KEY), current)] if file == CONFIG else []
    if model.method.origin == LEGACY_KEY:
        needs.append(EditJson(file, path, delete=True))
    yield Problem(
        WRONG_NUMBERS,
        f"The quantization config {wording.listing(faults)}. transformers 5 loads random or "
        "unscaled weights from it, and raises no error.",
        needs=tuple(needs),
        readers=(TRANSFORMERS,),
    )


@config_rule(
    "warning",
    remedy="For transformers, convert it with `repack fix --format compressed-tensors`.",
    symptoms=(r"normal_kernel_cpu.? not implemented", r"ignore_mismatched_sizes"),
)
def transformers_misreads(subject: Subject) -> Iterator[Problem]:
    """transformers 5 loads this format as garbage, or stops with a misleading error.

    It has no reader for the sparse formats, drops the scales of ModelOpt's FP8 and MXFP8 and the
    per-tensor ones of `quant_method: fp8`, and multiplies by GPTQModel's FP8 scales where they
    divide. It does not apply rotations at run time.
    """
    method = subject.model.method
    if fault := method.transformers_fault():
        yield Problem(WRONG_NUMBERS, fault, readers=(TRANSFORMERS,))
    if method.rotations:
        yield Problem(
            WRONG_NUMBERS,
            "transformers 5 leaves out the rotations that these weights need at run time, and "
            "gives garbage without an error.",
            readers=(TRANSFORMERS,),
            remedy="To measure it, use `repack eval`, which applies them.",
        )


@header_rule("warning", remedy="List each module under both of its names.", needs_geometry=True)
def ignore_list_prefix(subject: Subject) -> Iterator[Problem]:
    """An FP8 vision-language model excludes text modules only by their multimodal names.

    A text-only load in transformers calls them `model.layers...`, finds no exclusion, and casts
    their weights to FP8 with no scale.
    """
    model = subject.model
    key = model.method.literal_ignore_key
    if not key or not model.naming.multimodal or not comparable_kinds(model):
        return
    listed = model.method.raw.get(key) or []
    known, prefix = set(listed), "model.language_model.layers."
    plain = {
        name: "model.layers." + name.removeprefix(prefix)
        for name in listed
        if name.startswith(prefix) and name.endswith("_proj")
    }
    if names := [name for name in plain if plain[name] not in known]:
        yield Problem(
            WRONG_NUMBERS,
            f"{key} has {names[0]} but not {plain[names[0]]}, which a text-only load looks for.",
            names,
            edit_quantization(model, (key,), [*listed, *(plain[name] for name in names)]),
            readers=(TRANSFORMERS,),
        )
