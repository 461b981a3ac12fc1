"""Stored scales that cannot be right."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from repack.engines.problem import ENGINE, WRONG_NUMBERS, Problem
from repack.model.needs import Densify
from repack.validate.scan import damage
from repack.validate.scan.results import ScanResults, value_rule

REQUANTIZE = "Quantize the model again, or take these modules from a good copy."
RECALIBRATE = "Calibrate again, with data that reaches every module and expert."
GLOBAL_SCALE_TOLERANCE = 1.01


value_rule.describe(
    "non-finite-scale",
    """A weight scale is NaN or infinite, or it is 0 where scales divide.

    Quantizers save these without a word: after a module was targeted but never calibrated, or when
    an NVFP4 block scale overflowed FP8. The model then prints `!!!!`.
    """,
    remedy=REQUANTIZE,
)

value_rule.describe(
    "zero-scale",
    """A weight scale is 0 although its codes are not, or a global scale is not positive.

    A scale of 0 over codes or bytes of 0 is padding, and is not reported. A float16 or FP8 scale
    may round to 0 where the weights were tiny to begin with, which is only a warning. In float16
    that takes a whole row or group of tiny scales.
    """,
    remedy=REQUANTIZE,
)


@value_rule("warning", remedy="Quantize again with scales that are not negative.")
def negative_scale(scanned: ScanResults) -> Iterator[Problem]:
    """A scale is negative in a float format, or beside quantized activations.

    AutoRound's negative scales are valid for integer weights with 16-bit activations, and are not
    reported. It is an error where kernels read scales as unsigned (FP4), or take the largest of
    several (one scale for each tensor).
    """
    if problem := scanned.take(damage.NEGATIVE_SCALE):
        specs = filter(None, (scanned.model.modules[name].spec for name in problem.modules))
        is_misread = any(s.scheme.strategy == "tensor" or s.scheme.global_scale for s in specs)
        yield replace(problem, consequence=WRONG_NUMBERS) if is_misread else problem


value_rule.describe(
    "implausible-scale",
    """A scale is finite, but hundreds of times larger or smaller than its fellows.

    Scales are compared inside each module, and each module's largest weight with the model's
    median. A module is also reported if even its smallest scale gives ten times that median. The
    outliers of real models trail off into the rest, and are not reported.
    """,
    "warning",
    remedy="Compare with --base, which settles it. If the module differs, quantize again.",
)

value_rule.describe(
    "activation-scale",
    """A static activation scale is 0, negative or not finite.

    Inputs are divided by it. Experts that calibration never reached are the usual cause. A positive
    activation or KV-cache scale outside 1e-9 to 1e9 is a warning.
    """,
    remedy=RECALIBRATE,
)

value_rule.describe(
    "kv-scale",
    """A KV-cache scale is 0, negative or not finite.

    llm-compressor 0.8.1 wrote 0 for all of them.
    """,
    remedy="Calibrate again, or drop the KV-cache scheme: the weights are unharmed.",
)


@value_rule(
    remedy="Quantize again with a version of the quantizer that shares global scales.",
    symptoms=(r"weight global scale is different for parallel layers", r"w1_weight_\w+ must match"),
    needs_geometry=True,
)
def fused_global_scales(scanned: ScanResults) -> Iterator[Problem]:
    """NVFP4 modules that engines fuse have different global scales.

    The fused module keeps one of them, and so scales the other members' weights wrongly. The only
    cure is to store those modules as floats.
    """
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name, scales in scanned.scales.items():
        slot = scanned.model.modules[name].slot if scales.global_factor else None
        if slot and scales.global_factor and slot.role != "expert_down":
            groups[name.rpartition(".")[0], slot.fused_name][name] = scales.global_factor
    uneven = [group for group in groups.values() if _spread(group) > GLOBAL_SCALE_TOLERANCE]
    if uneven:
        names = tuple(name for group in uneven for name in group)
        worst = max(uneven, key=_spread)
        low, high = min(worst, key=worst.__getitem__), max(worst, key=worst.__getitem__)
        yield Problem(
            WRONG_NUMBERS,
            f"The global scale of {low} multiplies by {worst[low]:.6g}, and that of {high} by "
            f"{worst[high]:.6g}. The engine fuses them under one, so "
            f"some weights are off by {_spread(worst):.2f}x.",
            names,
            (Densify(names),),
            readers=(ENGINE,),
        )


def _spread(scales: dict[str, float]) -> float:
    return max(scales.values()) / min(scales.values())
