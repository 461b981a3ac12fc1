"""`quant_method: fp8`: per tensor (AutoFP8, Mistral), in blocks (DeepSeek), or GPTQModel's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.method import (
    KEY,
    BlockSide,
    KeyNames,
    Method,
    ModuleClass,
    parse_settings,
)
from repack.formats.spec import DENSE, FP8_PER_TENSOR, MXFP4, Encoding, Quirk, Scheme

_FP4_EXPERTS = Encoding("deepseek-fp4", MXFP4)


class _Settings(msgspec.Struct):
    activation_scheme: Literal["static", "dynamic"] | None = None
    weight_block_size: tuple[BlockSide, BlockSide] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    fmt: str | None = None
    format: str | None = None
    weight_scale_semantics: str | None = None
    weight_scale_method: Literal["tensor", "row", "block"] | None = None


class Fp8Method(Method):
    name = "fp8"
    formats = ("fp8-scale-inv", "float-quantized", "mistral-fp8", "deepseek-fp8", "deepseek-fp4")
    precedence = 4
    required_keys = (("activation_scheme",),)
    ignore_keys = ("ignored_layers", "modules_to_not_convert")
    literal_ignore_key = "modules_to_not_convert"
    lasting_keys = ("scale_fmt", "kv_cache_scheme")
    key_names = KeyNames(block="weight_block_size")
    has_one_scheme = True
    has_channel_scales = False

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        settings = parse_settings(raw, _Settings)
        self.default = self._experts = _read_encoding(settings)
        self._ignored = {*(settings.ignored_layers or settings.modules_to_not_convert or ())}
        number_format = settings.fmt or settings.format or "e4m3"
        if number_format not in ("e4m3", "float8_e4m3fn", "fp8"):
            self.unsupported = f"FP8 weights in the {number_format} format"

    def read_context(self, checkpoint: Checkpoint) -> None:
        """No key names DeepSeek V4's dialect or Mistral's."""
        config, names, default = checkpoint.config, checkpoint.tensors, self.default
        is_v4 = str(config.get("model_type")).startswith("deepseek_v4")
        codes = next((name for name in names if names[name].dtype == "F8_E4M3"), "")
        if codes.removesuffix("weight") + "scale" in names or is_v4:
            self.default = self._experts = replace(default, format="deepseek-fp8")
            if config.get("expert_dtype", "fp4" if is_v4 else None) == "fp4":
                self._experts = _FP4_EXPERTS
        elif default == Encoding("float-quantized", FP8_PER_TENSOR, FP8_PER_TENSOR):
            is_mistral = config.get("model_type") == "mistral3" and not codes
            if is_mistral or any(name.endswith("activation_scale") for name in names):
                self.default = self._experts = replace(default, format="mistral-fp8")

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if module_class != "Linear" or not self._ignored.isdisjoint(names):
            return DENSE
        return self._experts if ".experts." in names[0] else self.default

    def transformers_fault(self) -> str | None:
        if Quirk.DIVIDING_SCALES in self.default.quirks:
            return (
                "GPTQModel's weight_scale_inv divides. transformers 5 multiplies by it, and gives "
                "garbage without any message."
            )
        if self.default.format == "float-quantized":
            return (
                "transformers 5 drops the per-tensor weight_scale of quant_method fp8, and gives "
                "garbage with only a logged report of keys."
            )
        return None

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        encodings = {encoding for encoding in linears.values() if encoding.weights}
        encodings.discard(_FP4_EXPERTS)  # the model's own config states them
        if len(encodings) != 1 or kv_scheme:
            raise UnsupportedError("quant_method fp8 has one scheme for all modules")
        encoding = encodings.pop()
        weights, activations = encoding.weights, encoding.activations
        assert weights
        is_dynamic = activations is None or activations.dynamic
        floats = [name for name, other in linears.items() if not other.weights]
        config: Json = {
            "quant_method": cls.name,
            "activation_scheme": "dynamic" if is_dynamic else "static",
            "ignored_layers": floats,
            "modules_to_not_convert": floats,  # transformers' name for the same list
        }
        if weights.strategy == "block":
            config |= {"fmt": "e4m3", "weight_block_size": [weights.block_rows, weights.group_size]}
        dialects = {"mistral-fp8": "float-quantized", "deepseek-fp8": "fp8-scale-inv"}
        plain = replace(encoding, format=dialects.get(encoding.format, encoding.format))
        if cls(config).default != plain:
            raise UnsupportedError(f"quant_method fp8 cannot state {encoding}")
        return config


def _read_encoding(settings: _Settings) -> Encoding:
    weights = FP8_PER_TENSOR
    if settings.weight_block_size and settings.weight_scale_method in (None, "block"):
        rows, columns = settings.weight_block_size
        weights = weights.regrouped("block", columns, rows)
    elif settings.weight_scale_method == "row":
        weights = weights.regrouped("channel")

    if settings.weight_scale_semantics == "inverse":  # GPTQModel's dialect is weight-only
        return Encoding("fp8-scale-inv", weights).with_quirks(Quirk.DIVIDING_SCALES)
    activations = FP8_PER_TENSOR
    if settings.activation_scheme != "static":
        strategy: Literal["group", "token"] = "group" if weights.group_size else "token"
        activations = Scheme("float", 8, strategy, weights.group_size, dynamic=True)
    format = "fp8-scale-inv" if weights.strategy == "block" else "float-quantized"
    return Encoding(format, weights, activations)
