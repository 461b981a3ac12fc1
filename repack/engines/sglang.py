"""SGLang. Its profile says which schemes and families it takes, and rules add the shapes."""

from collections.abc import Iterator

from repack.engines.chips import GENERATIONS, Chip, Feature, cuda_chip
from repack.engines.dtypes import HALVES
from repack.engines.engine import Engine, Host
from repack.engines.faults import TURING, online_rotations
from repack.engines.kernels import sglang
from repack.engines.kernels.sharded_layer import ShardedLayer
from repack.engines.model_class import config_class_problems, gpu_refusals, required_keys
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.releases import Release
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.model import Model

_FLAGS = {
    "--tp": "--tp-size",
    "--expert-parallel": "--ep-size",
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
}
_NEED_AN_EXPERT_FOR_EACH_RANK = ("deepseek", "glm", "minimax", "qwen")


class Sglang(Engine):
    serve_words = ("sglang", "serve", "--model-path")

    def generations(self, release: Release) -> list[Chip]:
        return [chip for chip in GENERATIONS if chip.capability >= TURING]

    def resolve_dtype(self, model: Model, target: Target, chip: Chip) -> str:
        if not chip.has(Feature.BFLOAT16):
            return "float16"  # whatever --dtype says
        if target.dtype != "auto":
            return target.dtype
        is_gemma = str(model.config.get("model_type")).startswith("gemma")
        return HALVES.get(model.dtype or "", "bfloat16" if is_gemma else "float16")

    def model_problems(self, model: Model, target: Target) -> Iterator[Problem]:
        yield from online_rotations(model, target)
        if architecture := model.architecture:
            yield from config_class_problems(architecture, target.release)
            yield from required_keys(architecture, target.release)
            yield from _too_few_experts(architecture, target.tp)

    def host_problems(self, model: Model, target: Target, host: Host) -> Iterator[Problem]:
        if host.chip.capability < TURING:
            message = f"{target.release} needs {cuda_chip(TURING)} or newer."
            yield Problem(REFUSED, message, code="gpu-too-old")
        if any(gpu_refusals(model, host.chip.capability)):
            message = (
                "This model's attention needs kernels that few GPUs have. SGLang picks them after "
                "loading, which repack has not seen."
            )
            yield Problem(NOT_KNOWN, message, code="no-attention-backend")
        if host.dtype == "float32" and host.is_quantized:
            message = 'SGLang stops with "torch.float32 is not supported for quantization method".'
            yield Problem(REFUSED, message, code="dtype-refused")

    def choose_kernel(self, layer: ShardedLayer) -> str | None:
        return sglang.choose_kernel(layer)

    def spell(self, option: str, values: list[str], target: Target) -> list[str]:
        own_values = {"--expert-parallel": [str(target.tp)], "--kv-cache-dtype": ["fp8_e4m3"]}
        return [_FLAGS.get(option, option), *own_values.get(option, values)]


def _too_few_experts(architecture: Architecture, tp: int) -> Iterator[Problem]:
    experts, model_type = architecture.experts, architecture.model_type
    if 0 < experts < tp and model_type.startswith(_NEED_AN_EXPERT_FOR_EACH_RANK):
        error = f"Tensor parallel size {tp} is greater than the number of experts {experts}"
        yield Problem(REFUSED, f'SGLang stops with "{error}".', code="width-split")
