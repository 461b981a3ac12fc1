"""Linear layers in GPTQ's format."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import (
    MARLIN_GROUPS,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    Reaction,
    ShardedLayer,
)
from repack.engines.kernels.weight_only import (
    MISALIGNED,
    NOT_WHOLE_GROUPS,
    mixed_precision,
    refuse_marlin_groups,
    require_act_order,
    takes_machete,
)
from repack.engines.problem import SLOW, WRONG_NUMBERS
from repack.formats.spec import Quirk
from repack.model.needs import Convert

PASCAL = range(60, 70)
_MACHETE_CRASHES = Reaction(
    'vLLM loads this, and Machete stops in "create_arguments" at the first forward pass.'
)


def gptq(layer: ShardedLayer) -> str | None:
    require_whole_words(layer)
    if is_plain_gptq(layer):
        return _exllama(layer)
    if not accepts_gptq(layer):
        return None
    if layer.scheme.group_size not in MARLIN_GROUPS:
        return refuse_marlin_groups(layer, TO_COMPRESSED_TENSORS)
    return mixed_precision(layer) if layer.require_whole_groups(_cut_group(layer)) else None


def require_whole_words(layer: ShardedLayer) -> None:
    if layer.shard:
        layer.require_whole_words(layer.shard.inputs, noun="inputs")
        layer.require_whole_words(*layer.shard.outputs, noun="outputs")


def _cut_group(layer: ShardedLayer) -> Reaction:
    if takes_machete(layer):
        return _MACHETE_CRASHES
    return layer.wrong_scales if layer.has(features.HUMMING) else layer.stops_with(NOT_WHOLE_GROUPS)


def is_plain_gptq(layer: ShardedLayer) -> bool:
    """Whether the release sends the config to Exllama instead of Marlin, overrides and all."""
    usual = None if layer.method.has_own_classes else layer.context.default.weights
    scheme = usual or layer.scheme
    suits_marlin = (
        scheme.bits in (4, 8)
        and scheme.symmetric
        and scheme.group_size in MARLIN_GROUPS
        and layer.capability >= layer.marlin_floor
    )
    is_forced = layer.target.quantization == "gptq"
    return layer.has(features.PLAIN_GPTQ) and (is_forced or not suits_marlin)


def accepts_gptq(layer: ShardedLayer) -> bool:
    """Whether Marlin's reading of a GPTQ config takes the scheme and the GPU."""
    scheme, release = layer.scheme, layer.target.release
    require_act_order(layer, features.ACT_ORDER, "desc_act=True")
    if scheme.bits not in (4, 8) or not scheme.symmetric:
        what = f"{scheme.bits}-bit GPTQ" if scheme.symmetric else "GPTQ with zero points"
        layer.refuse_scheme(
            f'{release.lacks(features.PLAIN_GPTQ, what)} It stops with "Unsupported quantization '
            f'config: bits={scheme.bits}, sym={scheme.symmetric}".',
            TO_COMPRESSED_TENSORS,
        )
        return False
    if layer.capability < layer.marlin_floor:
        message = release.lacks(features.PLAIN_GPTQ, "GPTQ on GPUs older than sm_75 (T4)")
        layer.refuse("gpu-too-old", message, TO_DENSE)
        return False
    return True


def _exllama(layer: ShardedLayer) -> str | None:
    scheme = layer.scheme
    if scheme.bits not in (2, 3, 4, 8):
        layer.refuse_scheme(f"vLLM has no kernel for {scheme.bits}-bit GPTQ.")
        return None
    if layer.method.plain_kernel_needs_float16:
        layer.require_method_dtype("float16", "gptq")
    if Quirk.V2_ZEROS in layer.encoding.quirks and not layer.has(features.GPTQ_V2):
        message = (
            f"{layer.target.release} does not know gptq_v2, and adds 1 to every zero point. "
            "It loads without an error and computes wrong numbers."
        )
        layer.report(WRONG_NUMBERS, "unsupported-format", message, Convert("gptq"), TO_DENSE)
    layer.require_whole_groups(layer.stops_with(MISALIGNED))
    if layer.capability in PASCAL:
        message = (
            "On Pascal GPUs the GPTQ kernel is so slow on long prompts that requests can end in "
            "asyncio.TimeoutError. Raise VLLM_ENGINE_ITERATION_TIMEOUT_S."
        )
        layer.report(SLOW, "slow-prefill", message, TO_DENSE)
    else:
        layer.fall_back("Exllama", "Marlin", "Marlin does not take this config on this GPU")
    return "Exllama"
