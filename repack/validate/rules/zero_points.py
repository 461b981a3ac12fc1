"""Zero points and group indices that do not mean what the config says."""

from collections.abc import Iterator

from repack.model.needs import Need, OrderColumns, Reencode
from repack.validate.edits import edit_quantization
from repack.validate.rule import Hit
from repack.validate.scan.survey import Fault, Survey, value_rule


@value_rule("warning", remedy="Label the zero points with the version that they follow.")
def zero_point_version(survey: Survey) -> Iterator[Hit]:
    """Symmetric GPTQ zero points follow one version of the format, and the config names the other.

    Version 1 stores each zero point less one. A reader that trusts the label is off by one step
    in every weight. Marlin ignores `qzeros` in symmetric models, so the fault shows only on other
    kernels and in transformers.
    """
    model = survey.model
    for fault, actual, label in ((Fault.V2_ZEROS, "v2", "v1"), (Fault.V1_ZEROS, "v1", "v2")):
        needs: tuple[Need, ...] = ()
        if _is_everywhere(survey, fault, "qzeros"):
            value = "gptq_v2" if actual == "v2" else "gptq"
            keys = ["checkpoint_format", *["format"] * ("format" in model.method.raw)]
            edits = (edit for key in keys for edit in edit_quantization(model, (key,), value))
            needs = (*edits, Reencode())
        consequence = (
            f"That is GPTQ {actual}, and the config says {label}. Kernels that read qzeros shift "
            "every weight by one step."
        )
        yield from survey.hits(fault, None, consequence, needs)


@value_rule(remedy="Say in the config that the weights are asymmetric.")
def zero_points_not_symmetric(survey: Survey) -> Iterator[Hit]:
    """The config says that weights are symmetric, but `qzeros` holds other zero points.

    vLLM believes the config and drops `qzeros`. If most zero points are off, the flag was edited
    to get the model to load. If a few are, the tensor is damaged.
    """
    model = survey.model
    needs: tuple[Need, ...] = ()
    key, value = ("zero_point", True) if model.method.name == "awq" else ("sym", False)
    if _is_everywhere(survey, Fault.ASYMMETRIC_ZEROS, "qzeros"):
        needs = edit_quantization(model, (key,), value)
    consequence = f"The config has {key}: {str(not value).lower()}, so engines ignore them."
    yield from survey.hits(Fault.ASYMMETRIC_ZEROS, "such zero point", consequence, needs)
    for hit in survey.hits(Fault.STRAY_ZEROS, "such zero point", "The tensor is damaged."):
        yield Hit(hit.message, hit.modules, remedy="Download the checkpoint again.")


@value_rule(remedy="Quantize again, symmetric or to a format that can store a zero point of 0.")
def zero_point_wrap(survey: Survey) -> Iterator[Hit]:
    """GPTQ v1 cannot store a zero point of 0, and this checkpoint has one.

    AutoGPTQ sets every higher bit of the word, which loses the neighbouring zero points: an
    error. GPTQModel borrows from the next field, which loses nothing, but kernels that add one
    field by field read it wrongly: a warning. If the config names neither, the bytes have two
    readings, and repack picks neither.
    """
    consequence = "AutoGPTQ wrote a zero point of 0 over its neighbours, and they are lost."
    yield from survey.hits(Fault.CLOBBERED_ZEROS, "such field", consequence)
    yield from survey.hits(Fault.AMBIGUOUS_ZEROS, None, "The weights cannot be decoded for sure.")
    consequence = "It stands for a zero point of 0, which kernels decode in different ways."
    for hit in survey.hits(Fault.WRAPPED_ZEROS, "such field", consequence):
        remedy = "Convert it with `repack fix --format compressed-tensors`, which is exact."
        yield Hit(hit.message, hit.modules, severity="warning", remedy=remedy)


@value_rule(remedy="Download the checkpoint again. If it is the same, quantize the model again.")
def group_index_damaged(survey: Survey) -> list[Hit]:
    """`g_idx` names a group that does not exist, or gives groups of the wrong size.

    Kernels index the scales with it unchecked, or sort by it and assume whole groups.
    """
    return survey.hits(Fault.BAD_GROUP_INDEX, None, "Those inputs get the wrong scales.")


@value_rule(remedy="Set desc_act to what g_idx shows.")
def act_order_label(survey: Survey) -> Iterator[Hit]:
    """The config's act-order flag does not match `g_idx`.

    With `desc_act: false`, vLLM drops a shuffled `g_idx` and gives most inputs the wrong scale:
    an error. With the flag set and every `g_idx` in natural order, the flag only keeps engines
    from loading the model: a warning.
    """
    model = survey.model
    if survey.defects[Fault.UNDECLARED_ORDER]:
        consequence = "The config has desc_act: false, so vLLM drops g_idx without an error."
        needs = edit_quantization(model, ("desc_act",), True) if model.method.name == "gptq" else ()
        yield from survey.hits(Fault.UNDECLARED_ORDER, None, consequence, needs)
    elif _is_everywhere(survey, Fault.UNUSED_ORDER, "g_idx", "weight_g_idx"):
        consequence = "The config declares act-order, and no module uses it."
        yield from survey.hits(Fault.UNUSED_ORDER, None, consequence, (OrderColumns(),), "warning")


def _is_everywhere(survey: Survey, fault: Fault, *suffixes: str) -> bool:
    """Whether every module that has such a tensor has the fault, so that a label is to blame."""
    if not (names := survey.names(fault)):
        return False
    holders = (m for m in survey.model.modules.values() if not m.parts.keys().isdisjoint(suffixes))
    return len(names) == sum(1 for _ in holders)
