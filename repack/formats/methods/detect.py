"""Finds a checkpoint's quantization config and the method that reads it."""

import importlib
import pkgutil
from operator import attrgetter

from repack.checkpoint.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint
from repack.checkpoint.json_file import Json, read_json
from repack.errors import CheckpointError
from repack.formats import methods
from repack.formats.methods.method import KEY, LEGACY_KEY, Method

for _file in pkgutil.iter_modules(methods.__path__):  # each method registers itself
    importlib.import_module(f"{methods.__name__}.{_file.name}")

METHODS = {each.name: each for each in sorted(Method.all, key=attrgetter("precedence", "name"))}
METHODS[Method.name] = Method
SIDE_CONFIGS = tuple(dict.fromkeys(name for each in METHODS.values() for name in each.side_files))
_ALIASES = {alias: method.name for method in METHODS.values() for alias in method.aliases}


def find_method(checkpoint: Checkpoint) -> Method:
    """Raises CheckpointError if the quantization config is malformed."""
    method = _stated_method(checkpoint)
    method.read_context(checkpoint)
    return method


def _stated_method(checkpoint: Checkpoint) -> Method:
    config, files = checkpoint.config, checkpoint.store.files
    text_config = config.get("text_config")
    for holder in (config, text_config if isinstance(text_config, dict) else {}):
        for key in (KEY, LEGACY_KEY):
            if holder.get(key):
                return parse_method(holder[key], key)
    for name in SIDE_CONFIGS:
        if name in files:
            return parse_method(read_json(checkpoint.store, name), name)
    return Method({})


def parse_method(raw: object, origin: str = KEY) -> Method:
    try:
        if not isinstance(raw, dict):
            raise CheckpointError("it must be a JSON object")
        name = _method_name(raw)
        if name in METHODS and name != Method.name:
            return METHODS[name](raw, origin)
    except CheckpointError as error:
        raise CheckpointError(f"{describe_origin(origin)}: {error}") from None
    method = Method(raw, origin)
    method.unsupported = f"the quantization method {name!r}"
    return method


def describe_origin(origin: str) -> str:
    return origin if origin in SIDE_CONFIGS else f"{CONFIG}: {origin}"


def foreign_weights(checkpoint: Checkpoint) -> str | None:
    """What holds the weights, if it is something that repack does not open."""
    others = checkpoint.unread_weight_files
    if checkpoint.shards or checkpoint.index or not others:
        return None
    if ADAPTER_CONFIG in checkpoint.store.files:
        return "a LoRA adapter, which has no base weights"
    if any(name.endswith(".safetensors") for name in checkpoint.unreadable):
        return None
    if others[0].endswith(".gguf"):
        return f"GGUF ({others[0]})"
    return f"weights that are not in safetensors ({others[0]})"


def _method_name(raw: Json) -> str:
    """The stated method or, as old configs state none, the one that the keys imply."""
    if name := raw.get("quant_method"):
        return _ALIASES.get(str(name).lower(), str(name).lower())
    if raw.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in raw:  # ModelOpt has config_groups too
        return "modelopt"
    for method in METHODS.values():
        if not raw.keys().isdisjoint(method.telltale_keys):
            return method.name
    raise CheckpointError("it has no quant_method")
