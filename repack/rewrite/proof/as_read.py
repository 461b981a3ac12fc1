"""How two checkpoints differ outside their tensors, as a loader would read them.

Files that are equal cost nothing. Only where they differ is transformers imported and asked.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from repack import limits
from repack.checkpoint.json_file import Json, read_file
from repack.checkpoint.model_files import code_files
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.side_files import GENERATION_CONFIG
from repack.rewrite.proof.settings import Differences, computing_settings, differences, flattened

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NO_MORE_THAN_UNSTATED = {
    "partial_rotary_factor": 1.0,
    "use_bidirectional_attention": False,
    "mlp_only_layers": [],
}
"""What a class that has no default for one of these keys does anyway."""

_ROPE = "rope_parameters."
_SHOWN_CHARACTERS = 60
_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def differences_as_read(a: Model, b: Model) -> Differences:
    return {
        **_config_differences(a, b),
        **differences(_generation(a), _generation(b)),
        **differences(_processors(a), _processors(b)),
        **_tokenizer_differences(a, b),
        **differences(*(_digests(each, code_files(each.checkpoint)) for each in (a, b))),
    }


def _config_differences(a: Model, b: Model) -> Differences:
    if not (a.architecture and b.architecture):  # then no size counts as shown by the tensors
        a, b = (replace(each, architecture=None) for each in (a, b))
    stated = differences(*(computing_settings(each, each.checkpoint.config) for each in (a, b)))
    return _as_transformers_reads(_filled_settings, a, b, stated)


def _tokenizer_differences(a: Model, b: Model) -> Differences:
    first, second = (_digests(each, each.checkpoint.manifest.tokenizer_files) for each in (a, b))
    return _as_transformers_reads(_tokenizer, a, b, differences(first, second))


def _as_transformers_reads(
    read: Callable[[Model], Json], a: Model, b: Model, stated: Differences
) -> Differences:
    """What is left of the stated differences. All of them stand if it cannot read a side."""
    try:
        return differences(read(a), read(b)) if stated else {}
    except (UnsupportedError, CheckpointError):
        return stated


def _filled_settings(model: Model) -> Json:
    settings = computing_settings(model, _library_config(model).to_dict())
    if settings.get("use_sliding_window") is False:
        settings |= dict.fromkeys(("use_sliding_window", "sliding_window", "max_window_layers"))
    kinds = settings.get("layer_types")
    has_window = settings.get("sliding_window") is not None
    if isinstance(kinds, list) and not has_window and all(k == "full_attention" for k in kinds):
        del settings["layer_types"]
    for key in [key for key in settings if key.startswith(_ROPE)]:
        settings[key.removeprefix(_ROPE)] = settings.pop(key)  # it wins over one at the top
    if settings.get("type") == settings.get("rope_type"):
        settings.pop("type", None)  # the older name, which is kept beside it
    return {
        key: value
        for key, value in settings.items()
        if value is not None and (key, value) not in _NO_MORE_THAN_UNSTATED.items()
    }


def _library_config(model: Model) -> "PreTrainedConfig":
    """By transformers' own class for the model's type. Remote code is never run."""
    from transformers import CONFIG_MAPPING

    from repack.runtime.library import calling_library

    config = copy.deepcopy(model.checkpoint.config)
    for holder in (config, text_config(config)):
        for key in (KEY, LEGACY_KEY):
            holder.pop(key, None)
    with calling_library(f"transformers cannot read the config of {model.label}", CheckpointError):
        built: PreTrainedConfig = CONFIG_MAPPING[config["model_type"]].from_dict(config)
    return built


def _generation(model: Model) -> Json:
    """Where generation ends, and the sampling that engines take as their default."""
    config, generation = model.checkpoint.config, model.side_files.json(GENERATION_CONFIG)
    holders = (generation, config, text_config(config))
    ends = next((each["eos_token_id"] for each in holders if "eos_token_id" in each), None)
    settings = flattened(generation, "generation.")
    settings["eos_token_id"] = sorted(ends, key=str) if isinstance(ends, list) else [ends]
    return {key: value for key, value in settings.items() if value is not None}


def _processors(model: Model) -> Json:
    settings: Json = {}
    for name in model.checkpoint.manifest.settings_files:
        if name.endswith("processor_config.json"):
            settings |= flattened(model.side_files.json(name), f"{name.removesuffix('.json')}.")
    return settings


def _tokenizer(model: Model) -> Json:
    from repack.runtime.tokenizer import Tokenizer

    library = Tokenizer(model, _library_config(model)).library
    if not hasattr(library, "backend_tokenizer"):
        raise UnsupportedError("only a tokenizer of the tokenizers library can describe itself")
    backend = json.loads(library.backend_tokenizer.to_str())
    parts = {"vocabulary": library.get_vocab(), "added_tokens": backend["added_tokens"]}
    parts |= {"model": backend["model"]} | {key: backend[key] for key in _PIPELINE}
    if isinstance(backend["model"].get("vocab"), dict):
        del backend["model"]["vocab"]
    parts |= {key: getattr(library, key) for key in ("bos_token", "eos_token", "unk_token")}
    described = {f"tokenizer.{key}": _brief(value) for key, value in parts.items()}
    own, processors = library.chat_template, model.side_files.chat_template
    return described | {"chat_template": _brief(own if own == processors else (own, processors))}


def _digests(model: Model, names: Iterable[str]) -> Json:
    store = model.checkpoint.store
    return {name: _digest(read_file(store, name, limits.INDEX_BYTES)) for name in names}


def _brief(value: object) -> object:
    """The value, or its digest if it is too long to show."""
    text = json.dumps(value, sort_keys=True)
    return value if len(text) <= _SHOWN_CHARACTERS else _digest(text.encode())


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest():.16}"
