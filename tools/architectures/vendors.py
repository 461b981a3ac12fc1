"""What published configs have, and the defaults of transformers' classes lack.

A family needs a line here only if `make architectures` says that it cannot be built, or that vLLM
does not load one of its tensors.
"""

REAL_SETTINGS = {
    "aya_vision": {"vision_config": {"num_attention_heads": 16}},
    "deepseek_v2": {"first_k_dense_replace": 1, "moe_intermediate_size": 1408},
    "deepseek_v4": {"expert_dtype": "fp4"},
    "falcon": {"hidden_size": 4096, "num_attention_heads": 64},
    "gemma4": {"vision_config": {}},
    "gemma4_text": {"num_hidden_layers": 12},
    "gemma4_unified": {"vision_config": {}},
    "granite4_vision": {"downsample_rate": "1/4", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "kimi_linear": {"q_lora_rank": None},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {
        "num_hidden_layers": 2,
        "mlp_layer_types": ["dense", "sparse"],
        "layer_types": ["full_attention", "minimax_m3_sparse"],
    },
    "qwen4_exp": {"vision_config": {"deepstack_visual_indexes": []}},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "eos_token_id": 1,
        "output_gate_type": "sigmoid",
    },
}
"""By model type: settings without which the model cannot be built, or lacks a kind of layer."""

CLASS_NAMES = {"kimi_k25": ["KimiK25ForConditionalGeneration"]}
"""Where vLLM knows a class by its vendor's name, and transformers has another."""

OTHER_TOWERS = {
    "granite4_vision": ["siglip_vision_model"],
    "llava": ["siglip_vision_model", "pixtral"],
    "llava_next": ["siglip_vision_model"],
}
"""The towers that published models have in place of their wrapper's default."""


def vendor_keys(text):
    """The keys that vLLM may read, and transformers does not write, for this text config."""
    layers, sparse = text.get("layer_types") or [], text.get("mlp_layer_types") or []
    head_dim = text.get("head_dim") or text.get("hidden_size", 0) // (
        text.get("num_attention_heads") or 1
    )
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    dense = {"first_k_dense_replace": sparse.count("dense")}
    numbered = {kind: [n for n, each in enumerate(layers, 1) if each == kind] for kind in layers}
    keys = {
        "afmoe": {"n_group": 1, "topk_group": 1, "route_norm": True, "score_func": "sigmoid"},
        "glm4_moe": {"head_dim": head_dim},
        "glm4v_text": {"attention_bias": True},
        "glm4v_moe_text": {"head_dim": head_dim, "use_qk_norm": False},
        "glm5_next_text": routing
        | {
            "mhc": True,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
            "num_nextn_predict_layers": 0,
        },
        "qwen3_vl_moe_text": {"norm_topk_prob": True},
        "minimax_m3_vl_text": {
            "moe_layer_freq": [int(each == "sparse") for each in sparse],
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_attention_freq": [int(each != "full_attention") for each in layers],
                "sparse_disable_index_value": [int(each != "full_attention") for each in layers],
                "sparse_index_dim": text.get("index_head_dim"),
                "sparse_num_index_heads": text.get("index_n_heads"),
                "sparse_topk_blocks": 16,
                "sparse_block_size": 128,
                "sparse_score_type": "max",
                "sparse_init_block": 0,
                "sparse_local_block": 1,
            },
        },
        "glm4_moe_lite": routing | dense,
        "hy_v3": dense
        | {
            "expert_hidden_dim": text.get("moe_intermediate_size"),
            "route_norm": True,
            "qk_norm": True,
        },
        "kimi_linear": dense
        | {
            "mla_use_nope": True,
            "num_experts": text.get("num_local_experts", text.get("num_experts")),
            "linear_attn_config": {
                "full_attn_layers": numbered.get("full_attention", []),
                "kda_layers": numbered.get("linear_attention"),
                "head_dim": text.get("linear_head_dim"),
                "num_heads": text.get("linear_num_heads"),
                "short_conv_kernel_size": text.get("linear_conv_kernel_dim"),
            },
        },
        **{
            name: dict.fromkeys(("block_dim", "conv_dim"), text.get("hidden_size"))
            for name in ("lfm2", "lfm2_moe")
        },
        "longcat_flash": {
            "mla_scale_q_lora": True,
            "mla_scale_kv_lora": True,
            "zero_expert_type": "identity",
        },
        "mimo_v2_flash": routing
        | {
            "hybrid_layer_pattern": [int(each == "sliding_attention") for each in layers],
            "moe_layer_freq": [int(each == "sparse") for each in sparse],
            "layernorm_epsilon": 1e-5,
            "sliding_window_size": 128,
            "swa_head_dim": head_dim,
            "swa_v_head_dim": text.get("v_head_dim"),
            "swa_num_attention_heads": text.get("num_attention_heads"),
            "swa_num_key_value_heads": 2 * (text.get("num_key_value_heads") or 0),
            "add_swa_attention_sink_bias": True,
        },
        "minimax_m2": {
            "rotary_dim": head_dim // 2,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
        **{
            key: {"topk_method": "noaux_tc"}
            for key in ("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "axk1")
        },
    }
    return {
        key: value for key, value in keys.get(text.get("model_type"), {}).items() if key not in text
    }
