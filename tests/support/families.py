"""A small config for each family of models, in the spelling that real checkpoints use."""

from tests.support.synthetic import llama

_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 128, "query_pre_attn_scalar": 128, "tie_word_embeddings": True}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"head_dim": 128}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 128}),
    "gemma2": ("Gemma2", _GEMMA),
    "gemma3_text": ("Gemma3", _GEMMA),
    "phi3": ("Phi3", {"pad_token_id": 188}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": (
        "Qwen2Moe",
        _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 384},
    ),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"num_experts": 4, "head_dim": 128}),
    "deepseek_v2": ("DeepseekV2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": ("DeepseekV3", _DEEPSEEK | _V3_ROUTING | {"q_lora_rank": 128}),
}
"""For each text model type: the stem of its class, and what its config adds to Llama's."""

_CLIP = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 256}

WRAPPERS = {
    "llava": ("Llava", "llama", _CLIP | {"model_type": "clip_vision_model"}),
    "gemma3": ("Gemma3", "gemma3_text", _CLIP),
    "mistral3": ("Mistral3", "mistral", _CLIP | {"model_type": "pixtral", "head_dim": 16}),
    "idefics3": ("Idefics3", "llama", _CLIP),
    "qwen2_5_vl": ("Qwen2_5_VL", "qwen2", _QWEN_VISION),
    "qwen3_vl": ("Qwen3VL", "qwen3", _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
}
"""For each vision-language type: the stem of its class, its text family and its vision config."""


def family_config(model_type, **changes):
    """A config of two layers. `write_checkpoint` can give it weights in any scheme."""
    stem, settings = FAMILIES[model_type]
    names = {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]}
    return llama(num_hidden_layers=2) | names | settings | changes


def wrapper_config(model_type, **changes):
    """A vision-language config. `changes` go to its text model."""
    stem, family, vision = WRAPPERS[model_type]
    text = family_config(family, **changes)
    del text["architectures"]
    if model_type.startswith("qwen"):
        text["model_type"] = f"{model_type}_text"
        half = text.get("head_dim", 64) // 2
        sections = [half // 4, 3 * half // 8, 3 * half // 8]
        text["rope_scaling"] = {"rope_type": "default", "mrope_section": sections}
    return {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "torch_dtype": "bfloat16",
        "text_config": text,
        "vision_config": vision,
    } | ({"mm_tokens_per_image": 4} if model_type == "gemma3" else {})


def save_with_transformers(folder, config, dtype="bfloat16"):
    """Have transformers build a model with random weights and save it. Returns the model."""
    import copy

    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return model.eval()
