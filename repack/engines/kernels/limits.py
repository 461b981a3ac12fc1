"""What a linear kernel refuses or gets wrong after vLLM has chosen it and loaded the weights.

vLLM checks none of this when it chooses. `tools/gpu/sources.py` has a model on each side of each
limit that an H100 can show.
"""

from math import gcd, lcm

from repack.engines import features
from repack.engines.kernels.fp8 import BLOCK
from repack.engines.kernels.sharded_layer import TO_DENSE, ShardedLayer
from repack.engines.problem import WRONG_NUMBERS
from repack.model.needs import OrderColumns, Regroup

WORD_BITS = 32
HUMMING_SMALLEST_BLOCK = 64
HUMMING_MMA_BITS = 256
"""One matrix instruction covers this many bits of activations, and takes one scale for them."""


def check_linear(layer: ShardedLayer, kernel: str) -> None:
    if kernel == "Marlin":
        check_marlin(layer)
        _require_whole_words(layer, kernel)
        _check_marlin_act_order(layer)
    elif kernel == "Humming":
        check_humming(layer)
        _require_whole_words(layer, kernel)
    elif layer.scheme.strategy == "block":
        require_input_groups(layer, inputs=layer.scheme.block_rows)


def check_marlin(layer: ShardedLayer) -> None:
    """The combinations that Marlin is compiled for, in linear layers and experts alike."""
    scheme = layer.scheme
    if scheme.strategy == "block" and scheme.group_size != BLOCK:
        message = (
            f"FP8 {scheme.granularity} go to Marlin on this GPU, which has kernels for "
            "blocks of 128 only. It stops after loading."
        )
        cures = [] if scheme.group_size % BLOCK else [Regroup(BLOCK)]
        layer.refuse("kernel-limit", message, *cures, TO_DENSE)
    if is_microscaled(layer) and layer.dtype == "float16":
        message = (
            f"Marlin has MXFP{scheme.bits} kernels for bfloat16 only. In float16 it stops with "
            '"Invalid thread config" at the first forward pass. Use --dtype bfloat16.'
        )
        layer.refuse("dtype-refused", message, TO_DENSE)


def check_humming(layer: ShardedLayer) -> None:
    """The scales that Humming takes, in linear layers and experts alike."""
    scheme, inputs = layer.scheme, layer.encoding.activations
    if scheme.strategy == "block":
        _check_humming_blocks(layer)
    if scheme.type != "int":
        return
    if inputs and inputs.bits == scheme.bits and not scheme.symmetric:
        message = (
            "Humming takes no zero points when weights and activations are equally wide. It stops "
            'with "does not support asymmetric (zero_point) weights" after loading.'
        )
        layer.refuse("kernel-limit", message, TO_DENSE)
    input_bits = inputs.bits if inputs and not layer.has(features.HUMMING_WIDENS_INPUTS) else 16
    if scheme.group_size % (step := HUMMING_MMA_BITS // input_bits):
        message = (
            f"Humming takes groups in multiples of {step} with {input_bits}-bit activations, not "
            f"groups of {scheme.group_size}. It stops after loading."
        )
        layer.refuse("kernel-limit", message, TO_DENSE)


def _check_humming_blocks(layer: ShardedLayer) -> None:
    scheme = layer.scheme
    if scheme.block_rows < HUMMING_SMALLEST_BLOCK:
        message = (
            f"Humming takes FP8 blocks of 64 rows or more, not {scheme.granularity}. It stops "
            "with an AssertionError at the first forward pass."
        )
        layer.refuse("kernel-limit", message, TO_DENSE)
        return
    outcome = 'Humming takes whole blocks only, and stops with "weight_scale shape mismatched".'
    layer.require_tile("kernel-limit", outcome, inputs=scheme.group_size, outputs=scheme.block_rows)


def require_input_groups(layer: ShardedLayer, *, inputs: int = 1, outputs: int = 1) -> None:
    outcome = (
        "Activations are quantized in groups as wide as a block, so the engine stops with "
        '"must be divisible by `group_size`" at the first forward pass.'
    )
    layer.require_tile("kernel-limit", outcome, inputs=inputs, outputs=outputs)


def is_microscaled(layer: ShardedLayer) -> bool:
    """Whether the scales are bare exponents, as in MXFP4 and MXFP8."""
    scheme = layer.scheme
    return scheme.type == "float" and scheme.strategy == "group" and not scheme.global_scale


def _require_whole_words(layer: ShardedLayer, kernel: str) -> None:
    if not any(problem.code == "word-split" for problem in layer.problems):
        per_word = WORD_BITS // gcd(WORD_BITS, layer.scheme.bits)
        if kernel == "Marlin":
            outcome = "Marlin repacks each row as 32-bit words, and stops on a part of one."
            layer.require_tile("kernel-limit", outcome, inputs=per_word)
        else:
            outcome = "Humming pads the inputs only in steps of 8, and stops on any other."
            layer.require_tile("kernel-limit", outcome, inputs=lcm(per_word, 8))


def _check_marlin_act_order(layer: ShardedLayer) -> None:
    if (
        layer.scheme.act_order
        and layer.splits_inputs
        and layer.has(features.CUT_ACT_ORDER_IS_WRONG)
    ):
        message = (
            f"In {layer.target.release}, Marlin computes wrong numbers for act-order weights "
            "whose inputs are cut among ranks. It raises no error. One GPU is right."
        )
        layer.report(WRONG_NUMBERS, "kernel-fault", message, OrderColumns(), TO_DENSE)
