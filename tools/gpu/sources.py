"""The checkpoints that are put to whole vLLM: real widths, each side of a limit, and fixtures."""

import re
from dataclasses import dataclass, replace

from benchmarks.models import geometry
from repack.checkpoint.json_file import Json
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import Encoding, Scheme
from tests.support.families import FAMILIES, family_config
from tests.support.paths import CHECKPOINT_NAMES, EXPORTS
from tests.support.synthetic import FP8_TOKENS, SCHEMES, integer, llama

H100, A100, BOTH = (90,), (80,), (90, 80)


@dataclass(frozen=True)
class Source:
    """It runs as it is at each TP size and capability, and so does its fix for each."""

    name: str
    config: Json | None = None
    """None for a fixture."""

    scheme: str | tuple[str, Encoding] = ""
    tp_sizes: tuple[int, ...] = (1,)
    capabilities: tuple[int, ...] = H100
    dtype: str = "auto"
    converts: bool = False
    """Whether its conversions to other formats run too."""


def experts(width: int, hidden: int = 256) -> Json:
    changes = {"num_hidden_layers": 1, "hidden_size": hidden, "moe_intermediate_size": width}
    return family_config("qwen3_moe", **changes)


def grouped(name: str, size: int, **changes: object) -> tuple[str, Encoding]:
    method, encoding = SCHEMES[name]
    weights = replace(encoding.weights, strategy="group" if size else "channel", group_size=size)
    return method, replace(encoding, weights=replace(weights, **changes))


def blocks(name: str, side: int, *, weight_only: bool = False) -> tuple[str, Encoding]:
    method, encoding = SCHEMES[name]
    inputs = None if weight_only else replace(encoding.activations, group_size=side)
    weights = encoding.weights.regrouped("block", side, side)
    return method, replace(encoding, weights=weights, activations=inputs)


def with_inputs(weights: Scheme, inputs: Scheme, format: str) -> tuple[str, Encoding]:
    return "compressed-tensors", Encoding(format, weights, inputs)


def limits() -> list[Source]:
    """Small models on each side of what kernels refuse or get wrong after loading."""
    int8 = Scheme("int", 8, "token", dynamic=True)
    packed, dense, ragged = "pack-quantized", llama(), llama(intermediate_size=576)
    rows = {
        "experts-one-group-gptq": (experts(128), "gptq", BOTH),
        "experts-one-group-awq": (experts(128), "awq", A100),
        "experts-one-group-ct": (experts(128), "w4a16", A100),
        "experts-one-group-of-64": (experts(64), "w4a16-g64", A100),
        "experts-one-group-of-32": (experts(32), grouped("w4a16", 32), A100),
        "experts-one-group-each-way": (experts(128, hidden=128), "w4a16", A100),
        "experts-one-group-hidden": (experts(256, hidden=128), "w4a16", A100),
        "experts-two-groups": (experts(256), "w4a16", A100),
        "experts-channels": (experts(128), grouped("w4a16", 0), A100),
        "experts-triton-96": (experts(96), grouped("gptq", 32), A100),
        "experts-triton-192": (experts(192, hidden=320), grouped("gptq", 32), A100),
        "experts-triton-160": (experts(160, hidden=320), grouped("gptq", 32), BOTH),
        "experts-triton-64": (experts(192, hidden=320), grouped("gptq", 64), BOTH),
        "experts-triton-wide": (experts(2048, hidden=1088), grouped("gptq", 32), A100),
        "experts-groups-of-16": (experts(256), grouped("w4a16", 16), BOTH),
        "experts-3-bit": (experts(256), "w3a16", H100),
        "experts-asymmetric": (experts(256), "w4a16-asym", BOTH),
        "experts-nvfp4": (experts(256), "nvfp4", BOTH),
        "experts-nvfp4-narrow": (experts(48, hidden=288), "nvfp4", BOTH),
        "experts-mxfp4": (experts(96, hidden=320), "mxfp4", BOTH),
        "experts-blocks-of-64": (experts(192), blocks("fp8-block", 64), H100),
        "experts-ct-blocks-of-64": (experts(192), blocks("ct-fp8-block", 64), H100),
        "experts-fp8-odd": (experts(72), "ct-fp8", H100),
        "blocks-weight-only": (dense, blocks("ct-fp8-block", 128, weight_only=True), BOTH),
        "blocks-weight-only-64": (dense, blocks("ct-fp8-block", 64, weight_only=True), H100),
        "blocks-of-64": (dense, blocks("fp8-block", 64), BOTH),
        "blocks-of-32": (dense, blocks("fp8-block", 32), H100),
        "blocks-of-256": (llama(head_dim=128), blocks("fp8-block", 256), BOTH),
        "blocks-ct-64": (dense, blocks("ct-fp8-block", 64), BOTH),
        "blocks-ragged": (llama(hidden_size=320, head_dim=64), "fp8-block", BOTH),
        "blocks-ragged-ct": (llama(hidden_size=320, head_dim=64), "ct-fp8-block", A100),
        "groups-of-8": (dense, grouped("w4a16", 8), H100),
        "groups-of-16": (dense, grouped("w4a16", 16), H100),
        "groups-of-48": (llama(hidden_size=192, intermediate_size=384), grouped("w4a16", 48), H100),
        "groups-of-256": (dense, grouped("w4a16", 256), H100),
        "8-bit-asymmetric": (dense, grouped("w4a16-asym", 128, bits=8), BOTH),
        "odd-outputs": (llama(intermediate_size=522), "w8a16", BOTH),
        "odd-inputs": (llama(intermediate_size=520), grouped("w4a16", 0), BOTH),
        "odd-fp8": (llama(intermediate_size=522), "ct-fp8", BOTH),
        "w4a8-groups-of-16": (dense, with_inputs(integer(4, 16), int8, packed), H100),
        "w4a8-groups-of-32": (dense, with_inputs(integer(4, 32), int8, packed), H100),
        "w4a8-in-bytes": (dense, with_inputs(integer(), int8, "int-quantized"), H100),
        "w4a8-fp8": (dense, with_inputs(integer(), FP8_TOKENS, packed), H100),
        "w8a8-packed": (dense, with_inputs(integer(8), int8, packed), H100),
        "w8a8-asymmetric": (dense, with_inputs(integer(8, symmetric=False), int8, packed), H100),
        "cut-group": (ragged, "gptq", BOTH),
    }
    sources = [
        Source(f"limit-{name}", config, scheme, capabilities=capabilities)
        for name, (config, scheme, capabilities) in rows.items()
    ]
    in_float16 = {"mxfp4": dense, "nvfp4": dense, "w4a16-asym": dense, "ct-fp8": dense}
    sources += [
        Source(f"limit-float16-{scheme}", config, scheme, (1,), BOTH, "float16")
        for scheme, config in in_float16.items()
    ]
    return [
        *sources,
        Source("limit-float16-experts-mxfp4", experts(256), "mxfp4", (1,), BOTH, "float16"),
        Source("limit-cut-group-machete", llama(intermediate_size=640), "gptq", (2, 4), BOTH),
        Source("limit-act-order", geometry("llama", 1024, 2048, 8, 2, 512), "gptq-act-order", (2,)),
    ]


def models() -> list[Source]:
    """Real widths with one layer, and a small model of each family."""
    one_layer = {"num_hidden_layers": 1}
    routed = {"num_experts": 8, "moe_intermediate_size": 768, **one_layer}
    rows = {
        "72B": (geometry("qwen2", 8192, 29568, 64, 8, 512, **one_layer), ["gptq"], (2, 4), BOTH),
        "7B": (
            geometry("llama", 3584, 18944, 28, 4, 512, **one_layer),
            ["gptq", "fp8-block"],
            (8,),
            H100,
        ),
        "30B-MoE": (
            geometry("qwen3_moe", 2048, 6144, 32, 4, 512, **routed),
            ["gptq", "awq", "w4a16"],
            (8,),
            BOTH,
        ),
        "360M": (geometry("llama", 960, 2560, 15, 5, 512), ["w4a16-g64", "w8a8"], (2,), H100),
    }
    small = {"intermediate_size": 384, "moe_intermediate_size": 512}
    rows |= {name: (family_config(name, **small), ["gptq"], (2,), H100) for name in FAMILIES}
    return [
        Source(f"model-{name}-{scheme}", config, scheme, tp_sizes, capabilities)
        for name, (config, schemes, tp_sizes, capabilities) in rows.items()
        for scheme in schemes
    ]


def formats() -> list[Source]:
    """Each of today's formats, in linear layers and in experts, and the producers' own exports."""
    schemes = {f"modelopt-{name}": ("modelopt", each) for name, each in ALGORITHMS.items()}
    schemes["mxfp8"] = "compressed-tensors", ALGORITHMS["MXFP8"]
    sources = [
        Source(f"format-{name}", llama(head_dim=128), scheme, (2,), BOTH)
        for name, scheme in schemes.items()
    ]
    sources += [  # the bundle has no Marlin for 8-bit experts
        Source(f"format-experts-{name}", experts(256), schemes[name], (1,), chips)
        for name, chips in {"modelopt-FP8": H100, "modelopt-NVFP4": BOTH, "mxfp8": H100}.items()
    ]
    return sources + [Source(path.name, tp_sizes=(1, 2)) for path in sorted(EXPORTS.iterdir())]


def fixtures() -> list[Source]:
    on_both = re.compile("v1-w4-g128|awq-gemm|moe|fp8-(block|gptqmodel|dynamic)|fp4|mxfp8")
    return [
        Source(name, None, "", (1, 2), BOTH if on_both.search(name) else H100, converts=True)
        for name in CHECKPOINT_NAMES
    ]


def all_sources() -> list[Source]:
    return [*limits(), *formats(), *models(), *fixtures()]
