"""The config values that change what a model computes, apart from its sizes."""

from repack.checkpoint.json_file import Json
from repack.model.identify import text_config
from repack.model.model import Model

_SHOWN_BY_TENSORS = {
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
}
_NO_EFFECT = {"architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "initializer_range"}
_NO_EFFECT_ENDINGS = ("_config", "_version", "_token_id", "_dropout", "_path", "_implementation")


def different_settings(a: Model, b: Model) -> dict[str, tuple[object, object]]:
    """The settings that both models state, with other values."""
    first, second = _settings(a), _settings(b)
    return {k: (first[k], second[k]) for k in first if k in second and first[k] != second[k]}


def _settings(model: Model) -> Json:
    settings = {
        key: value
        for key, value in text_config(model.config).items()
        if key not in _SHOWN_BY_TENSORS | _NO_EFFECT
        if not key.startswith("_") and not key.endswith(_NO_EFFECT_ENDINGS)
    }
    # transformers 5 merged rope_theta and rope_scaling into rope_parameters.
    stated = (settings.pop(key, None) for key in ("rope_scaling", "rope_parameters"))
    rope = {k: v for part in stated if isinstance(part, dict) for k, v in part.items()}
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    rope.pop("type", None)
    settings |= rope | {"rope_type": kind, "kv_cache_scheme": str(model.method.kv_scheme)}
    if model.architecture:
        settings["head_dim"] = model.architecture.geometry.head_dim
    return settings
