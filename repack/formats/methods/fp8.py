"""`quant_method: fp8`: per tensor (AutoFP8), in blocks (DeepSeek), or GPTQModel's dialect."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.method import KEY, BlockSide, Method, ModuleClass, parse_settings
from repack.formats.spec import DENSE, Encoding, Quirk, Scheme

PER_TENSOR = Scheme("float", 8, "tensor")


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
    formats = ("fp8-scale-inv", "float-quantized")
    lasting_keys = ("scale_fmt", "kv_cache_scheme")

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        settings = parse_settings(raw, _Settings)
        self.default = _read_encoding(settings)
        self._ignored = {*(settings.ignored_layers or settings.modules_to_not_convert or ())}
        number_format = settings.fmt or settings.format or "e4m3"
        if number_format not in ("e4m3", "float8_e4m3fn", "fp8"):
            self.unsupported = f"FP8 weights in the {number_format} format"

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if module_class != "Linear" or not self._ignored.isdisjoint(names):
            return DENSE
        return self.default

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        encodings = {encoding for encoding in linears.values() if encoding.weights}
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
        if cls(config).default != encoding:
            raise UnsupportedError(f"quant_method fp8 cannot state {encoding}")
        return config


def _read_encoding(settings: _Settings) -> Encoding:
    weights = PER_TENSOR
    if settings.weight_block_size and settings.weight_scale_method in (None, "block"):
        rows, columns = settings.weight_block_size
        weights = weights.regrouped("block", columns, rows)
    elif settings.weight_scale_method == "row":
        weights = weights.regrouped("channel")

    if settings.weight_scale_semantics == "inverse":  # GPTQModel's dialect is weight-only
        return Encoding("fp8-scale-inv", weights).with_quirks(Quirk.DIVIDING_SCALES)
    activations = PER_TENSOR
    if settings.activation_scheme != "static":
        strategy: Literal["group", "token"] = "group" if weights.group_size else "token"
        activations = Scheme("float", 8, strategy, weights.group_size, dynamic=True)
    format = "fp8-scale-inv" if weights.strategy == "block" else "float-quantized"
    return Encoding(format, weights, activations)
