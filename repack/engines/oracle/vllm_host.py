"""Makes this process look like a GPU host to vLLM.

Humming is the real package, less its GPU ops. FlashInfer and DeepGEMM, which `pip install vllm`
also brings, are stubs. On ROCm, Conch, Quark and flash-attn are taken to be there, and AITER off.
"""

import os
import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import distribution
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from repack.engines.oracle.stand_ins import StubFinder, isolate, pretend_card, process_group

_COMPILED = ("vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C", "vllm._moe_C_stable_libtorch")
_CUDA_STUBS = (
    *_COMPILED,
    "deep_gemm",
    "flashinfer",
    *(f"flashinfer.{name}" for name in ("cute_dsl", "decode", "fused_moe", "gemm", "prefill")),
    "flashinfer.utils",
    "humming.ops",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "vllm.vllm_flash_attn.ops.triton.rotary",
)
_ROCM_STUBS = (*_COMPILED, "vllm._rocm_C", "amdsmi", "conch", "flash_attn", "quark")
_FAMILY_STUBS = (
    "vllm._flashkda_C",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace",
    "vllm.models.minimax_m3.nvidia.ops.dense_gemm1_mxfp8",
    "vllm.models.minimax_m3.nvidia.ops.finalize_allreduce_norm",
    "vllm.models.minimax_m3.nvidia.ops.index_decode_score",
    "vllm.models.minimax_m3.nvidia.ops.qkv_index_fused_epilogue",
    "vllm.models.qwen4_exp.nvidia.ops.cute_dsl.hc_up_gate_mix_small_m",
)
"""GPU-only code that single model families import."""

_ROCM_OPS = (
    "fused_moe_wvSplitK_int4_gemm",
    "gptq_gemm_rdna3",
    "moe_gptq_gemm_rdna3",
    "mxfp4_w4a8_gemv_rdna3",
    "wvSplitK_int4_g",
    "wvSplitK_int8",
)
"""The ops that a ROCm build is taken to have."""


def pretend(chip: str, capability: int, *, has_toolkit: bool) -> None:
    isolate()
    os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"  # a fused collective that needs CuTe DSL
    _hide("triton")  # without a GPU it cannot start, and vLLM has a placeholder for it
    card, is_rocm = pretend_card(chip, capability), chip.startswith("gfx")
    stubs = [*_FAMILY_STUBS, *(_ROCM_STUBS if is_rocm else _CUDA_STUBS)]
    if has_toolkit and not is_rocm:
        stubs.append("flashinfer_cubin")
    for name in stubs:
        sys.modules[name] = MagicMock(name=name, __spec__=ModuleSpec(name, None), __path__=[])
    _declare_compiled_ops()
    _answer_build_queries()
    if is_rocm:
        _pretend_rocm(card)
    with suppress(ImportError):
        humming: Any = import_module("humming.device")
        humming._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _: card)
    _import_vllm("rocm.RocmPlatform" if is_rocm else "cuda.NonNvmlCudaPlatform")
    _replace_host_probes(has_toolkit)


def pretend_rank(tp: int, rank: int) -> None:
    from vllm.distributed import parallel_state

    for name in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, name, process_group(tp, rank))
    for name in ("_PP", "_DP", "_PCP", "_DCP"):
        setattr(parallel_state, name, process_group(1, 0))


def op_schemas(library: bytes) -> set[bytes]:
    """The signatures of the ops that a compiled library registers with torch."""
    arrows = re.finditer(rb"\) *->", library)
    texts = (
        library[library.rfind(b"\0", 0, arrow.start()) + 1 : library.find(b"\0", arrow.end())]
        for arrow in arrows
    )
    return {text for text in texts if re.fullmatch(rb"[\w.]+\([ -~]*", text)}


@cache  # torch forgets a library's ops once it is collected
def _library(namespace: str) -> Any:
    return import_module("torch.library").Library(namespace, "FRAGMENT")


def _hide(package: str) -> None:
    modules: dict[str, Any] = sys.modules
    modules[package] = None


def _declare_compiled_ops() -> None:
    """vLLM asks which ops exist, so they are declared, with no implementation."""
    package = Path(str(distribution("vllm").locate_file("vllm")))
    for namespace in ("_C", "_moe_C"):
        library = _library(namespace)
        for file in package.glob(f"{namespace}[._]*so"):
            for schema in sorted(op_schemas(file.read_bytes())):
                with suppress(RuntimeError):  # a repeat, or not a schema after all
                    library.define(schema.decode())


def _answer_build_queries() -> None:
    """Which kernels are built for which GPU, as the published binaries answer."""
    import torch

    ops: Any = torch.ops
    ops._C.cutlass_scaled_mm_supports_fp8 = lambda cc: cc >= 89
    ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda cc: cc >= 90
    ops._C.cutlass_scaled_mm_supports_fp4 = lambda cc: cc >= 100
    ops._C.mxfp4_experts_quant_supported = lambda cc: 100 <= cc < 120
    ops._C.cutlass_sparse_scaled_mm_supported = lambda cc: cc == 90
    ops._C.cutlass_group_gemm_supported = lambda cc: 90 <= cc < 120
    ops._flashkda_C.get_workspace_size = lambda *_: 1


def _pretend_rocm(card: SimpleNamespace) -> None:
    _hide("humming")  # only the CUDA build depends on it
    amdsmi = sys.modules["amdsmi"]
    asic = defaultdict(lambda: card.name, target_graphics_version=card.name)
    amdsmi.amdsmi_get_gpu_asic_info.return_value = asic
    amdsmi.amdsmi_get_gpu_memory_total.return_value = card.total_memory
    library = _library("_rocm_C")
    for op in _ROCM_OPS:
        library.define(f"{op}(Tensor a) -> Tensor")


def _import_vllm(platform_class: str) -> None:
    """Some releases choose the platform in vllm/__init__.py, so that file runs second."""
    import torch

    spec = find_spec("vllm")
    assert spec and spec.loader
    vllm = sys.modules["vllm"] = module_from_spec(spec)
    platforms: Any = import_module("vllm.platforms")
    platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{platform_class}"
    spec.loader.exec_module(vllm)
    platform: Any = type(platforms.current_platform)
    torch.accelerator.empty_cache = lambda: None
    platform.device_count = classmethod(lambda _: 1024)
    platform.is_pin_memory_available = classmethod(lambda _: False)
    platform.current_device = classmethod(lambda _: torch.device("cuda"))


def _replace_host_probes(has_toolkit: bool) -> None:
    """Answer what vLLM would ask of compilers, child processes and the web."""
    from transformers.utils.import_utils import is_torchvision_available
    from vllm import triton_utils
    from vllm.config import model
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import registry
    from vllm.utils import deep_gemm, flashinfer

    is_torchvision_available()  # transformers keeps this answer, so ask before the stubs exist
    sys.meta_path.append(StubFinder(("torchvision", "mistral_common")))  # they prepare inputs only
    type(triton_utils.tl).__getattr__ = lambda _, name: MagicMock(name=name)
    triton_utils.triton.Config = lambda kwargs=None, **fields: SimpleNamespace(
        **{"kwargs": kwargs, "num_stages": 3, "num_warps": 4, **fields}
    )
    model.processor_has_attr = lambda *_, **__: False  # it would need the real torchvision
    parallel_state.in_the_same_node_as = lambda *_, **__: [True]
    mxfp8: Any = sys.modules["vllm.models.minimax_m3.nvidia.ops.dense_gemm1_mxfp8"]
    mxfp8.MIN_TOKENS = 1
    with suppress(ImportError):
        from vllm.model_executor.layers.attention import mla_attention
        from vllm.v1.attention.ops import shardq

        shardq.allocate_shardq_buffers = mla_attention.allocate_shardq_buffers = lambda *_: None
    with suppress(ImportError):
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(import_module("torch").device("meta"))
    # vLLM inspects a model class in a child process, which would lack the stand-ins.
    inspect = registry._ModelInfo.from_model_cls
    registry._try_inspect_model_cls = lambda _, entry: inspect(entry.load_model_cls())
    deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc" if has_toolkit else None
    deep_gemm._nvcc_version = lambda _: (13, 0)
    flashinfer.has_nvidia_artifactory = lambda: True  # the real one makes a web request
    if utils := sys.modules.get("flashinfer.utils"):
        utils.get_trtllm_gen_multi_ctas_kv_counter_bytes.return_value = 1
