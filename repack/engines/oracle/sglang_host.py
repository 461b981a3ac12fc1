"""Makes this process look like a CUDA host to SGLang. Every kernel package is a stub."""

import logging
import os
import sys
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any
from unittest.mock import MagicMock

from repack.engines.oracle.stand_ins import StubFinder, isolate, pretend_card, process_group

_STUBS = (
    *("sgl_kernel", "flashinfer", "deep_gemm", "triton", "cutlass", "cuda"),
    *("torchvision", "torchaudio", "uvicorn"),
)
_AXES = ("tp", "pp", "moe_ep", "moe_dp", "moe_tp", "attn_tp", "attn_cp", "dcp")
_GROUPS = {axis: axis for axis in _AXES} | {"world": "tp", "shared_experts_tp": "tp"}
"""Each process group, and the axis that it spans."""

JIT_KERNELS = MagicMock()
"""Every kernel that SGLang would compile. Calls are only recorded."""


def pretend(chip: str, capability: int, *, has_toolkit: bool) -> None:
    """SGLang depends on nvcc, so `has_toolkit` changes nothing."""
    isolate()
    os.environ.update(TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1")
    for name in ("torch._dynamo", "transformers.modeling_utils", "tvm_ffi"):
        import_module(name)  # these must look around before the stubs exist
    _pretend_cuda(chip, capability)
    for name in [name for name in sys.modules if name.partition(".")[0] in _STUBS]:
        del sys.modules[name]
    sys.meta_path.insert(0, StubFinder(_STUBS))
    _import_scalar_types()
    import_module("triton").runtime.driver.active.get_current_target().backend = "cuda"
    cute: Any = import_module("cutlass.cute")
    cute.ceil_div = lambda dividend, divisor: -(-dividend // divisor)

    from sglang.kernels.jit import utils

    utils.load_jit = lambda *_, **__: JIT_KERNELS
    logging.disable()

    from sglang.srt.model_loader import utils as loading

    loading.should_async_load = lambda _: False  # writes are counted in this thread only


def pretend_rank(arguments: Any, rank: int) -> None:
    from sglang.srt import runtime_context as runtime
    from sglang.srt.layers.dp_attention import initialize_dp_attention

    runtime.publish(arguments, role="scheduler", ranks=runtime.SpawnRanks(rank, gpu_id=0))
    parallel, groups = runtime.get_parallel(), {}
    for name, axis in _GROUPS.items():
        size = getattr(parallel, f"{axis}_size")
        group = process_group(size, getattr(parallel, f"{axis}_rank") if size > 1 else 0)
        group.rank, group.unique_name = rank, name
        groups[f"{name}_group"] = group
    parallel.override_permanently(**groups)
    initialize_dp_attention(arguments)


def _pretend_cuda(chip: str, capability: int) -> None:
    torch: Any = import_module("torch")
    memory = pretend_card(chip, capability).total_memory
    torch.version.cuda = "13.0"
    torch.get_device_module = lambda device=None: torch.cuda
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1024
    torch.cuda.mem_get_info = lambda device=None: (memory, memory)
    torch.cuda.max_memory_allocated = lambda device=None: 0
    torch.cuda.set_device = torch.cuda.synchronize = lambda device=None: None


def _import_scalar_types() -> None:
    """The one module of sglang-kernel that is plain Python, and that SGLang's checks depend on."""
    file = distribution("sglang-kernel").locate_file("sgl_kernel/scalar_type.py")
    spec = spec_from_file_location("sgl_kernel.scalar_type", str(file))
    assert spec and spec.loader
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
