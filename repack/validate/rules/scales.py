"""Stored scales that cannot be right."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from repack.engines.problem import ENGINE, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.model.model import Model
from repack.model.needs import Densify
from repack.validate.scan import damage
from repack.validate.scan.results import ACTIVATION_SCALE_RANGE, ScanResults, value_rule

REQUANTIZE = "Quantize the model again, or take these modules from a good copy."
RECALIBRATE = "Calibrate again, with data that reaches every module and expert."
GLOBAL_SCALE_TOLERANCE = 1.01
INPUT_SCALE_TOLERANCE = 10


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
    factors = {name: s.global_factor for name, s in scanned.scales.items() if s.global_factor}
    if uneven := _uneven_fusions(scanned.model, factors, GLOBAL_SCALE_TOLERANCE):
        names, worst = tuple(chain(*uneven)), max(uneven, key=_spread)
        low, *_, high = sorted(worst, key=worst.__getitem__)
        yield Problem(
            WRONG_NUMBERS,
            f"The global scale of {low} multiplies by {worst[low]:.6g}, and that of {high} by "
            f"{worst[high]:.6g}. The engine fuses them under one, so "
            f"some weights are off by {_spread(worst):.2f}x.",
            names,
            (Densify(names),),
            readers=(ENGINE,),
        )


@value_rule("warning", remedy=RECALIBRATE, needs_geometry=True)
def fused_input_scales(scanned: ScanResults) -> Iterator[Problem]:
    """Modules that read the same input have activation scales over ten times apart.

    Calibration gives q, k and v one scale, and gate and up another. One of these was damaged,
    inverted or never calibrated. Engines keep the largest for all of them, under which small
    activations round to zero.
    """
    least, most = ACTIVATION_SCALE_RANGE
    stored = {name: scales.input_scale or 0 for name, scales in scanned.scales.items()}
    sound = {name: scale for name, scale in stored.items() if least <= scale <= most}
    if uneven := _uneven_fusions(scanned.model, sound, INPUT_SCALE_TOLERANCE):
        worst = max(uneven, key=_spread)
        low, *_, high = sorted(worst, key=worst.__getitem__)
        yield Problem(
            SUSPICIOUS,
            f"The input scale of {low} is {worst[low]:.3g}, and that of {high} is "
            f"{worst[high]:.3g}, though they read the same input.",
            tuple(chain(*uneven)),
        )


def _uneven_fusions(
    model: Model, scales: dict[str, float], tolerance: float
) -> list[dict[str, float]]:
    """The scales of each set of modules that engines fuse, where they differ by more than this."""
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name, scale in scales.items():
        if (slot := model.modules[name].slot) and slot.role != "expert_down":
            groups[name.rpartition(".")[0], slot.fused_name][name] = scale
    return [group for group in groups.values() if _spread(group) > tolerance]


def _spread(scales: dict[str, float]) -> float:
    return max(scales.values()) / min(scales.values())
