"""Where a checkpoint is to be served: the engine's release, the GPUs and the flags."""

import os
from dataclasses import dataclass, field

from repack import wording
from repack.checkpoint.json_file import Json
from repack.engines.gpus import Gpu, find_gpu
from repack.engines.releases import Release, newest, parse_release
from repack.errors import UsageError

MOST_RANKS = 1024
DTYPES = ("auto", "float16", "bfloat16", "float32")
KV_CACHE_DTYPES = ("auto", "fp8")
QUANTIZATIONS = ("fp8", "gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors")
_DTYPE_ALIASES = {
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("float", "fp32"), "float32"),
    "bf16": "bfloat16",
}


@dataclass(frozen=True)
class Target:
    tp: int = 1
    gpu: Gpu | None = None
    release: Release = field(default_factory=newest)
    dtype: str = "auto"
    quantization: str | None = None
    expert_parallel: bool = False
    cuda_toolkit: bool = False
    """The host has nvcc, so vLLM can compile FlashInfer's and DeepGEMM's kernels."""

    trust_remote_code: bool = False
    """The engine may run the checkpoint's code. repack never does."""

    max_model_len: int | None = None
    """The context that must fit. With none, the longest that does is served."""

    kv_cache_dtype: str = "auto"
    gpu_memory_utilization: float | None = None
    """None stands for the engine's default."""

    engine_python: str | None = None
    """An interpreter that has the release installed, and is asked about the model."""

    def __str__(self) -> str:
        words = {
            f"{self.release}{' as installed' if self.engine_python else ''}": True,
            f"TP {self.tp}": True,
            str(self.gpu): self.gpu,
            self.dtype: self.dtype != "auto",
            f"--quantization {self.quantization}": self.quantization,
            "expert parallel": self.expert_parallel,
            "CUDA toolkit": self.cuda_toolkit,
            "remote code": self.trust_remote_code,
            f"{self.max_model_len or 0:,} tokens": self.max_model_len,
            "FP8 cache": self.kv_cache_dtype == "fp8",
            f"{self.gpu_memory_utilization or 0:.0%} of the memory": self.gpu_memory_utilization,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def to_dict(self) -> Json:
        return {
            "engine": self.release.engine,
            "release": self.release.number,
            "tp": self.tp,
            "gpu": self.gpu.name if self.gpu else None,
            "capability": self.gpu.capability if self.gpu else None,
            "chip": self.gpu.chip.name if self.gpu else None,
            "dtype": self.dtype,
            "quantization": self.quantization,
            "expert_parallel": self.expert_parallel,
            "cuda_toolkit": self.cuda_toolkit,
            "trust_remote_code": self.trust_remote_code,
            "max_model_len": self.max_model_len,
            "kv_cache_dtype": self.kv_cache_dtype,
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "engine_python": self.engine_python,
        }

    def flags(self) -> list[str]:
        """The arguments that name this target to repack, less the defaults."""
        options = {
            "--tp": self.tp > 1 and str(self.tp),
            "--gpu": self.gpu and self.gpu.name.lower().replace(" ", "-"),
            "--engine": self.release != newest() and self.release.requirement,
            "--engine-python": self.engine_python,
            "--dtype": self.dtype != "auto" and self.dtype,
            "--quantization": self.quantization,
            "--max-model-len": self.max_model_len,
            "--kv-cache-dtype": self.kv_cache_dtype != "auto" and self.kv_cache_dtype,
            "--gpu-memory-utilization": self.gpu_memory_utilization,
        }
        flags = [str(word) for option in options.items() if option[1] for word in option]
        switches = {
            "--expert-parallel": self.expert_parallel,
            "--cuda-toolkit": self.cuda_toolkit,
            "--trust-remote-code": self.trust_remote_code,
        }
        return flags + [switch for switch, is_on in switches.items() if is_on]


def parse_target(
    *,
    tp: int = 1,
    gpu: str | None = None,
    engine: str | None = None,
    engine_python: str | os.PathLike[str] | None = None,
    dtype: str = "auto",
    quantization: str | None = None,
    expert_parallel: bool = False,
    cuda_toolkit: bool = False,
    trust_remote_code: bool = False,
    max_model_len: int | None = None,
    kv_cache_dtype: str = "auto",
    gpu_memory_utilization: float | None = None,
) -> Target:
    """The target that the user typed. Raises UsageError."""
    if not isinstance(tp, int) or isinstance(tp, bool) or not 1 <= tp <= MOST_RANKS:
        raise UsageError(f"--tp must be a whole number from 1 to {MOST_RANKS:,}, not {tp!r:.40}")
    if max_model_len is not None and not (type(max_model_len) is int and max_model_len > 0):
        raise UsageError(f"--max-model-len must be a number of tokens, not {max_model_len!r:.40}")
    share = gpu_memory_utilization
    if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
        raise UsageError(
            f"--gpu-memory-utilization must be above 0 and at most 1, not {share!r:.40}"
        )
    dtype = str(dtype).lower().removeprefix("torch.")
    python = None if engine_python is None else os.fspath(engine_python)
    if python is not None:
        from repack.engines.oracle.release import installed_release

        release = installed_release(python, engine)
    else:
        release = newest() if engine is None else parse_release(engine)
    return Target(
        tp,
        None if gpu is None else find_gpu(gpu),
        release,
        _choose("--dtype", _DTYPE_ALIASES.get(dtype, dtype), DTYPES),
        None if quantization is None else _choose("--quantization", quantization, QUANTIZATIONS),
        bool(expert_parallel),
        bool(cuda_toolkit),
        bool(trust_remote_code),
        max_model_len,
        _choose("--kv-cache-dtype", kv_cache_dtype, KV_CACHE_DTYPES),
        gpu_memory_utilization,
        python,
    )


def _choose(option: str, value: str, choices: tuple[str, ...]) -> str:
    if (choice := str(value).lower()) not in choices:
        raise UsageError(f"{option} must be {wording.listing(choices, 'or')}, not {value!r:.40}")
    return choice
