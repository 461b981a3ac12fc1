"""Logits against transformers' own, for a model that it built and saved."""

import pytest
import torch

from tests.support.networks import TEXT, save_network, some_ids, streamed_logits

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
    "qwen3_vl": with_vision(QWEN_TOWER | {"deepstack_visual_indexes": []}, **MROPE),
    # The rest have layouts that repack does not list.
    "qwen3_vl_moe": with_vision(
        QWEN_TOWER | {"deepstack_visual_indexes": []}, **MROPE, **EXPERTS, num_experts=4
    ),
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256},
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "llama4_text": TEXT | {"intermediate_size_mlp": 96, "num_local_experts": 4},
    "cohere": TEXT,
    "granitemoe": TEXT | {"logits_scaling": 4.0},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
}


@pytest.mark.parametrize("model_type", CASES)
def test_logits_match_transformers(model_type, tmp_path):
    network, ids = save_network(tmp_path, model_type, **CASES[model_type]), some_ids()
    with torch.no_grad():
        expected = network(input_ids=ids).logits
    torch.testing.assert_close(streamed_logits(tmp_path, ids), expected, atol=2e-4, rtol=2e-4)
