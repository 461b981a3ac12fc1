"""What SGLang does with a checkpoint until its weights are ready, in its own code."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context as runtime
from sglang.srt.configs import model_execution as execution
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_executor.model_runner import check_quantized_moe_compatibility
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_loader.loader import get_model_loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.server_args import ServerArgs

from repack.engines.oracle.layer_notes import LayerNotes, first_attribute, is_gpt_oss_layer
from repack.engines.oracle.sglang_host import JIT_KERNELS, pretend_rank
from repack.engines.oracle.stand_ins import StandIn, is_stand_in_error
from repack.engines.oracle.tensors import Redirect, header_tensors

_NEEDS_NO_TENSOR = re.compile(r"\.attn(_m[hq]a)?\.[kv]_scale$|g_idx(_sort_indices)?$")
"""KV-cache scales, and group indices, which are read only with act-order."""


def run(request: dict[str, Any], found: dict[str, Any]) -> None:
    """Fill in `found` stage by stage. Whatever SGLang raises goes to the caller."""
    folder, tp = Path(request["path"]), request["tp"]
    has_weights = any(folder.glob("*.safetensors"))
    for rank in sorted({0, tp - 1}) if has_weights else [0]:
        found["stage"] = "config"
        config = _configure(request, rank)
        found |= {"stage": "construct", "dtype": str(config.dtype).removeprefix("torch.")}
        factory._ROPE_DICT.clear()
        loader = get_model_loader(load_model_utils.build_model_selection_load_config(None), config)
        redirect = Redirect("cpu" if request["reads_values"] else "meta")
        role = execution.model_role_scope(execution.ModelRole.TARGET)
        with role, set_default_torch_dtype(config.dtype), redirect:
            device = SimpleNamespace(device=redirect.device.type)
            model = loader.construct_model(model_config=config, device_config=device)
            found["stage"] = None
            found |= _describe(model)
            if has_weights:
                found["stage"] = "load"
                real = loader._get_all_weights(config, model)
                tensors = real if request["reads_values"] else header_tensors(folder)
                with redirect.loading():
                    loader.load_weights_only(model, tensors, torch.device("cpu"))
                found["unloaded"] = sorted(
                    {*found.get("unloaded", ()), *_unloaded(model, redirect, rank)}
                )
            found["stage"] = "prepare"
            found["untiled"] = _prepare(model, redirect)
        ep = tp if request["expert_parallel"] else 1
        check_quantized_moe_compatibility(
            model_config=config, tp_size=tp, moe_ep_size=ep, moe_dp_size=1
        )


def _configure(request: dict[str, Any], rank: int) -> Any:
    """What the launcher and one rank's scheduler do before a model is built."""
    runtime.reset_context()
    arguments = ServerArgs(
        model_path=request["path"],
        tp_size=request["tp"],
        ep_size=request["tp"] if request["expert_parallel"] else 1,
        dtype=request["dtype"],
        quantization=request["quantization"],
        trust_remote_code=False,
        skip_tokenizer_init=True,
    )
    arguments.resolve_once()
    arguments.check_server_args()
    pretend_rank(arguments, rank)
    config = ModelConfig.from_server_args(arguments)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()
    roles = execution.resolve_model_execution_configs({execution.ModelRole.TARGET: config})
    runtime.install_model_execution_configs(roles)
    load_model_utils.maybe_downgrade_dtype_for_legacy_gpu(model_config=config)
    return config


def _describe(model: Any) -> dict[str, Any]:
    notes = LayerNotes()
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, FusedMoE)):
            continue
        is_routed = isinstance(layer, FusedMoE)
        method = getattr(layer, "scheme", None) or layer.quant_method
        config = getattr(method, "quant_config", None)
        block = first_attribute("weight_block_size", method, config)
        notes.kernel(name, kernel := _kernel(method, block), is_routed=is_routed)
        if "Unquantized" in kernel:
            continue
        if not getattr(config, "desc_act", False):  # with act-order, each rank gets every scale
            key = "intermediate_size_per_partition" if is_routed else "input_size_per_partition"
            width = getattr(layer, key, None) or layer.input_size
            notes.inputs(name, [width], first_attribute("group_size", layer, method, config) or 0)
        if block and isinstance(layer, ColumnParallelLinear):
            parts = layer.output_partition_sizes
            notes.outputs(name, parts, block[0], is_cut=sum(parts) < layer.output_size)
    return notes.to_dict()


def _kernel(method: Any, block: object) -> str:
    """The method's class, and its backend where that is fixed before the first forward pass."""
    name = type(method).__name__
    if getattr(method, "use_marlin", False):
        return f"{name}/marlin"
    if runner := getattr(method, "runner", None):
        return f"{name}/{runner.runner_backend.value}"
    if block and (gemm := getattr(method, "w8a8_block_fp8_linear", None)):
        return f"{name}/{getattr(gemm, 'func', gemm).__name__.partition('_')[0]}"
    return name


def _unloaded(model: Any, redirect: Redirect, rank: int) -> list[str]:
    """SGLang checks none of this. Its weight-only NVFP4 layers have input scales to spare."""
    weight_only = tuple(
        name
        for name, layer in model.named_modules()
        if getattr(
            first_attribute("quant_config", getattr(layer, "quant_method", 0)), "is_w4a16", 0
        )
    )
    padded = tuple(name for name, layer in model.named_modules() if is_gpt_oss_layer(layer))
    return [
        name
        for name, is_begun in redirect.shortfalls(model)
        if not _NEEDS_NO_TENSOR.search(name)
        and not ((is_begun or rank) and name.startswith(padded))
        and not (name.endswith("input_scale") and name.startswith(weight_only))
    ]


def _prepare(model: Any, redirect: Redirect) -> dict[str, str]:
    """Let each method make its weights ready. Returns the shapes that Marlin has no tiles for."""
    untiled = {}
    for name, layer in model.named_modules():
        if (method := getattr(layer, "quant_method", None)) is None:
            continue
        JIT_KERNELS.reset_mock()
        made_up = StandIn.calls + redirect.reads
        try:
            method.process_weights_after_loading(layer)
        except Exception as error:
            is_tainted = StandIn.calls + redirect.reads > made_up or JIT_KERNELS.mock_calls
            if not (is_tainted or is_stand_in_error(error)):
                raise
        for call in JIT_KERNELS.gptq_marlin_repack.call_args_list:
            inputs, outputs = call.args[3:5]
            if inputs % 64 or outputs % 64 or (inputs % 128 and outputs % 128):
                untiled[name] = f"Marlin has no tiles for {inputs} inputs and {outputs} outputs"
    return untiled
