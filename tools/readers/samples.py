"""Sound files that between them state every setting whose shape `shapes` is to find."""

_TEMPLATE = "{{ messages[0].content }}"

_FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
_TOKEN = {"content": "<|end|>", **_FLAGS, "special": True}
_TYPED_TOKEN = _TOKEN | {"__type": "AddedToken"}
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKENIZER = {"tokenizer_class": "TokenizersBackend"}

OWN_KEYS = (
    *("added_tokens_decoder", "extra_special_tokens", "added_tokens.json", "id2label", "label2id"),
    *("config_groups", "dynamic", "extra_config", "quantized_layers"),
)
"""The objects whose keys the user chooses."""

JUDGED_ELSEWHERE = (
    *("weights", "input_activations", "output_activations", "quant_method"),
    "layer_quant_config",
)
OPTIONAL_IN_OTHER_SCHEMES = ("group_size", "qscheme", "scale_format")
DEPEND_ON_OTHERS = ("name", "quant_algo", "data_type", "dtype", "type", *OPTIONAL_IN_OTHER_SCHEMES)
"""Which words these take depends on the settings beside them."""

SIDE_FILES = {
    "tokenizer_config.json": [
        _TOKENIZER
        | dict.fromkeys(_ROLES, "<|end|>")
        | {
            "added_tokens_decoder": {"200": _TOKEN},
            "additional_special_tokens": ["<|end|>"],
            "add_bos_token": False,
            "add_eos_token": False,
            "add_prefix_space": False,
            "auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", "tokenization.Fast"]},
            "chat_template": _TEMPLATE,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": 4096,
            "padding_side": "left",
            "split_special_tokens": False,
        },
        _TOKENIZER
        | dict.fromkeys(_ROLES, _TYPED_TOKEN)
        | {
            "additional_special_tokens": [_TYPED_TOKEN],
            "auto_map": ["tokenization.Tokenizer", "tokenization.Fast"],
            "chat_template": [{"name": "default", "template": _TEMPLATE}],
        },
        _TOKENIZER | {"extra_special_tokens": ["<|end|>"], "chat_template": {"default": _TEMPLATE}},
        _TOKENIZER | {"extra_special_tokens": [_TYPED_TOKEN]},
        {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True},
        _TOKENIZER | {"extra_special_tokens": {"image_token": "<|end|>"}},
        _TOKENIZER | {"extra_special_tokens": {"image_token": _TYPED_TOKEN}},
    ],
    "special_tokens_map.json": [
        dict.fromkeys(_ROLES, "<|end|>") | {"additional_special_tokens": ["<|end|>"]},
        dict.fromkeys(_ROLES, _TOKEN),
    ],
    "added_tokens.json": [{"<|end|>": 200}],
    "generation_config.json": [
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1}
        | {"repetition_penalty": 1.05, "presence_penalty": 0.5, "frequency_penalty": 0.5}
        | {"max_new_tokens": 64, "cache_implementation": "hybrid", "early_stopping": False}
        | {"bos_token_id": 188, "eos_token_id": 188, "pad_token_id": 188, "use_cache": True},
        {"eos_token_id": [188, 189], "suppress_tokens": [5]},
    ],
    "modules.json": [
        [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    ],
    "sentence_bert_config.json": [{"max_seq_length": 256, "do_lower_case": False}],
}

_LENGTHS = ("max_seq_len", "max_seq_length", "max_sequence_length", "seq_length", "seq_len")
COMMON_SETTINGS = [
    *({key: 256} for key in (*_LENGTHS, "model_max_length", "n_positions")),
    {"id2label": {"0": "LABEL_0"}},
    {"num_labels": 2},
    {"is_encoder_decoder": False, "output_attentions": False, "is_causal": True},
    {"initializer_range": 0.02, "logit_scale": 1.0, "attn_implementation": "sdpa"},
    {"tokenizer_class": "PreTrainedTokenizerFast", "transformers_version": "5.0.0"},
    {"sliding_window": 128, "num_experts": 8, "num_nextn_predict_layers": 1},
]
"""Settings of config.json that transformers or vLLM read, whatever the model's type."""

_LISTED = ["model.layers.0.mlp.down_proj"]
_SPARSITY = {"format": "dense", "global_sparsity": 0.1, "sparsity_structure": "unstructured"}
MORE_QUANTIZATION = {
    "ct-w4a16-g128-sym": {"sparsity_config": _SPARSITY | {"targets": [], "ignore": ["lm_head"]}},
    "gptq-v1-w4-g128": {"dynamic": {"+:.*down_proj": {"bits": 4, "group_size": 128}}},
    "awq-gemm-w4-g128": {"modules_to_not_convert": _LISTED, "lm_head": False},
    "fp8-block-scale-inv": {"modules_to_not_convert": _LISTED},
}
"""What no fixture's quantization config states, by the fixture to add it to."""
