"""The quantization schemes that are put to each release, by method."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from repack.formats.methods.auto_round import PACKINGS
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import (
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    FP8_PER_TOKEN,
    MXFP4,
    MXFP8,
    NVFP4,
    Encoding,
    Quirk,
    Scheme,
)
from tests.support.synthetic import integer

Choice = tuple[str, Encoding]
"""A method's name, and how it stores every linear module."""

CT = "compressed-tensors"
GROUP_SIZES = (0, 16, 32, 64, 256)
INT8_PER_TOKEN = Scheme("int", 8, "token", dynamic=True)
INT8_PER_TENSOR = Scheme("int", 8, "tensor")
BOTH = (True, False)


def usual_schemes() -> list[Choice]:
    """Groups and blocks are 128 wide here. Of each format, the commonest comes first."""
    return [*_weight_only(), *_compressed_tensors(), *_others()]


def variants(method: str, encoding: Encoding) -> Iterator[Choice]:
    """The same scheme with other groups or blocks."""
    weights, inputs = encoding.weights, encoding.activations
    if weights.strategy == "block" and method != "modelopt":
        for side in (32, 64):
            smaller = weights.regrouped("block", side, side)
            yield method, Encoding(encoding.format, smaller, inputs and _in_groups(inputs, side))
    elif weights.type == "int" and weights.group_size:
        for size in GROUP_SIZES:
            yield method, replace(encoding, weights=_in_groups(weights, size))
        if method in ("gptq", CT) and not inputs and weights.bits in (4, 8):
            for size in (32, 64, 128):
                ordered = replace(weights, group_size=size, act_order=True)
                yield method, replace(encoding, weights=ordered)


def _in_groups(scheme: Scheme, size: int) -> Scheme:
    return scheme.regrouped("group" if size else "channel", size)


def _weight_only() -> Iterator[Choice]:
    for bits, symmetric in product((4, 8, 2, 3, 5, 6, 7), BOTH):
        weights = integer(bits, symmetric=symmetric)
        yield CT, Encoding("pack-quantized", weights)
        if bits in (2, 3, 4, 8):
            yield "gptq", Encoding("gptq", weights)
            for packing in PACKINGS.values():
                if packing.format == "gptq" or bits == 4:
                    yield "auto-round", replace(packing, weights=weights)
        if bits == 4:
            yield "awq", Encoding("awq", weights)
            yield "gptq", Encoding("gptq", weights).with_quirks(Quirk.V2_ZEROS)


def _compressed_tensors() -> Iterator[Choice]:
    for format, inputs in product(
        ("pack-quantized", "int-quantized"), (INT8_PER_TOKEN, FP8_PER_TOKEN)
    ):
        yield CT, Encoding(format, integer(), inputs)
    for strategy in ("channel", "tensor"):
        for inputs, symmetric in product((INT8_PER_TOKEN, INT8_PER_TENSOR), BOTH):
            inputs = replace(inputs, symmetric=symmetric)
            yield CT, Encoding("int-quantized", Scheme("int", 8, strategy), inputs)
        for inputs in (FP8_PER_TOKEN, FP8_PER_TENSOR, None):
            yield CT, Encoding("float-quantized", Scheme("float", 8, strategy), inputs)
    for inputs in (Scheme("float", 8, "group", 128, dynamic=True), None):
        yield CT, Encoding("float-quantized", Scheme("float", 8, "block", 128, 128), inputs)
    microscaled = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
    for format, weights in (microscaled | {"mxfp8-quantized": MXFP8}).items():
        for inputs in (replace(weights, dynamic=True), None):
            yield CT, Encoding(format, weights, inputs)


def _others() -> Iterator[Choice]:
    for inputs in (FP8_PER_TENSOR, FP8_PER_TOKEN):
        yield "fp8", Encoding("float-quantized", FP8_PER_TENSOR, inputs)
    blocks, inputs = Scheme("float", 8, "block", 128, 128), Scheme("float", 8, "group", 128)
    yield "fp8", Encoding("fp8-scale-inv", blocks, replace(inputs, dynamic=True))
    for encoding in ALGORITHMS.values():
        yield "modelopt", encoding
    granularities = FP8_PER_TENSOR, FP8_PER_CHANNEL
    for weights, inputs in product(granularities, (FP8_PER_TENSOR, FP8_PER_TOKEN, None)):
        yield "quark", Encoding("quark-fp8", weights, inputs)
    for inputs in (replace(MXFP4, dynamic=True), None):
        yield "quark", Encoding("quark-mxfp4", MXFP4, inputs)
