"""Draws random models and targets to put to vLLM. The same seed gives the same cases."""

from collections.abc import Sequence
from math import lcm
from random import Random
from typing import Any

Json = dict[str, Any]

HOSTS = [(capability, False) for capability in (70, 75, 80, 80, 80, 86, 89, 90, 90, 90, 100, 120)]
HOSTS += [(90, True), (100, True), (120, True)]
"""Compute capabilities, and whether the host has a CUDA toolkit."""

CLASSES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "mistral": "Mistral",
    "qwen3": "Qwen3",
    "phi3": "Phi3",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
}
_SIGLIP = {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 14}
_TOWER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2}
WRAPPERS = {
    "llama": ("llava", "Llava"),
    "gemma3_text": ("gemma3", "Gemma3"),
    "qwen2": ("qwen2_5_vl", "Qwen2_5_VL"),
}
"""The vision-language model that a text model may be wrapped in."""

TOWERS = ("vision_tower", "multi_modal_projector", "visual")
ROUTERS = (r".*\.gate$", r".*shared_expert_gate$")
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
EXCLUSIONS = (
    *(".*down_proj", ".*o_proj", ".*self_attn", ".*mlp", ".*shared_expert", r".*\.experts"),
    *(".*k_proj", ".*up_proj", ".*[qkv]_proj", ".*kv_a_proj", r".*layers\.1\."),
)


def draw_cases(seed: int, count: int, *, small: bool = False) -> list[Json]:
    """Requests for the oracle, in order of GPU. `small` models can be written out with weights."""
    random = Random(seed)
    cases = [_draw_case(random, small) for _ in range(count)]
    return sorted(cases, key=lambda case: (case["capability"], case["cuda_toolkit"]))


def _draw_case(random: Random, small: bool) -> Json:
    tp = random.choice((1, 2) * 5 + (4, 4, 4, 8, 8, 3) + (() if small else (4, 8, 6, 16)))
    config = _draw_model(random, tp, small)
    has_experts = "num_experts_per_tok" in config
    is_wrapped = not small and config["model_type"] in WRAPPERS and random.random() < 0.3
    if is_wrapped:
        config = _wrap(random, config)
    dtype = random.choice(("bfloat16",) * 6 + ("float16",) * 3 + ("float32",))
    config["torch_dtype"] = dtype
    draw = random.choice((_gptq,) * 4 + (_awq,) * 3 + (_fp8,) * 3 + (_compressed,) * 10 + (None,))
    if draw and not (is_wrapped and draw is _fp8):  # fp8 has no patterns to spare a tower with
        excluded = [random.choice(EXCLUSIONS)] * (random.random() < 0.15)
        excluded += [f".*{tower}" for tower in TOWERS] * is_wrapped
        config["quantization_config"] = draw(random, [*ROUTERS * has_experts, *excluded])
    at_load = 0.02 if draw else 0 if small else 0.6  # quantizing real weights takes a GPU
    capability, cuda_toolkit = random.choice(HOSTS)
    return {
        "config": config,
        "tp": tp,
        "capability": capability,
        "cuda_toolkit": cuda_toolkit,
        "dtype": random.choice(("auto",) * 21 + ("float16", "bfloat16") * 2 + ("float32",)),
        "quantization": "fp8" if random.random() < at_load else None,
        "expert_parallel": random.random() < (0.3 if has_experts else 0.01),
    }


def _draw_model(random: Random, tp: int, small: bool) -> Json:
    is_round = random.random() < 0.65  # or nearly every case would be refused

    def width(least: int, most: int) -> int:
        step = random.choice((8, 16, 32, 64, 64, 128, 128, 256))
        step = random.choice((32, 64, 128, 128, 128, 128)) * tp if is_round else step
        least, most = (least // 8, most // 16) if small else (least, most)
        return step * random.randint(-(-least // step), max(most // step, -(-least // step)))

    model_type = random.choice(list(CLASSES))
    kv_heads = random.choice((1, tp, tp, 2 * tp) if is_round else (1, 2, 2, 3, 4, 4, 8, 8))
    heads = kv_heads * random.choice((1, 2, 4) if small else (1, 2, 3, 4, 4, 6, 7, 8, 8))
    if heads % tp and (is_round or random.random() < 0.7):
        heads *= tp
    head_dim = random.choice(
        (32, 64, 64, 64, 80, 96, 128, 128, 128, 128, 256)[: 8 if small else 11]
    )
    config = {
        "architectures": [f"{CLASSES[model_type]}ForCausalLM"],
        "model_type": model_type,
        "hidden_size": width(512, 8192),
        "intermediate_size": width(1024, 30000),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": 1,
        "vocab_size": random.choice((384, 500) if small else (32000, 32064, 49152, 50257, 151936)),
        "tie_word_embeddings": model_type.startswith("gemma") or random.random() < 0.3,
        "max_position_embeddings": 512,
        "pad_token_id": 0,
    }
    if not small and heads * head_dim <= 16384 and random.random() < 0.6:
        config["hidden_size"] = heads * head_dim
    elif config["hidden_size"] % heads and random.random() < 0.8:
        config["hidden_size"] = lcm(heads, 128) if is_round else heads * random.choice((16, 32, 64))

    experts = random.choice((4, 6, 8) if small else (4, 8, 8, 16, 60, 64))
    routed = {"num_experts_per_tok": 2, "moe_intermediate_size": width(256, 4096)}
    if model_type == "mixtral":
        config |= {"num_experts_per_tok": 2, "num_local_experts": experts}
    elif model_type.endswith("_moe"):
        config |= routed | {"num_experts": experts}
        if model_type == "qwen2_moe":
            config["shared_expert_intermediate_size"] = width(512, 8192)
    elif model_type.startswith("deepseek"):
        del config["head_dim"]
        config |= routed | {
            "num_hidden_layers": 2,
            "first_k_dense_replace": 1,
            "num_key_value_heads": heads,
            "n_routed_experts": experts,
            "n_shared_experts": random.choice((1, 2)),
            "n_group": 1,
            "topk_group": 1,
            "topk_method": "noaux_tc" if model_type == "deepseek_v3" else "greedy",
            "scoring_func": "sigmoid" if model_type == "deepseek_v3" else "softmax",
            "q_lora_rank": random.choice((None, width(512, 2048))),
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
        }
    return config


def _wrap(random: Random, text: Json) -> Json:
    model_type, class_name = WRAPPERS[text["model_type"]]
    outer = {"architectures": [f"{class_name}ForConditionalGeneration"], "model_type": model_type}
    heads = random.choice((6, 12, 16, 16))
    if model_type == "qwen2_5_vl":  # its text settings lie at the top, and name no head size
        head_dim = text.pop("head_dim")
        hidden = text["num_attention_heads"] * head_dim
        rope = {"type": "mrope", "mrope_section": [head_dim // 2 - 8, 4, 4]}
        tower = _TOWER | {"depth": 2, "num_heads": heads, "out_hidden_size": hidden}
        return text | outer | {"hidden_size": hidden, "rope_scaling": rope, "vision_config": tower}
    tower = _SIGLIP | _TOWER | {"num_attention_heads": heads}
    return outer | {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4}


def _group_size(random: Random) -> int:
    return random.choice((128,) * 8 + (64, 64, 32, 32, -1, -1, 16, 256))


def _gptq(random: Random, excluded: Sequence[str]) -> Json:
    dynamic: Json = {f"-:{pattern}": {} for pattern in excluded}
    if random.random() < 0.1:
        dynamic["+:.*down_proj"] = {"bits": 8, "group_size": _group_size(random)}
    return {
        "quant_method": "gptq",
        "bits": random.choice((4,) * 14 + (8,) * 5 + (3, 2)),
        "group_size": _group_size(random),
        "sym": random.random() < 0.92,
        "desc_act": random.random() < 0.08,
        "dynamic": dynamic,
    }


def _awq(random: Random, excluded: Sequence[str]) -> Json:
    fragments = [pattern[2:].replace("\\", "") for pattern in excluded if pattern not in ROUTERS]
    return {
        "quant_method": "awq",
        "bits": 4 if random.random() < 0.96 else 8,
        "group_size": _group_size(random),
        "zero_point": random.random() < 0.92,
        "version": "gemm",
        "modules_to_not_convert": fragments,
    }


def _fp8(random: Random, excluded: Sequence[str]) -> Json:
    block = random.choice((None, None, None, [128, 128], [128, 128], [128, 128], [64, 64]))
    is_static = random.random() < (0.04 if block else 0.5)
    names = ("mlp.gate", "mlp.shared_expert_gate")
    names += tuple(f"self_attn.{p[2:]}" for p in excluded if p in (".*o_proj", ".*k_proj"))
    return {
        "quant_method": "fp8",
        "activation_scheme": "static" if is_static else "dynamic",
        "ignored_layers": [f"model.layers.0.{name}" for name in names],
    } | ({"weight_block_size": block} if block else {})


def _compressed(random: Random, excluded: Sequence[str]) -> Json:
    groups = {"group_0": {"targets": ["Linear"], **_draw_group(random)}}
    if random.random() < 0.1:
        target = random.choice(("re:.*down_proj", "re:.*self_attn.*_proj", "re:.*q_proj"))
        groups["group_1"] = {"targets": [target], **_draw_group(random)}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head", *(f"re:{pattern}" for pattern in excluded)],
        "kv_cache_scheme": FP8_CACHE if random.random() < 0.15 else None,
    }


def _draw_group(random: Random) -> Json:
    def scheme(kind: str, bits: int, strategy: str, **more: object) -> Json:
        fixed = {"type": kind, "num_bits": bits, "strategy": strategy}
        return fixed | {"symmetric": True, "dynamic": False} | more

    def eight_bit_inputs(kind: str) -> Json:
        if random.random() < 0.35:
            return scheme(kind, 8, "tensor")
        return scheme(kind, 8, "token", dynamic=True)

    def packed(bits: int) -> Json:
        size, symmetric = _group_size(random), random.random() < 0.75
        if size < 0:
            return scheme("int", bits, "channel", symmetric=symmetric)
        order = random.choice((None,) * 14 + ("weight", "weight", "group"))
        return scheme("int", bits, "group", group_size=size, symmetric=symmetric, actorder=order)

    inputs = None
    granularity = random.choice(("channel", "channel", "tensor"))
    kinds = {"wNa16": 8, "w4a8": 1, "int8": 2, "fp8": 3, "block": 3, "nvfp4": 2, "mxfp4": 1}
    match random.choices(list(kinds), list(kinds.values()))[0]:
        case "wNa16":
            format, weights = "pack-quantized", packed(random.choice((4,) * 8 + (8, 8, 8, 2, 3, 6)))
        case "w4a8":
            format, weights = random.choice(("pack-quantized", "int-quantized")), packed(4)
            inputs = scheme(random.choice(("int", "float")), 8, "token", dynamic=True)
        case "int8":
            format, inputs = "int-quantized", eight_bit_inputs("int")
            weights = scheme("int", 8, granularity, symmetric=random.random() < 0.95)
        case "fp8":
            format, weights = "float-quantized", scheme("float", 8, granularity)
            inputs = eight_bit_inputs("float") if random.random() < 0.8 else None
        case "block":
            side = random.choice((128, 128, 128, 64))
            format = "float-quantized"
            weights = scheme("float", 8, "block", block_structure=[side, side])
            if random.random() < 0.85:
                inputs = scheme("float", 8, "group", group_size=side, dynamic=True)
        case "nvfp4":
            format = "nvfp4-pack-quantized"
            weights = scheme("float", 4, "tensor_group", group_size=16)
            inputs = random.choice((None, weights | {"dynamic": "local"}))
        case _:
            format = "mxfp4-pack-quantized"
            weights = scheme("float", 4, "group", group_size=32, scale_dtype="torch.uint8")
            inputs = random.choice((None, weights | {"dynamic": True}))
    return {"format": format, "weights": weights, "input_activations": inputs}
