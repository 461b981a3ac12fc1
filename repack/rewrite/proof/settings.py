"""The config values that change what a model computes, apart from those its tensors show."""

from repack.checkpoint.json_file import Json
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.model.geometry import EXPERT_COUNT_KEYS
from repack.model.identify import text_config
from repack.model.model import Model

UNSTATED = "unstated"

_SHOWN_BY_TENSORS = {
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", *EXPERT_COUNT_KEYS),
    *("attention_bias", "mlp_bias", "qkv_bias", "tie_word_embeddings"),
    "vision_config.intermediate_size",
}
_NO_EFFECT = {
    *(KEY, LEGACY_KEY, "text_config", "architectures", "auto_map", "dtype", "torch_dtype"),
    *("use_cache", "initializer_range", "pretraining_tp", "id2label", "label2id", "return_dict"),
    *("output_router_logits", "router_aux_loss_coef", "bos_token_id", "eos_token_id"),
    "pad_token_id",
}
_NO_EFFECT_ENDINGS = ("_version", "_dropout", "_pdrop", "_path", "_implementation")
_USUAL_VALUES = {
    "partial_rotary_factor": 1.0,
    "rope_type": "default",
    "use_bidirectional_attention": False,
    "mlp_only_layers": [],
}
"""Values that some writers state and others leave out."""


def different_settings(a: Model, b: Model) -> dict[str, tuple[object, object]]:
    """A setting that only one model states differs too, as its default is not known."""
    first, second = _settings(a), _settings(b)
    pairs = {key: (first.get(key, UNSTATED), second.get(key, UNSTATED)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _settings(model: Model) -> Json:
    architecture, method = model.architecture, model.method
    text = architecture.settings if architecture else text_config(model.config)
    settings = _flattened(model.config | text)
    if architecture:
        settings = {key: value for key, value in settings.items() if key not in _SHOWN_BY_TENSORS}
        settings["head_dim"] = architecture.geometry.head_dim
        if _has_a_second_head(model):
            settings["tie_word_embeddings"] = True
    if settings.get("use_sliding_window") is False:
        for key in ("use_sliding_window", "sliding_window", "max_window_layers"):
            settings.pop(key, None)
    return settings | {
        "kv_cache_scheme": str(method.kv_scheme),
        "attention_quantization": list(method.attention_groups.values()),
    }


def _has_a_second_head(model: Model) -> bool:
    """Whether it stores a head that a loader may pass over for the embedding."""
    architecture = model.architecture
    return bool(architecture and architecture.tied and architecture.naming.head in model.modules)


def _flattened(config: Json) -> Json:
    """The settings of a config and of its towers' configs, in one spelling."""
    settings: Json = {}
    for key, value in config.items():
        if key in _NO_EFFECT or key.startswith("_") or key.endswith(_NO_EFFECT_ENDINGS):
            continue
        if key in ("rope_scaling", "rope_parameters"):  # transformers 5 put rope_theta in here
            rope = value if isinstance(value, dict) else {}
            settings |= {"rope_type" if name == "type" else name: rope[name] for name in rope}
        elif key.endswith("_config") and isinstance(value, dict):
            settings |= {f"{key}.{name}": inner for name, inner in _flattened(value).items()}
        elif key != "layer_types" or not _is_all_full_attention(value):
            settings[key] = value
    return {
        key: value for key, value in settings.items() if (key, value) not in _USUAL_VALUES.items()
    }


def _is_all_full_attention(layer_types: object) -> bool:
    return isinstance(layer_types, list) and all(kind == "full_attention" for kind in layer_types)
