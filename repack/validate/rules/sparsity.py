"""Sparse weights whose zeros, masks or positions are not as declared."""

from collections.abc import Iterator

from repack.engines.problem import NOT_KNOWN, WRONG_NUMBERS, Problem
from repack.formats.spec import Quirk
from repack.model.needs import Convert
from repack.validate.modules import with_quirk
from repack.validate.scan.results import value_rule
from repack.validate.subject import Subject, header_rule

REDO = "Download the checkpoint again. If it is the same, compress the model again."


value_rule.describe(
    "not-two-of-four",
    """A weight that is declared 2:4 sparse has a block of four with three or four non-zeros.

    Sparse kernels and writers keep two of each four without checking the rest. In a quantized
    weight, zero is the code that decodes to zero. Quantizing after pruning can break the mask.
    """,
    remedy="Prune the model again, or remove the claim of 2:4 sparsity from its config.",
)

value_rule.describe(
    "bitmask-damaged",
    """A bitmask does not mark as many positions as there are stored values.

    `sparse-24-bitmask` marks exactly two of each four. `sparse-bitmask` must agree with its
    `row_offsets`.
    """,
    remedy=REDO,
)

value_rule.describe(
    "marlin24-metadata",
    """A nibble of marlin-24's `meta` does not name two different columns in order.

    Only 4, 8, 9, 12, 13 and 14 are valid. What a sparse tensor core makes of others is undefined.
    """,
    remedy=REDO,
)

value_rule.describe(
    "dropped-int8-minimum",
    """compressed-tensors' 2:4 writer dropped every INT8 weight of -128.

    It ranks by an absolute value that overflows, so a row loses its largest weight if that is
    negative. The sign of it: no code is -128, and many rows fall short of their scale's range and
    keep a zero. That is an inference, and the file is consistent as stored, so it is a warning.
    """,
    "warning",
    remedy="Save the model again from its source, without sparse compression.",
)


@header_rule(remedy="Convert it to pack-quantized, which reads the scales as they were written.")
def marlin24_scale_order(subject: Subject) -> Iterator[Problem]:
    """marlin-24 group scales were saved without the permutation that the kernel expects.

    compressed-tensors skipped it before 0.8.0, so the kernel gives most outputs a neighbour's
    scale. The shapes are the same either way. Only the config dates the writer: where it does
    not, the verdict is `incomplete`, and repack will not decode those modules.
    """
    if plain := with_quirk(subject.model, Quirk.PLAIN_SCALE_ORDER):
        yield Problem(
            WRONG_NUMBERS,
            "compressed-tensors before 0.8.0 wrote this, and left scale_packed unpermuted. The "
            "Marlin-24 kernel gives 6 of every 8 outputs another's scale, without an error.",
            plain,
            (Convert("compressed-tensors"),),
        )
    if unknown := with_quirk(subject.model, Quirk.UNKNOWN_SCALE_ORDER):
        yield Problem(
            NOT_KNOWN,
            "scale_packed has two readings: compressed-tensors permutes it only from 0.8.0, and "
            "the config does not say which version wrote it.",
            unknown,
            remedy='If you know it, add it to the quantization config: "version": "0.8.0".',
        )
