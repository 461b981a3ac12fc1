"""Weights that are not what a model could have learnt, and files that were not fully written."""

from collections.abc import Iterator

import numpy as np

from repack.errors import CheckpointError
from repack.model.needs import Resave
from repack.validate.rule import Hit
from repack.validate.scan.survey import Fault, Survey, value_rule

REQUANTIZE = "Download the checkpoint again. If it is the same, quantize the model again."
COMPARED_ROWS = 64


@value_rule(remedy=REQUANTIZE, symptoms=(r"probability tensor contains either `inf`, `nan`",))
def non_finite_weight(survey: Survey) -> list[Hit]:
    """A weight, norm or bias is NaN or infinite.

    One is enough to make every logit NaN. The sampler then picks token 0, which many tokenizers
    print as `!`. In FP8, the bytes 0x7F and 0xFF are NaN.
    """
    consequence = "Engines load it without an error, and it spreads to every output."
    return survey.hits(Fault.NON_FINITE_WEIGHT, "non-finite value", consequence)


@value_rule(remedy=REQUANTIZE)
def huge_weight(survey: Survey) -> list[Hit]:
    """A weight decodes to more than 10,000, or a norm or bias holds more than a million.

    Trained weights stay below a few hundred. One such value comes from a damaged byte or a scale
    that was never set. If every module has them, the scales are probably reciprocals.
    """
    consequence = "No trained model has such a value."
    if len(survey.names(Fault.HUGE_WEIGHT)) >= len(survey.scales) > 1:
        consequence = "Every module is like this, so the scales may be stored as reciprocals."
    return survey.hits(Fault.HUGE_WEIGHT, "such value", consequence)


@value_rule("warning", remedy=REQUANTIZE)
def all_zero_weight(survey: Survey) -> Iterator[Hit]:
    """A whole matrix or norm is zero.

    It was never written, or its scales were never calibrated. A few models switch a module off on
    purpose, so this is an error only if it silences the whole model (the embedding, the head or
    the final norm), or if both norms and matrices are blank.
    """
    model, names = survey.model, survey.names(Fault.ALL_ZERO)
    naming = model.naming
    vital = {f"{naming.text}embed_tokens", f"{naming.text}norm.weight", naming.head}
    is_fatal = not vital.isdisjoint(names) or len({name in model.modules for name in names}) > 1
    consequence = "It passes nothing on, whatever its input."
    yield from survey.hits(Fault.ALL_ZERO, None, consequence, (), "error" if is_fatal else None)


@value_rule("warning", remedy="Download or copy the file again, and compare its checksum.")
def zero_filled(survey: Survey) -> Iterator[Hit]:
    """A tensor has 1 KiB or more of zero bytes in a row, as an interrupted download leaves.

    In packed integers a zero byte is the most negative code, so that is an error. So is a stretch
    that runs from one tensor into the next. Others decode to zero, and are a warning. Padding is
    not reported: columns that are zero in every row, channels or heads that the next module
    ignores too, and the rows of reserved tokens.
    """
    consequence = "The weights that were there are lost, and engines load the zeros as they are."
    yield from survey.hits(Fault.HOLE, None, consequence, (), "error")
    consequence = "That is what an unfinished write leaves, and it is not padding."
    yield from survey.hits(Fault.ZERO_STRETCH, None, consequence)


@value_rule(remedy="Download or copy the file again, and compare its checksum.")
def ones_filled(survey: Survey) -> list[Hit]:
    """Codes or zero points have 1 KiB or more of 0xFF bytes in a row, as erased flash reads.

    In floats the same bytes are NaN, which `non-finite-weight` reports.
    """
    return survey.hits(Fault.ERASED, None, "No trained weight repeats one code for that long.")


@value_rule(remedy="Restore the num_bits that the model was quantized with.")
def code_out_of_range(survey: Survey) -> list[Hit]:
    """A code that is stored in a byte does not fit the config's `num_bits`.

    Engines keep its low bits when they pack it.
    """
    return survey.hits(Fault.WIDE_CODE, None, "That does not fit the config's num_bits.")


@value_rule(remedy="Delete the file and download it again.")
def checksum_mismatch(survey: Survey) -> list[Hit]:
    """A weight file's SHA-256 is not the one that the Hub gave for it.

    Damage to integer codes leaves no other trace. Hashing is slower than the scan, so it is done
    at `--depth probe`, for files that `huggingface_hub` downloaded.
    """
    return survey.hits(Fault.CHECKSUM, None, "It has changed since it was uploaded.")


@value_rule(
    remedy="Write the shape that the codes have.",
    symptoms=(r"shape '\[\d+, \d+\]' is invalid for input of size",),
)
def stored_shape(survey: Survey) -> list[Hit]:
    """`weight_shape`, or a bitmask's `shape`, is not the shape of the codes beside it.

    compressed-tensors cuts the unpacked weight to that shape.
    """
    consequence = "compressed-tensors would unpack it to the wrong size."
    is_settled = all(survey.model.modules[n].slot for n in survey.names(Fault.STORED_SHAPE))
    return survey.hits(Fault.STORED_SHAPE, None, consequence, (Resave(),) * is_settled)


@value_rule(
    "warning",
    remedy="If the head was trained apart from the embedding, set tie_word_embeddings to false.",
    needs_geometry=True,
)
def tied_head_differs(survey: Survey) -> Iterator[Hit]:
    """The config ties the head to the embedding, yet a different head is stored.

    vLLM then uses the embedding and transformers 5 the stored head, so they disagree.
    """
    model = survey.model
    head = model.modules.get(model.naming.head)
    embedding = model.modules.get(f"{model.naming.text}embed_tokens")
    if not (model.architecture and model.architecture.tied and head and embedding):
        return
    if not (head.spec and embedding.spec and head.spec.shape == embedding.spec.shape):
        return
    rows = slice(0, min(COMPARED_ROWS, head.spec.shape[0]))
    try:
        stored, tied = head.weight().values(rows), embedding.weight().values(rows)
    except CheckpointError:
        return
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(stored - tied) / np.linalg.norm(tied)
    if difference > (0.5 if head.spec.encoding.weights else 0.01):
        yield Hit(
            f"tie_word_embeddings is true, but {head.name} differs from the embedding by "
            f"{difference:.0%}. vLLM ignores the stored head.",
            [head.name],
        )
