"""Configs that other versions of the libraries refuse or misread."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import (
    TRANSFORMERS,
    WRONG_NUMBERS,
    Problem,
)
from repack.formats.methods.compressed_tensors import BITMASK_FORMATS, CompressedTensors
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.needs import EditJson
from repack.validate.edits import edit_quantization, quantization_place
from repack.validate.modules import comparable_kinds
from repack.validate.subject import Subject, config_rule, header_rule

_SPARSE_FORMATS = ("marlin-24", *BITMASK_FORMATS)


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
    raw = model.method.raw
    if not isinstance(model.method, CompressedTensors):
        return
    is_frozen = raw.get("quantization_status") == "frozen" and raw.get("format") != "dense"
    signs = {
        f"is under {LEGACY_KEY}": model.method.origin == LEGACY_KEY,
        "has quantization_status: frozen": is_frozen,
        "has quant_method: sparseml": raw.get("quant_method") == "sparseml",
    }
    faults = [sign for sign, is_shown in signs.items() if is_shown]
    if not faults or _sparse_format(model):  # renaming would lose the date of marlin-24 scales
        return
    file, path = quantization_place(model)
    current = raw | {"quant_method": CompressedTensors.name}
    current |= {"quantization_status": "compressed"} if is_frozen else {}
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


def _sparse_format(model: Model) -> str | None:
    sparsity = model.method.raw.get("sparsity_config")
    formats = model.method.raw.get("format"), isinstance(sparsity, dict) and sparsity.get("format")
    return next((name for name in _SPARSE_FORMATS if name in formats), None)


@config_rule(
    "warning",
    remedy="For transformers, convert it with `repack fix --format compressed-tensors`.",
    symptoms=(r"normal_kernel_cpu.? not implemented", r"ignore_mismatched_sizes"),
)
def transformers_misreads(subject: Subject) -> Iterator[Problem]:
    """transformers 5 loads this format as garbage, or stops with a misleading error.

    It has no reader for the sparse formats, drops the per-tensor scales of `quant_method: fp8`,
    and multiplies by GPTQModel's FP8 scales where they divide.
    """
    method = subject.model.method
    if sparse := _sparse_format(subject.model):
        yield Problem(
            WRONG_NUMBERS,
            f"transformers 5 has no reader for {sparse}. It loads random weights in their place, "
            "or stops with an error about something else.",
            readers=(TRANSFORMERS,),
        )
    elif method.name == "fp8":
        encoding = method.encoding_of([""], "Linear")
        if Quirk.DIVIDING_SCALES in encoding.quirks:
            yield Problem(
                WRONG_NUMBERS,
                "GPTQModel's weight_scale_inv divides. transformers 5 multiplies by it, and gives "
                "garbage without any message.",
                readers=(TRANSFORMERS,),
            )
        elif encoding.format == "float-quantized":
            yield Problem(
                WRONG_NUMBERS,
                "transformers 5 drops the per-tensor weight_scale of quant_method fp8, and gives "
                "garbage with only a logged report of keys.",
                readers=(TRANSFORMERS,),
            )


@header_rule("warning", remedy="List each module under both of its names.", needs_geometry=True)
def ignore_list_prefix(subject: Subject) -> Iterator[Problem]:
    """An FP8 vision-language model excludes text modules only by their multimodal names.

    A text-only load in transformers calls them `model.layers...`, finds no exclusion, and casts
    their weights to FP8 with no scale.
    """
    model = subject.model
    key = "modules_to_not_convert"
    if model.method.name != "fp8" or not model.naming.multimodal or not comparable_kinds(model):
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
