"""Weights that are not what a model could have learnt, and files that were not fully written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from repack.arrays import np
from repack.engines.problem import ENGINE, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.errors import CheckpointError
from repack.model.model import Model
from repack.model.needs import Resave
from repack.validate.modules import is_draft
from repack.validate.scan import damage
from repack.validate.scan.results import ScanResults, value_rule

REQUANTIZE = "Download the checkpoint again. If it is the same, quantize the model again."
COMPARED_ROWS = 512  # spread over the vocabulary, from its first token to its last


value_rule.describe(
    "non-finite-weight",
    """A weight, norm or bias is NaN or infinite.

    One is enough to make every logit NaN. The sampler then picks token 0, which many tokenizers
    print as `!`. In FP8, the bytes 0x7F and 0xFF are NaN.
    """,
    remedy=REQUANTIZE,
    symptoms=(r"probability tensor contains either `inf`, `nan`",),
)


@value_rule(remedy=REQUANTIZE)
def huge_weight(scanned: ScanResults) -> Iterator[Problem]:
    """A weight decodes to more than 10,000, or a norm or bias holds more than a million.

    Trained weights stay below a few hundred. One such value comes from a damaged byte or a scale
    that was never set. If every module has them, the scales are probably reciprocals.
    """
    if problem := scanned.take(damage.HUGE_WEIGHT):
        if len(problem.modules) >= len(scanned.scales) > 1:
            message = "Every module is like this, so the scales may be stored as reciprocals."
            problem = replace(problem, message=message)
        yield problem


@value_rule(remedy=REQUANTIZE)
def all_zero_weight(scanned: ScanResults) -> Iterator[Problem]:
    """A whole matrix, convolution or norm is zero.

    It was never written, or its scales were never calibrated. It is only a warning for the two
    outputs of one layer, `o_proj` and `down_proj`, as merged models switch a layer off that way,
    and for modules outside the text model.
    """
    if problem := scanned.take(damage.ALL_ZERO):
        is_meant = _may_be_switched_off(scanned.model, problem.modules)
        yield replace(problem, consequence=SUSPICIOUS) if is_meant else problem


def _may_be_switched_off(model: Model, names: Sequence[str]) -> bool:
    roles: dict[int | None, set[str]] = defaultdict(set)
    vectors = model.architecture.vectors if model.architecture else {}
    for name in names:
        if is_draft(model, name):
            continue
        if name in (model.naming.embedding, model.naming.head):
            return False
        slot = model.modules[name].slot if name in model.modules else vectors[name]
        if slot and slot.blueprint.is_text:
            roles[slot.layer].add(slot.role)
    return all(blank == {"o", "down"} for blank in roles.values())


value_rule.describe(
    "zero-filled",
    """A tensor has 1 KiB or more of zero bytes in a row, as an interrupted download leaves.

    In packed integers a zero byte is the most negative code, so that is an error. So is a stretch
    that runs from one tensor into the next, or that stops in the middle of a row of floats. Others
    may be dead channels, and are a warning. Padding is not reported: columns that are zero in every
    row, channels or heads that the next module ignores too, and the rows of reserved tokens.
    """,
    "warning",
    remedy="Download or copy the file again, and compare its checksum.",
)

value_rule.describe(
    "ones-filled",
    """Codes or zero points have 1 KiB or more of 0xFF bytes in a row, as erased flash reads.

    In floats the same bytes are NaN, which `non-finite-weight` reports.
    """,
    remedy="Download or copy the file again, and compare its checksum.",
)

value_rule.describe(
    "code-out-of-range",
    """A code that is stored in a byte does not fit the config's `num_bits`.

    Engines keep its low bits when they pack it.
    """,
    remedy="Restore the num_bits that the model was quantized with.",
)

value_rule.describe(
    "checksum-mismatch",
    """A weight file's SHA-256 is not the one that the Hub gave for it.

    Damage to integer codes leaves no other trace. Hashing is slower than the scan, so it is done at
    `--depth probe`, for files that `huggingface_hub` downloaded.
    """,
    remedy="Delete the file and download it again.",
)


@value_rule(
    remedy="Write the shape that the codes have.",
    symptoms=(r"shape '\[\d+, \d+\]' is invalid for input of size",),
)
def stored_shape(scanned: ScanResults) -> Iterator[Problem]:
    """`weight_shape`, or a bitmask's `shape`, is not the shape of the codes beside it.

    compressed-tensors cuts the unpacked weight to that shape.
    """
    if problem := scanned.take(damage.STORED_SHAPE):
        is_settled = all(scanned.model.modules[name].slot for name in problem.modules)
        yield replace(problem, needs=(Resave(),) if is_settled else ())


@value_rule(
    remedy="If the head was trained apart from the embedding, set tie_word_embeddings to false.",
    needs_geometry=True,
)
def tied_head_differs(scanned: ScanResults) -> Iterator[Problem]:
    """The config ties the head to the embedding, yet a different head is stored.

    vLLM then uses the embedding and transformers 5 the stored head, so they disagree.
    """
    model = scanned.model
    head = model.modules.get(model.naming.head)
    embedding = model.modules.get(model.naming.embedding)
    if not (model.architecture and model.architecture.tied and head and embedding):
        return
    if not (head.spec and embedding.spec and head.spec.shape == embedding.spec.shape):
        return
    last = head.spec.shape[0] - 1
    sampled = np.unique(np.linspace(0, last, COMPARED_ROWS, dtype=int)).tolist()
    try:
        stored, tied = (
            np.concatenate([weight.values(slice(row, row + 1)) for row in sampled])
            for weight in (head.weight(), embedding.weight())
        )
    except CheckpointError:
        return
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(stored - tied) / np.linalg.norm(tied)
    if difference > (0.5 if head.spec.encoding.weights else 0.01):
        yield Problem(
            WRONG_NUMBERS,
            f"tie_word_embeddings is true, but {head.name} differs from the embedding by "
            f"{difference:.0%}. The engine ignores the stored head.",
            [head.name],
            readers=(ENGINE,),
        )
