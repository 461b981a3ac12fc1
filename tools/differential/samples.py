"""Settings and files that real checkpoints have and the fixtures lack, with sound values."""

_TOKEN = {"content": "<|end|>", "lstrip": False, "rstrip": False, "special": True}

TEMPLATE = """\
{%- set ns = namespace(turns=0) %}
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant'] %}
        {{- raise_exception('Unknown role') }}
    {%- endif %}
    {%- set ns.turns = ns.turns + 1 %}
    {{- '[' + message['role'] + '] ' + message['content'] | trim + eos_token }}
{%- endfor %}
{%- if tools is defined and tools %}{{ tools | tojson }}{% endif %}
{%- if add_generation_prompt %}[assistant] {% endif %}
"""

WORDS = (
    ("float16", "bfloat16", "float32", "bf16", "auto", "float8_e4m3fn", "int8"),
    ("silu", "gelu", "relu", "gelu_pytorch_tanh", "swish", "swiglu"),
    ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "mixtral", "gpt2"),
    ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "LlamaModel", "GPT2LMHeadModel"),
    ("default", "linear", "dynamic", "yarn", "llama3", "longrope"),
    ("full_attention", "sliding_attention", "linear_attention", "chunked_attention"),
    ("gptq", "awq", "fp8", "compressed-tensors", "modelopt", "auto-round", "gptq_marlin"),
    ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"),
    ("tensor", "channel", "group", "block", "token", "tensor_group"),
    ("int", "float"),
    ("static", "dynamic"),
    ("compressed", "frozen", "initialized"),
    ("TokenizersBackend", "PreTrainedTokenizerFast", "Qwen2Tokenizer", "BertTokenizer"),
)
"""Words that may be mistaken for each other."""

OPTIONAL_SETTINGS = {
    "config.json": {
        "rope_scaling": (
            {"rope_type": "linear", "factor": 2.0},
            {"type": "dynamic", "factor": 2.0},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
            {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
        "rope_theta": (500000.0,),
        "partial_rotary_factor": (0.5, 1.0),
        "head_dim": (64, 128),
        "sliding_window": (128,),
        "use_sliding_window": (True,),
        "layer_types": (["full_attention"], ["sliding_attention"]),
        "attention_bias": (True,),
        "mlp_bias": (True,),
        "torch_dtype": ("float16", "float32"),
        "num_nextn_predict_layers": (0, 1),
        "num_experts": (8,),
        "max_seq_len": (4096,),
        "model_max_length": (4096,),
        "logit_scale": (1.0,),
        "is_encoder_decoder": (False,),
        "is_causal": (True,),
        "auto_map": (
            {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "model.Model"},
        ),
        "id2label": ({"0": "LABEL_0"},),
        "num_labels": (2,),
        "tokenizer_class": ("PreTrainedTokenizerFast",),
        "attn_implementation": ("sdpa",),
        "output_attentions": (False,),
    },
    "tokenizer_config.json": {
        "chat_template": (TEMPLATE, [{"name": "default", "template": TEMPLATE}]),
        "added_tokens_decoder": ({"200": _TOKEN},),
        "additional_special_tokens": (["<|end|>"],),
        "extra_special_tokens": (["<|end|>"], {"image_token": "<|end|>"}),
        "bos_token": ("<|end|>", _TOKEN | {"__type": "AddedToken"}),
        "add_bos_token": (False, True),
        "padding_side": ("left",),
        "auto_map": ({"AutoTokenizer": ["tokenization.Tokenizer", None]},),
    },
    "generation_config.json": {
        "temperature": (0.6,),
        "top_p": (0.9,),
        "top_k": (20,),
        "repetition_penalty": (1.05,),
        "max_new_tokens": (2048,),
        "do_sample": (True,),
        "cache_implementation": ("hybrid",),
        "eos_token_id": ([188, 189],),
        "pad_token_id": (188,),
    },
}

OPTIONAL_FILES = {
    "special_tokens_map.json": ({"eos_token": "<|end|>"}, {"eos_token": _TOKEN}),
    "added_tokens.json": ({"<|end|>": 200},),
    "chat_template.json": ({"chat_template": TEMPLATE},),
    "quantize_config.json": ({"bits": 4, "group_size": 128, "desc_act": False, "sym": True},),
    "hf_quant_config.json": ({"quantization": {"quant_algo": "FP8"}},),
    "params.json": ({"dim": 256, "n_layers": 1},),
    "adapter_config.json": ({"peft_type": "LORA", "base_model_name_or_path": "base"},),
    "modules.json": ([{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"}],),
    "sentence_bert_config.json": ({"max_seq_length": 256, "do_lower_case": False},),
    "model.safetensors.index.json": ({"weight_map": {"model.norm.weight": "model.safetensors"}},),
}
