"""What vLLM asks of the configs of other vendors, beyond the types of their values."""

import json
from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.layers import UNPLACED, fuse
from repack.engines.methods import handling_of
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Problem
from repack.formats.methods.method import KEY, Method
from repack.model.model import Model
from repack.model.needs import EditJson
from repack.validate.edits import set_quantization
from repack.validate.subject import Subject, config_rule

_MODELOPT_FILE = "hf_quant_config.json"


@config_rule(
    remedy="Give the modules the very same settings, as Quark writes them.",
    symptoms=(r"Found a different quantization configuration for", r"kv_cache should be the same"),
)
def quark_settings_differ(subject: Subject) -> Iterator[Problem]:
    """Quark's settings differ between modules that vLLM fuses, or that fill the KV cache.

    vLLM compares every key, even those that change no number.
    """
    method = subject.model.method
    if not method.raw.get("layer_quant_config"):
        return
    if keys := _differing(method.cache_settings):
        yield Problem(REFUSED, f"The entries of export.kv_cache_group differ in {keys}.")
        return
    for layer in fuse(subject.model, subject.target):
        if layer.role in (UNPLACED, "experts") or layer.is_mixed or not layer.encoding.weights:
            continue
        names = [module.name for module in layer.members[0]]
        if keys := _differing([_as_compared(method, name) for name in names]):
            message = f"The engine fuses {wording.listing(names)}, whose settings differ in {keys}."
            yield Problem(REFUSED, message, layer.names)


def _as_compared(method: Method, name: str) -> Json:
    """vLLM takes the outputs' settings out of the queries and of what fills the cache."""
    settings = method.settings_of(name)
    is_cached = any(settings is each for each in method.cache_settings) or name.endswith("q_proj")
    return {k: None if is_cached and k == "output_tensors" else settings[k] for k in settings}


def _differing(entries: list[Json]) -> str:
    def values(key: str) -> set[str]:
        return {json.dumps(entry.get(key, "absent"), sort_keys=True) for entry in entries}

    return wording.listing(sorted(key for key in set().union(*entries) if len(values(key)) > 1))


@config_rule(remedy="Restore the config from the quantizer's output.")
def vendor_setting(subject: Subject) -> Iterator[Problem]:
    """A config of Quark's, ModelOpt's or auto-round's lacks what vLLM counts on.

    Those quantizers always write it, so the config has been edited. Under any method, a config
    that would quantize a tied head is reported here too.
    """
    model, method = subject.model, subject.model.method
    handling = handling_of(method)
    if absent := {k: v for k, v in handling.needed_settings.items() if k not in method.raw}:
        message = f"The {method.name} config has no {wording.listing(absent)}."
        yield Problem(REFUSED, message, needs=set_quantization(model, absent))
    for key, words in () if method.unsupported else handling.accepted_words.items():
        if key in method.raw and method.raw[key] not in words:
            message = f"The engine does not take {method.name}'s {key} {method.raw[key]!r:.40}."
            yield Problem(REFUSED, message)
    head = model.naming.head
    is_tied = model.architecture and model.architecture.tied and head not in model.modules
    if is_tied and method.encoding_of([head], "Head").weights:
        is_sure = handling.quantizes_tied_head
        yield Problem(
            WRONG_NUMBERS if is_sure else NOT_KNOWN,
            f"The head is tied, and the config does not exclude {head}. "
            f"{'The engine builds' if is_sure else 'Some classes build'} it quantized, with its "
            "scales left unset.",
            needs=set_quantization(model, method.with_ignored([head])),
        )


@config_rule(remedy=f"Keep {_MODELOPT_FILE} as ModelOpt wrote it, and {KEY} out of {CONFIG}.")
def modelopt_file_misread(subject: Subject) -> Iterator[Problem]:
    """vLLM passes over an hf_quant_config.json that it needs, or reads one that is left over.

    It then builds the model otherwise than it is stored, and stops at the first scale.
    """
    model = subject.model
    if model.method.origin != _MODELOPT_FILE:
        if model.config.get(KEY) is None and model.method.origin != KEY and _has_file(model):
            message = f"The engine reads {_MODELOPT_FILE} in place of {model.method.origin}."
            yield Problem(REFUSED, message, remedy=f"Delete {_MODELOPT_FILE}.")
        return
    producer = model.method.raw.get("producer")
    if model.config.get(KEY) is not None:
        message = f"{CONFIG} has an empty {KEY}, so the engine does not read {_MODELOPT_FILE}."
        yield Problem(REFUSED, message, needs=(EditJson(CONFIG, (KEY,), delete=True),))
    elif not isinstance(producer, dict) or producer.get("name") != "modelopt":
        message = f"The engine reads {_MODELOPT_FILE} only if its producer.name is modelopt."
        edit = EditJson(_MODELOPT_FILE, ("producer",), {"name": "modelopt"})
        yield Problem(REFUSED, message, needs=(edit,))


def _has_file(model: Model) -> bool:
    return _MODELOPT_FILE in model.checkpoint.store.files
