"""Checkpoints that reproduce public bug reports on which repack once went wrong.

The verdicts are model-labelled. Those for an older release rest on the report, and the others on
vLLM 0.36.0 itself.
"""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repack.formats.bits import pack, unpack
from tests.support.architectures import DELTA_NET, QWEN_TOWER
from tests.support.editing import (
    BF16,
    copy_checkpoint,
    drop_all,
    edit_json,
    edit_quantization,
    edit_tensors,
    suit_transformers_4,
)
from tests.support.families import family_config, wrapper_config
from tests.support.synthetic import llama, write_checkpoint

MLP = "model.layers.0.mlp"


class Reported(NamedTuple):
    write: Callable[[Path], None]
    report: str
    code: str | None
    """The rule of the error, or None if it must pass."""

    names: str
    has_exact_cure: bool
    target: dict[str, object]


REPORTED: list[Reported] = []


def reported(report, code=None, names="", *, exact=False, **target):
    def register(write):
        REPORTED.append(Reported(write, report, code, names, exact, target))
        return write

    return register


def quantize(folder, pattern, bits=4):
    """Rounds the float modules whose names match, as compressed-tensors packs them."""
    half = 1 << (bits - 1)
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if re.search(rf"({pattern})\.weight$", name)]:
            weight = tensors.pop(name).astype(np.float32)
            groups = weight.reshape(len(weight), -1, 128)
            scale = (np.abs(groups).max(-1) / (half - 1)).astype(BF16)
            codes = np.rint(groups / scale[..., None].astype(np.float32)).clip(-half, half - 1)
            packed = pack((codes + half).astype(np.uint8).reshape(weight.shape), bits)
            tensors[f"{name}_packed"], tensors[f"{name}_scale"] = packed.view(np.int32), scale
            tensors[f"{name}_shape"] = np.array(weight.shape)


def add_group(folder, target, bits=4):
    with edit_quantization(folder) as quantization:
        first = quantization["config_groups"]["group_0"]
        own = {"targets": [target], "weights": first["weights"] | {"num_bits": bits}}
        quantization["config_groups"]["group_1"] = first | own


def partly_quantized(folder, config, pattern=r"layers\..*_proj", ignore=()):
    """A float model with the config of an int4 one, and the matching modules rounded."""
    write_checkpoint(folder, config, "dense")
    quantize(folder, pattern)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", *ignore],
        }


def with_one_module_in_8_bits(folder, module, target):
    partly_quantized(folder, llama(), rf"layers\..*(?<!{module})_proj")
    quantize(folder, f"{module}_proj", bits=8)
    add_group(folder, target, bits=8)


def qwen35(class_name, model_type):
    text = llama(num_hidden_layers=2, head_dim=256) | DELTA_NET
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return text | {"architectures": [class_name], "model_type": model_type}


@reported("vllm-project/vllm#45535", "unquantizable-module", "embed_tokens")
def packed_embedding_tied(folder):
    partly_quantized(folder, llama(tie_word_embeddings=True), r".*_proj|embed_tokens")
    add_group(folder, "Embedding")


@reported(
    "vllm-project/vllm#45535", "misread-config", "embed_tokens", exact=True, engine="vllm==0.23.0"
)
def embedding_targeted_by_name(folder):
    partly_quantized(folder, llama(), r".*_proj|embed_tokens")
    add_group(folder, "re:.*embed_tokens$")


@reported("intel/auto-round#1377", "float-module-targeted", "merger", exact=True)
def float_merger_not_ignored(folder):
    partly_quantized(folder, wrapper_config("qwen3_vl"), ignore=["re:.*visual.blocks.*"])


@reported("intel/auto-round#1984", "invalid-config", "layer_types")
def unknown_layer_type(folder):
    write_checkpoint(folder, llama(layer_types=["vendor_sparse"]))


@reported(
    "modelscope/ms-swift#8098",
    "tokenizer-class",
    "tokenizer_class",
    exact=True,
    engine="vllm==0.17.0",
)
def new_tokenizer_class_on_old_release(folder):
    copy_checkpoint("ct-w4a16-g128-sym", folder)


@reported(
    "vllm-project/vllm#41161", "kernel-limit", "actorder", exact=True,
    engine="vllm==0.19.1", tp=2, gpu="h100",
)  # fmt: skip
def static_actorder_on_split_experts(folder):
    config = family_config("qwen3_moe", moe_intermediate_size=768)
    partly_quantized(folder, config, ignore=["re:.*mlp.gate$"])
    with edit_tensors(folder) as tensors:
        tensors |= {n: np.repeat(t, 4, 1) for n, t in tensors.items() if n.endswith("_scale")}
    with edit_quantization(folder) as quantization:
        quantization["config_groups"]["group_0"]["weights"].update(group_size=32, actorder="static")


@reported(
    "vllm-project/llm-compressor#1489", "kernel-shape", "down_proj has 320", exact=True,
    engine="vllm==0.9.0", gpu="h100",
)  # fmt: skip
def no_kernel_for_groups_of_64(folder):
    suit_transformers_4(write_checkpoint(folder, llama(intermediate_size=320), "w4a16-g64"))


@reported("intel/auto-round#2187", "scheme-mismatch", "Linear", exact=True)
def two_groups_target_linear(folder):
    with_one_module_in_8_bits(folder, "down", "Linear")


@reported("intel/auto-round#2174", "mixed-fusion", "up_proj", exact=True)
def fused_parts_differ_in_bits(folder):
    with_one_module_in_8_bits(folder, "up", f"{MLP}.up_proj")


@reported("vllm-project/llm-compressor#1321", "saved-uncompressed", "dense", exact=True)
def saved_uncompressed(folder):
    copy_checkpoint("ct-w4a16-g128-sym", folder)
    with edit_tensors(folder) as tensors:
        for name in [name[: -len("_packed")] for name in tensors if name.endswith("_packed")]:
            scale = np.repeat(tensors[f"{name}_scale"].astype(np.float32), 128, 1)
            codes = unpack(tensors.pop(f"{name}_packed").view(np.uint32), 4, scale.shape[1])
            tensors[name] = ((codes - np.float32(8)) * scale).astype(BF16)
    drop_all(folder, "weight_shape")
    with edit_quantization(folder) as quantization:
        quantization.update(format="dense", quantization_status="frozen")
        quantization["config_groups"]["group_0"]["format"] = "dense"


@reported("vllm-project/vllm#5353", "misnamed-tensor", "act_scale", exact=True)
def input_scales_under_old_name(folder):
    copy_checkpoint("fp8-static-tensor", folder)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("input_scale", "act_scale")] = tensors.pop(name)


@reported("ModelCloud/GPTQModel#2271", "mixed-fusion", "experts.1")
def one_expert_float(folder):
    write_checkpoint(folder, family_config("qwen3_moe"), "gptq")
    floats = write_checkpoint(folder / "floats", family_config("qwen3_moe"), "dense")
    with edit_tensors(folder) as tensors, edit_tensors(floats) as dense:
        for name in [name for name in tensors if ".experts.1." in name]:
            del tensors[name]
        tensors |= {name: tensor for name, tensor in dense.items() if ".experts.1." in name}
    shutil.rmtree(floats)


@reported("vllm-project/vllm#47473", "misread-config", "v_proj", exact=True)
def gemma4_absent_v_proj_not_ignored(folder):
    config = llama(model_type="gemma4_text", architectures=["Gemma4ForCausalLM"], head_dim=128)
    config |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config |= {"global_head_dim": 128, "hidden_size_per_layer_input": 0}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    names = [f"model.layers.{layer}.self_attn.{part}_proj" for layer in (0, 1) for part in "qkov"]
    partly_quantized(folder, config, r"mlp\..*_proj", ignore=names[:-1])


@reported("vllm-project/llm-compressor#2060", "float-module-targeted", "experts", exact=True)
def stacked_float_experts_targeted(folder):
    config = family_config("qwen3_moe", num_hidden_layers=1)
    partly_quantized(folder, config, r"self_attn\..*_proj", ignore=[f"{MLP}.gate"])
    with edit_tensors(folder) as tensors:
        gate, up, down = (
            np.stack([tensors.pop(f"{MLP}.experts.{n}.{name}_proj.weight") for n in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors[f"{MLP}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{MLP}.experts.down_proj"] = down


@reported("vllm-project/vllm#54304", "unquantizable-module", "embed_tokens")
def qwen35_packed_embedding(folder):
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config["text_config"] = qwen35("Qwen3_5ForCausalLM", "qwen3_5_text")
    config["vision_config"] = QWEN_TOWER | {"out_hidden_size": 256}
    ignore = ["re:.*visual.*", "re:.*in_proj_[ab]$"]
    partly_quantized(folder, config, r"layers\..*(_proj|_qkv|_z)|embed_tokens", ignore)
    add_group(folder, "Embedding")


@reported("vllm-project/vllm#45132", "quantized-module-ignored", "lm_head", gpu="b200")
def modelopt_head_quantized_and_excluded(folder):
    copy_checkpoint("modelopt-nvfp4-kv-fp8", folder)
    with edit_tensors(folder) as tensors:
        rows = len(tensors["model.embed_tokens.weight"])
        for name in [name for name in tensors if name.startswith(f"{MLP}.up_proj.")]:
            part = tensors[name]
            part = np.resize(part, (rows, part.shape[1])) if part.ndim else part
            tensors[name.replace(f"{MLP}.up_proj", "lm_head")] = part
    with edit_json(folder / "config.json") as config:
        config["tie_word_embeddings"] = False


@reported("intel/auto-round#1377")
def auto_round_healthy(folder):
    copy_checkpoint("gptq-v1-w4-g128", folder)
    drop_all(folder, ".g_idx")
    (folder / "quantize_config.json").unlink()
    with edit_json(folder / "config.json") as config:
        packing = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
        config["quantization_config"] = packing | {"bits": 4, "group_size": 128, "sym": True}


@reported("vllm-project/llm-compressor#2730", gpu="b200")
def mxfp4_beside_mxfp8_healthy(folder):
    module = "model.layers.0.self_attn.o_proj"
    copy_checkpoint("ct-mxfp4", folder)
    with edit_tensors(folder) as tensors:
        rows, columns = tensors.pop(f"{module}.weight_packed").shape
        values = np.random.default_rng(0).standard_normal((rows, 2 * columns))
        tensors[f"{module}.weight"] = values.astype("float8_e4m3fn")
    add_group(folder, module, bits=8)
    with edit_quantization(folder) as quantization:
        group = quantization["config_groups"]["group_1"]
        group |= {
            "format": "mxfp8-quantized",
            "input_activations": group["weights"] | {"dynamic": True},
        }
        quantization["format"] = "mixed-precision"


@reported("sgl-project/sglang#13214")
def gate_and_up_fused_on_disk(folder):
    write_checkpoint(folder, llama())
    with edit_tensors(folder) as tensors:
        for part in ("weight_packed", "weight_scale", "weight_shape"):
            halves = [tensors.pop(f"{MLP}.{name}_proj.{part}") for name in ("gate", "up")]
            tensors[f"{MLP}.gate_up_proj.{part}"] = np.concatenate(halves)
        tensors[f"{MLP}.gate_up_proj.weight_shape"] = np.array([1024, 256])


@reported(
    "vllm-project/llm-compressor#2842", "unsupported-architecture", "qwen3_5_text",
    engine="vllm==0.23.0",
)  # fmt: skip
def qwen35_text_config_alone(folder):
    config = qwen35("Qwen3_5ForCausalLM", "qwen3_5_text")
    partly_quantized(folder, config, r"layers\..*(_proj|_qkv|_z)", ["re:.*in_proj_[ab]$"])
