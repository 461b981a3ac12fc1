"""Finds a checkpoint's quantization config and the method that reads it."""

from repack.checkpoint.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint
from repack.checkpoint.json_file import Json, read_json
from repack.errors import CheckpointError
from repack.formats.methods.awq import AwqMethod
from repack.formats.methods.compressed_tensors import CompressedTensors
from repack.formats.methods.fp8 import Fp8Method
from repack.formats.methods.gptq import GptqMethod
from repack.formats.methods.method import KEY, LEGACY_KEY, Method

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (CompressedTensors, GptqMethod, AwqMethod, Fp8Method, Method)
}
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_ALIASES = {"sparseml": CompressedTensors.name, "compressed_tensors": CompressedTensors.name}
_MODELOPT_CONFIG = "hf_quant_config.json"


def find_method(checkpoint: Checkpoint) -> Method:
    """Raises CheckpointError if the quantization config is malformed."""
    config, files = checkpoint.config, checkpoint.store.files
    text_config = config.get("text_config")
    for holder in (config, text_config if isinstance(text_config, dict) else {}):
        for key in (KEY, LEGACY_KEY):
            if holder.get(key):
                return parse_method(holder[key], key)
    for name in SIDE_CONFIGS:
        if name in files:
            return parse_method(read_json(checkpoint.store, name), name)
    method = Method({})
    if _MODELOPT_CONFIG in files:
        method.unsupported = "ModelOpt's format"
    return method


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
    if raw.keys() & {"config_groups", "sparsity_config"}:
        return CompressedTensors.name
    if raw.keys() & {"w_bit", "zero_point"}:
        return AwqMethod.name
    if raw.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in raw:
        return "modelopt"
    if "bits" in raw:
        return GptqMethod.name
    raise CheckpointError("it has no quant_method")
