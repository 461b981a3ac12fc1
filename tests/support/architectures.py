"""Settings that make each of many architectures tiny, for `save_network`."""

from tests.support.networks import TEXT

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIGLIP = TOWER | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
QWEN3_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": []}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 256,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
PARTIAL_MROPE = {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [1, 1, 0]}}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
SPARSE = LATENT | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8}
SECOND_HAS_EXPERTS = {"mlp_layer_types": ["dense", "sparse"]}


def with_vision(tower, **text):
    return {"text_config": TEXT | text, "vision_config": tower}


CASES = {
    "llama": TEXT | {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": TEXT | {"sliding_window": 6},
    "mixtral": TEXT | {"num_local_experts": 12},
    "qwen2": TEXT | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen2_moe": TEXT | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3": TEXT,
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "gemma2": TEXT
    | {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": TEXT | {"sliding_window": 6, "sliding_window_pattern": 2},
    "phi3": TEXT,
    "deepseek_v2": TEXT | LATENT,
    "deepseek_v3": TEXT | LATENT,
    "gemma3": with_vision(SIGLIP, sliding_window=6) | {"mm_tokens_per_image": 4},
    "llava": with_vision(SIGLIP, model_type="llama"),
    "mistral3": with_vision(SIGLIP | {"head_dim": 8}, model_type="mistral"),
    "qwen2_vl": with_vision({"depth": 1, "embed_dim": 16, "num_heads": 2}, **MROPE),
    "qwen2_5_vl": with_vision(QWEN_TOWER | {"out_hidden_size": 64}, **MROPE),
    "qwen3_vl": with_vision(QWEN3_TOWER, **MROPE),
    "qwen3_vl_moe": with_vision(QWEN3_TOWER, **MROPE, **EXPERTS, num_experts=4),
    "qwen3_next": TEXT | DELTA_NET | SHARED,
    "qwen3_5": with_vision(QWEN_TOWER, **DELTA_NET, **PARTIAL_MROPE),
    "qwen3_5_moe": with_vision(QWEN_TOWER, **DELTA_NET, **PARTIAL_MROPE, **SHARED),
    "gemma4": with_vision(GEMMA4_TOWER, **GEMMA4, hidden_size_per_layer_input=8),
    "gemma4_text": TEXT
    | GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "nemotron_h": TEXT
    | EXPERTS
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 48, "n_groups": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 8},
    "deepseek_v32": TEXT | SPARSE,
    "deepseek_v4": TEXT
    | EXPERTS
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 128, "q_lora_rank": 24}
    | {"o_groups": 2, "o_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
    | {"mlp_layer_types": ["hash_moe", "moe"]},
    "glm4_moe": TEXT | EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "glm4_moe_lite": TEXT | LATENT,
    "glm_moe_dsa": TEXT | SPARSE,
    "kimi_k25": with_vision(SIGLIP, **LATENT),
    "kimi_linear": TEXT
    | LATENT
    | HYBRID
    | {"num_experts": 4, "num_experts_per_token": 2, "linear_num_heads": 2, "linear_head_dim": 8}
    | {"q_lora_rank": None},
    "minimax_m2": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "laguna": TEXT | SHARED | SECOND_HAS_EXPERTS | {"num_attention_heads_per_layer": [4, 8]},
    "ministral3": TEXT,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256},
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "llama4_text": TEXT | {"intermediate_size_mlp": 96, "num_local_experts": 4},
    "cohere": TEXT,
    "olmo_hybrid": TEXT | {"layer_types": ["full_attention", "linear_attention"]},
    "smollm3": TEXT,
    "rwkv": TEXT,  # it rescales its own weights as it runs
    "granitemoe": TEXT | {"logits_scaling": 4.0},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
}
