"""Configs of real models, with two layers each, and quantization configs to plan them with."""

import json

from repack import check


def model(class_name, model_type, hidden, mlp, heads, kv_heads, vocab, **more):
    return {
        "architectures": [f"{class_name}ForCausalLM"],
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": 2,
        "vocab_size": vocab,
        "torch_dtype": "bfloat16",
    } | more


SMOLLM_135M = model("Llama", "llama", 576, 1536, 9, 3, 49152)
LLAMA_8B = model("Llama", "llama", 4096, 14336, 32, 8, 128256)
QWEN2_7B = model("Qwen2", "qwen2", 3584, 18944, 28, 4, 152064)
QWEN2_72B = model("Qwen2", "qwen2", 8192, 29568, 64, 8, 152064)
GEMMA2_9B = model("Gemma2", "gemma2", 3584, 14336, 16, 8, 256000, head_dim=256)
GEMMA2_27B = model("Gemma2", "gemma2", 4608, 36864, 32, 16, 256000, head_dim=128)
QWEN3_30B = model(
    "Qwen3Moe", "qwen3_moe", 2048, 6144, 32, 4, 151936,
    head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
)  # fmt: skip

FP8_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


def gptq(**changes):
    usual = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return {"quant_method": "gptq"} | usual | changes


def awq(**changes):
    return {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True} | changes


def packed(bits=4, group=128, format="pack-quantized", **changes):
    weights = {"num_bits": bits, "type": "int", "strategy": "group" if group else "channel"}
    weights |= {"group_size": group} if group else {}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    } | changes


def plan(config, quantization=None, **changes):
    return config | ({"quantization_config": quantization} if quantization else {}) | changes


def check_plan(folder, config, **target):
    (folder / "config.json").write_text(json.dumps(config))
    return check(folder / "config.json", **target)
