"""The config values that change what a model computes, apart from those its tensors show."""

from collections.abc import Mapping

from repack.checkpoint.json_file import Json
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.model.geometry import EXPERT_COUNT_KEYS
from repack.model.identify import text_config
from repack.model.model import Model

Differences = dict[str, tuple[object, object]]

UNSTATED = "unstated"

_BIAS_FLAGS = ("attention_bias", "mlp_bias", "qkv_bias")
_SHOWN_BY_TENSORS = {
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", *EXPERT_COUNT_KEYS),
    *(*_BIAS_FLAGS, "tie_word_embeddings"),
    "vision_config.intermediate_size",
}
_NO_EFFECT = {
    *(KEY, LEGACY_KEY, "text_config", "dtype", "torch_dtype"),
    *("use_cache", "initializer_range", "pretraining_tp", "id2label", "label2id", "return_dict"),
    *("output_router_logits", "router_aux_loss_coef", "bos_token_id", "eos_token_id"),
    *("pad_token_id", "output_attentions", "output_hidden_states"),
}
_NO_EFFECT_ENDINGS = ("_version", "_dropout", "_pdrop", "_path", "_implementation")


def different_settings(a: Model, b: Model) -> Differences:
    """For a model and its rewrite, whose configs are spelled alike and so need no defaults."""
    return differences(computing_settings(a, a.config), computing_settings(b, b.checkpoint.config))


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> Differences:
    pairs = {k: (first.get(k, UNSTATED), second.get(k, UNSTATED)) for k in {**first, **second}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def computing_settings(model: Model, config: Json) -> Json:
    """Those of `config`, less the sizes that padding may change while the function stays."""
    settings = flattened(config | text_config(config))
    if architecture := model.architecture:
        geometry = architecture.geometry
        if not settings.get("head_dim") or "head_dim" not in model.corrections:
            settings["head_dim"] = geometry.head_dim
        shown = _SHOWN_BY_TENSORS - _contradicted(model, config)
        settings = {key: value for key, value in settings.items() if key not in shown}
        if architecture.tied and architecture.naming.head in model.modules:
            settings["tie_word_embeddings"] = True  # a loader may pass over the stored head
    return settings | {
        "kv_cache_scheme": str(model.method.kv_scheme),
        "attention_quantization": list(model.method.attention_groups.values()),
    }


def _contradicted(model: Model, config: Json) -> set[str]:
    """The keys for which `config` does not say what the tensors show."""
    text = text_config(config)
    keys = {key for key, shown in model.corrections.items() if text.get(key) != shown}
    return keys | set(_BIAS_FLAGS) if _has_unread_bias(model) else keys


def _has_unread_bias(model: Model) -> bool:
    """Whether a loader would pass over a bias that is not zero, as the config declares none."""
    assert model.architecture
    unread = model.tensors.keys() - model.architecture.vectors.keys()
    owners = ((name, model.modules.get(name.removesuffix(".bias"))) for name in unread)
    return any(module and module.slot and model.tensors[n].array().any() for n, module in owners)


def flattened(config: Json, prefix: str = "") -> Json:
    """The settings that have an effect, with nested ones under dotted names."""
    settings: Json = {}
    for key, value in config.items():
        name = str(key)
        if name in _NO_EFFECT or name.startswith("_") or name.endswith(_NO_EFFECT_ENDINGS):
            continue
        if isinstance(value, dict):
            settings |= flattened(value, f"{prefix}{name}.")
        else:
            settings[prefix + name] = list(value) if isinstance(value, tuple) else value
    return settings
