"""The config values that change what a model computes, apart from those its tensors show."""

from collections.abc import Iterable, Mapping

from repack.checkpoint.json_file import Json
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.model.architecture import Architecture
from repack.model.identify import text_config
from repack.model.model import Model

Differences = dict[str, tuple[object, object]]

UNSTATED = "unstated"

_SHOWN_BY_TENSORS = {
    *("num_experts", "num_local_experts", "n_routed_experts", "tie_word_embeddings"),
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
        settings["head_dim"] = architecture.axes.head_dim
        shown = _SHOWN_BY_TENSORS | _flat_names(architecture, _shown_sizes(model, config))
        settings = {key: value for key, value in settings.items() if key not in shown}
        if architecture.tied and architecture.naming.head in model.modules:
            settings["tie_word_embeddings"] = True  # a loader may pass over the stored head
    return settings | {
        "kv_cache_scheme": str(model.method.kv_scheme),
        "attention_quantization": list(model.method.attention_groups.values()),
    }


def _shown_sizes(model: Model, config: Json) -> set[str]:
    """The settings that the tensors bear out, and that equal functions may differ in."""
    architecture = model.architecture
    assert architecture
    keys, axes = {*architecture.model_class.padding}, architecture.axes
    keys |= {axes.kv_heads_key} if axes.heads_key in keys else set()
    keys |= set() if _has_unread_bias(model) else {*architecture.bias_flags}
    if _lacks_a_bias(model):
        keys -= {flag for flag in architecture.bias_flags if architecture.settings.get(flag)}
    stated = architecture.settings.reading(config)
    return keys - {key for key, shown in model.corrections.items() if stated.get(key) != shown}


def _flat_names(architecture: Architecture, keys: Iterable[str]) -> set[str]:
    """Every name that `flattened` may give to these settings."""
    names = (name for key in keys for name in architecture.settings.spellings(key))
    return {name.removeprefix("text_config.") for name in names}


def _has_unread_bias(model: Model) -> bool:
    """Whether a loader would pass over a bias that is not zero, as the config declares none."""
    assert model.architecture
    unread = model.tensors.keys() - model.architecture.vectors.keys()
    owners = ((name, model.modules.get(name.removesuffix(".bias"))) for name in unread)
    return any(module and module.slot and model.tensors[n].array().any() for n, module in owners)


def _lacks_a_bias(model: Model) -> bool:
    assert model.architecture
    absent = model.architecture.vectors.keys() - model.tensors.keys()
    return any(name.removesuffix(".bias") in model.modules for name in absent)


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
