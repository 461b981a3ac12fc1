"""SGLang. Its profile says which schemes and families it takes, and rules add the shapes."""

from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.chips import GENERATIONS, Chip, Feature, cuda_chip
from repack.engines.engine import Engine, Host
from repack.engines.hosts import HALVES, TURING
from repack.engines.kernels import sglang
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, ShardedLayer
from repack.engines.model_class import config_class_problems, gpu_refusals, required_keys
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Problem
from repack.engines.releases import Release
from repack.engines.splitting import too_few_experts
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.needs import Convert, Densify, EditJson

_FLAGS = {
    "--tp": "--tp-size",
    "--expert-parallel": "--ep-size",
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
}
_MAMBA_GROUPS = 8
_LLAVA_TOWERS = ("clip_vision_model", "pixtral")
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
        if architecture := model.architecture:
            yield from config_class_problems(architecture, target.release)
            yield from required_keys(architecture, target.release)
            yield from _class_faults(architecture)
            yield from _unreadable_latents(model)
            if target.expert_parallel and architecture.experts % target.tp:
                message = f"SGLang cannot share {architecture.experts} experts out evenly."
                yield Problem(REFUSED, message, code="width-split")
            elif architecture.model_type.startswith(_NEED_AN_EXPERT_FOR_EACH_RANK):
                yield from too_few_experts(architecture.experts, target.tp)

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


def _unreadable_latents(model: Model) -> Iterator[Problem]:
    """SGLang decodes `kv_b_proj` after loading, with code of its own for a few formats."""
    for kind in (kind for kind in model.kinds if kind[0].slot and kind[0].slot.role == "kv_b"):
        format, scheme = kind[0].declared.format, kind[0].declared.weights
        is_plain = scheme is None or (scheme.symmetric and not scheme.act_order)
        if format.endswith("fp4-pack-quantized") or (format == "pack-quantized" and not is_plain):
            code, outcome = "unquantizable-module", f"stops, as it cannot do that for {scheme}"
        elif format == "gptq":
            code, outcome = "kernel-limit", "reads GPTQ as AWQ, into a matrix of the wrong shape"
        else:
            continue
        names = tuple(module.name for module in kind)
        message = f"SGLang decodes these modules after loading, and {outcome}."
        cures = TO_COMPRESSED_TENSORS, Convert("awq"), Densify(names)
        yield Problem(REFUSED, message, names, code=code, cures=cures)


def _class_faults(architecture: Architecture) -> Iterator[Problem]:
    text, family = architecture.text, architecture.model_class.model_type
    groups = text.get("n_groups")
    if family == "nemotron_h" and groups != text.raw.get("mamba_n_groups", _MAMBA_GROUPS):
        message = f"SGLang takes n_groups ({groups}) from mamba_n_groups, and fails while loading."
        edit = EditJson(CONFIG, ("mamba_n_groups",), groups)
        yield Problem(REFUSED, message, needs=(edit,), code="missing-setting")
    if family == "llama4_text" and architecture.experts:
        message = "SGLang's class for llama4_text loads no expert, and raises no error."
        yield Problem(WRONG_NUMBERS, message, code="class-fault")
    tower = architecture.settings.get("vision_config.model_type")
    if family == "llava" and tower and tower not in _LLAVA_TOWERS:
        message = f"SGLang's class for llava cannot build a tower of the type {tower!r:.40}."
        yield Problem(REFUSED, message, code="unsupported-architecture")
