"""Modules that are not the base's, or that are another layer's. docs/base.md has the method."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from repack.arrays import np
from repack.engines.problem import SUSPICIOUS, Problem
from repack.model.module import Module
from repack.validate.rules.values import REQUANTIZE
from repack.validate.scan.results import ScanResults, value_rule
from repack.wording import layer_of

_FEWEST_DISTINCT_BYTES = 5

value_rule.describe(
    "zeroed-module",
    "A module or a vector is zero, wholly or in part, where the base's is not.",
    remedy=REQUANTIZE,
)

value_rule.describe(
    "misplaced-module",
    """A module or a vector holds the weights that the base has under another name.

    Two were swapped, or one was saved in the place of another. The text often stays fluent.
    """,
    remedy="Quantize again, and look at any script that renames or merges tensors.",
)

value_rule.describe(
    "foreign-module",
    """A module or a vector is unrelated to the base's, wholly or in part.

    Its bytes were shifted or reordered, or it comes from another model. Quantization keeps the
    signs of large weights, and here they agree by chance only.
    """,
    remedy=f"Check that --base is this model's original. {REQUANTIZE}",
)

value_rule.describe(
    "rescaled-module",
    """A module or a vector has the base's signs, but is too large or too small.

    Its scales are wrong, or it was smoothed and the other half of the smoothing was lost. Factors
    that a norm or the neighbouring module makes up for, as after AWQ or SmoothQuant, are no fault.
    """,
    remedy=REQUANTIZE,
)

value_rule.describe(
    "smoothed-offset-norm",
    """AWQ or SmoothQuant divided a norm's weight, although the norm multiplies by one plus it.

    The next module's columns were scaled up to match, so the two no longer cancel and Gemma models
    print gibberish. It shows against the base: each column's scale undoes the change in the norm's
    weight, and not in one plus that weight.
    """,
    remedy="Quantize again with a current llm-compressor.",
)

value_rule.describe(
    "drifted-module",
    """A module or a vector is further from the base's than others like it, though related.

    It may come from another training run of the same model, or have been fine-tuned on its own. It
    is an error where the codes prove it: those of its peers were rounded from the base's very
    weights, and its own were not. Where only its noise stands out, it is a warning.
    """,
    remedy="Quantize again. If these were trained on purpose, name the trained model as --base.",
)

value_rule.describe(
    "not-compared",
    """Some modules could not be compared with the base, so the check is incomplete.

    Range requests cannot reach every expert of a large MoE within the Hub's rate limit, nor the
    rows of a sparse format. Or the base has nothing of that name and shape that repack can read.
    Or every quantized module is unrelated to the base's, and the rest of the model is not.
    """,
    "warning",
    remedy="Download both with `hf download`, and check the folders.",
)


@value_rule("warning", remedy="Pass --base to see whether the original has them too.")
def identical_layers(scanned: ScanResults) -> Iterator[Problem]:
    """Modules of two layers are equal, byte for byte.

    A layer was saved twice, and another one was lost. It is a warning, as some merged models repeat
    layers on purpose.
    """
    alike: dict[bytes, list[Module]] = defaultdict(list)
    uses = Counter(scanned.first_bytes.values())
    for name, first_bytes in scanned.first_bytes.items():
        if uses[first_bytes] > 1 and len(set(first_bytes)) >= _FEWEST_DISTINCT_BYTES:
            alike[first_bytes].append(scanned.model.modules[name])
    twins = [
        (first.name, other.name)
        for first, *rest in alike.values()
        for other in rest
        if "" != layer_of(first.name) != layer_of(other.name) != "" and _are_equal(first, other)
    ]
    if twins:
        more = f", as are {len(twins) - 1:,} more pairs" if len(twins) > 1 else ""
        names = list(dict.fromkeys(name for pair in twins for name in pair))
        yield Problem(SUSPICIOUS, f"{' and '.join(twins[0])} are identical{more}.", names)


def _are_equal(first: Module, second: Module) -> bool:
    return first.parts.keys() == second.parts.keys() and all(
        np.array_equal(part.raw(), second.parts[suffix].raw())
        for suffix, part in first.parts.items()
    )
