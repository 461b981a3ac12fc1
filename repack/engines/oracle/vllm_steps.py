"""What vLLM does with a checkpoint up to the end of loading, in its own code."""

import re
import sys
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import fused_moe, rotary_embedding
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import interfaces
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from repack.engines.oracle.layer_notes import TOWERS, LayerNotes, first_attribute, is_gpt_oss_layer
from repack.engines.oracle.tensors import Redirect, header_tensors
from repack.engines.oracle.vllm_host import pretend_rank

_EXPERTS = getattr(fused_moe, "RoutedExperts", None) or fused_moe.FusedMoE
_KERNEL_SLOTS = ("experts_cls", "kernel", "fp8_linear", "linear_kernel", "ocp_mx_linear")
NEEDS_NO_TENSOR = re.compile(
    r"\.(mla_)?attn\.\w+$|\.([qkv]|prob)_(scale|zero_point)$"
    r"|\.w(13|2)_(bias|input_global_scale|weight_chan_scale)$|g_idx(_sort_indices)?$"
    r"|experts\.router\.e_score_correction_bias$"
)
"""KV-cache scales, group indices, and what experts get whatever the config or work out later."""


def run(request: dict[str, Any], found: dict[str, Any]) -> None:
    """Fill in `found` stage by stage. Whatever vLLM raises goes to the caller."""
    folder, tp = Path(request["path"]), request["tp"]
    found["stage"] = "config"
    config = configure(request)
    model_config = config.model_config
    current_platform.check_if_supports_dtype(model_config.dtype)  # as each worker does
    found["dtype"] = str(model_config.dtype).removeprefix("torch.")

    has_weights = any(folder.glob("*.safetensors"))
    labels = config.quant_config
    if not has_weights and getattr(labels, "modules_in_block_to_quantize", None) == []:
        labels.modules_in_block_to_quantize = ["."]  # GPTQ would look for them in the headers
    for rank in sorted({0, tp - 1}) if has_weights else [0]:
        found["stage"] = "construct"
        redirect = Redirect("cpu" if request["reads_values"] else "meta")
        with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype), redirect:
            model = construct(config, rank, redirect.device)
            found["stage"] = None
            found |= describe(model)
            found["untiled"] = _cut_heads(model, model_config.get_head_size())
            if not has_weights:
                return
            found["stage"] = "load"
            loader = get_model_loader(config.load_config)
            if not request["reads_values"]:
                loader.get_all_weights = lambda *_: header_tensors(folder)
            with redirect.loading():
                loader.load_weights(model, model_config)
        found["stage"] = None
        found["unloaded"] = sorted({*found.get("unloaded", ()), *_unloaded(model, redirect, rank)})


def configure(request: dict[str, Any]) -> Any:
    vars(envs).pop("VLLM_ATTENTION_BACKEND", None)  # older releases leave the last model's there
    # Older releases weigh the swap space against this host's RAM.
    swap = {"swap_space": 0} if hasattr(EngineArgs, "swap_space") else {}
    return EngineArgs(
        model=request["path"],
        tensor_parallel_size=request["tp"],
        distributed_executor_backend="mp",  # or older releases count this host's GPUs
        dtype=request["dtype"],
        quantization=request["quantization"],
        enable_expert_parallel=request["expert_parallel"],
        trust_remote_code=False,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        **swap,
    ).create_engine_config()


def construct(config: Any, rank: int, device: torch.device) -> Any:
    pretend_rank(config.parallel_config.tensor_parallel_size, rank)
    config.compilation_config.static_forward_context.clear()
    rotary_embedding._ROPE_DICT.clear()
    fuser = sys.modules.get("vllm.model_executor.models.transformers.fuser")
    if clear := getattr(getattr(fuser, "get_fusers", None), "cache_clear", None):
        clear()  # it would keep the sizes of each class's first model
    if labels := config.quant_config:  # or a model's fused names would go into a class's own dict
        labels.packed_modules_mapping = dict(labels.packed_modules_mapping)
    for shared in (interfaces.SupportsLoRA, interfaces.SupportsQuant):
        (getattr(shared, "packed_modules_mapping", None) or {}).clear()  # or into one of these
    with device:
        return initialize_model(vllm_config=config, model_config=config.model_config)


def describe(model: Any) -> dict[str, Any]:
    notes = LayerNotes()
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, _EXPERTS)):
            continue
        is_routed = isinstance(layer, _EXPERTS)
        method = getattr(layer, "scheme", None) or layer.quant_method
        wrapper = getattr(method, "scheme", method)
        method = getattr(wrapper, "linear_method", getattr(wrapper, "inner_method", 0)) or method
        is_plain = "Unquantized" in type(method).__name__
        slots = (getattr(method, slot, None) for slot in _KERNEL_SLOTS if not is_plain)
        kernel = next(filter(None, slots), method)
        notes.kernel(name, getattr(kernel, "__name__", type(kernel).__name__), is_routed=is_routed)

        size = first_attribute("group_size", layer, getattr(kernel, "config", None), method)
        if is_routed:
            notes.inputs(name, _expert_widths(layer, "_unpadded"), size or 0)
        else:
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            notes.inputs(name, [width], size or 0)
        block = getattr(layer, "weight_block_size", None)
        if block and isinstance(layer, ColumnParallelLinear):
            notes.outputs(name, layer.output_partition_sizes, block[0], is_cut=layer.tp_size > 1)
    return notes.to_dict()


def _cut_heads(model: Any, head_size: int) -> dict[str, str]:
    """Where the Transformers backend fails to fuse q, k and v, it cuts keys like any output."""
    return {
        name: f"each rank gets {rows} of a KV head's {head_size} outputs"
        for name, layer in model.named_modules()
        if name.endswith("self_attn.k_proj") and isinstance(layer, ColumnParallelLinear)
        if (rows := layer.output_size_per_partition) < head_size <= layer.output_size
        and not TOWERS.search(name)
    }


def _unloaded(model: Any, redirect: Redirect, rank: int) -> list[str]:
    """vLLM checks this only for unquantized models."""
    layers = dict(model.named_modules())
    padded = tuple(name for name, layer in layers.items() if _is_padded(layer))
    weight_only = tuple(name for name, layer in layers.items() if _drops_input_scales(layer))
    return [
        name
        for name, is_begun in redirect.shortfalls(model)
        if not NEEDS_NO_TENSOR.search(name)
        and not (is_begun and name.startswith(padded))
        and not (rank and is_gpt_oss_layer(layers[name.rpartition(".")[0]]))
        and not (name.endswith("input_scale") and name.startswith(weight_only))
        and not (name.endswith("_scale") and _has_unit_scales(layers[name.rpartition(".")[0]]))
        and not (name.endswith(".weight") and _has_spare_weight(layers[name.rpartition(".")[0]]))
    ]


def _expert_widths(layer: Any, suffix: str = "") -> list[int]:
    moe = layer.moe_config
    if not hasattr(moe, "hidden_dim_unpadded"):  # older releases
        return [layer.hidden_size, layer.intermediate_size_per_partition]
    axes = "hidden_dim", "intermediate_size_per_partition"
    return [getattr(moe, axis + suffix) for axis in axes]


def _is_padded(layer: Any) -> bool:
    """Whether vLLM made these experts wider than the checkpoint's, to suit a kernel."""
    is_routed = isinstance(layer, _EXPERTS)
    return is_routed and (
        is_gpt_oss_layer(layer) or _expert_widths(layer) != _expert_widths(layer, "_unpadded")
    )


def _has_spare_weight(layer: Any) -> bool:
    """A bitmask's is filled after loading, and Humming's is a placeholder."""
    return hasattr(layer, "bitmask") or layer.weight.dim() == 0


def _has_unit_scales(layer: Any) -> bool:
    """The 2:4 kernel always takes scales, so for floats vLLM makes them itself."""
    return getattr(getattr(layer, "scheme", None), "quantized", None) is False


def _drops_input_scales(layer: Any) -> bool:
    """ModelOpt's weight-only layers make room for input scales, and then discard them."""
    method = getattr(layer, "quant_method", None)
    is_dropping = type(getattr(method, "fmt", None)).__name__ == "_DropInputScale"
    return is_dropping or "W4A16" in type(method).__name__ or getattr(method, "use_a16", False)
