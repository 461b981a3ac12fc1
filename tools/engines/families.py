"""A small config for each family that is put to every release, as transformers would save it."""

import json
from contextlib import suppress
from functools import cache
from random import Random

from repack.checkpoint.json_file import Json
from repack.model.catalog import MODEL_CLASSES
from repack.model.identify import identify
from repack.model.names import StoredNames

MODEL_TYPES = """
    cohere2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 exaone4 falcon gemma gemma2 gemma3
    gemma3_text gemma4 gemma4_text glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_neox
    granite granitemoe idefics3 lfm2 llama llama4 llama4_text llava
    minimax_m2 ministral3 mistral mistral3 mixtral nemotron_h olmo2 olmo3 opt phi phi3 qwen2
    qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl
    qwen3_vl_moe smollm3 starcoder2
""".split()  # noqa: SIM905
_LIKE_V3 = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
VENDOR_KEYS = {
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax", "topk_method": "greedy"},
    **{name: {"moe_layer_freq": 1, "scoring_func": "sigmoid"} for name in _LIKE_V3},
    **{name: {"full_attention_interval": 4} for name in _HYBRIDS},
    **{name: {"num_experts": 4} for name in ("qwen3_moe", "qwen3_vl_moe_text")},
}
"""What the vendors' configs have, transformers leaves out, and some release needs."""

TOWER_KEYS = {
    "qwen2_vl": {"in_chans": 3},
    **{name: {"deepstack_visual_indexes": []} for name in ("qwen3_5", "qwen3_5_moe")},
}
"""The same for their `vision_config`."""

_WIDTHS = (
    *("intermediate_size", "ffn_dim", "intermediate_size_mlp", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
)
_ALWAYS_TIED = ("gemma", "cohere", "lfm2")
_MROPE = {"rope_type": "default", "mrope_section": [16, 24, 24]}


@cache
def small_config(
    model_type: str, heads: int = 4, kv_heads: int = 2, width: int = 512, hidden: int = 0
) -> Json:
    """At the default sizes, every kernel's tiles divide a rank's share at TP 2."""
    from tools.architectures.sweep import shrink, small_sizes
    from tools.architectures.vendors import vendor_keys

    model_class = _model_classes()[model_type]
    sizes = small_sizes(Random(0)) | dict.fromkeys(_WIDTHS, width)
    sizes |= dict.fromkeys(("hidden_size", "word_embed_proj_dim"), hidden or 128 * heads)
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    if model_type.startswith("gemma4"):  # vLLM builds experts wherever they are counted
        del sizes["num_experts"], sizes["moe_intermediate_size"]
    settings = shrink(model_class.config_class, sizes)
    config = json.loads(model_class.config_class(**settings).to_json_string())
    text = config.get("text_config") or config
    text |= vendor_keys(text) | {key: width for key in _WIDTHS if type(text.get(key)) is int}
    text |= VENDOR_KEYS.get(text["model_type"], {})
    if not model_type.startswith(_ALWAYS_TIED):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if model_type in TOWER_KEYS:
        config["vision_config"] |= TOWER_KEYS[model_type]
    if model_type == "gemma3":
        config["vision_config"]["vision_use_head"] = False
    if "kv_lora_rank" in text:
        text["qk_rope_head_dim"] = 64
    if hidden:
        text["head_dim"] = 128
    if model_type.startswith(("qwen2_vl", "qwen2_5_vl", "qwen3_vl")):
        text["rope_parameters"] |= _MROPE
    return config | {"architectures": [model_class.__name__], "dtype": "bfloat16"}


@cache
def every_model_type() -> list[str]:
    """Those that the newest vLLM builds, and that can be made small with their experts apart."""

    def can_be_made(model_type: str) -> bool:
        with suppress(Exception):  # its class does not take these sizes
            slots = identify(small_config(model_type), StoredNames()).matrices.values()
            return not any(slot.blueprint.is_stacked for slot in slots)
        return False

    built = (name for name in MODEL_CLASSES if not MODEL_CLASSES[name][0].failure)
    return sorted({*MODEL_TYPES, *filter(can_be_made, built)})


def without_each_vendor_key(config: Json) -> dict[str, Json]:
    text = config.get("text_config") or config
    lacking = {key: _without(text, key) for key in VENDOR_KEYS.get(text["model_type"], ())}
    if text is not config:
        lacking = {key: config | {"text_config": each} for key, each in lacking.items()}
    for key in TOWER_KEYS.get(config["model_type"], ()):
        tower = _without(config["vision_config"], key)
        lacking[f"vision_config.{key}"] = config | {"vision_config": tower}
    return lacking


def _without(settings: Json, key: str) -> Json:
    return {name: value for name, value in settings.items() if name != key}


def with_tied_head(config: Json) -> Json:
    tied = {"tie_word_embeddings": True}
    return config | tied | {key: config[key] | tied for key in ("text_config",) if key in config}


@cache
def _model_classes() -> dict[str, type]:
    import transformers

    from tools.architectures.samples import model_classes

    transformers.logging.set_verbosity_error()  # it remarks on every small config
    return model_classes()
