"""`quant_method: quark`, from AMD's Quark: FP8 for each tensor or channel, and MXFP4."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.methods.method import KEY, KeyNames, Method, ModuleClass, parse_settings
from repack.formats.methods.patterns import Globs, Patterns
from repack.formats.spec import (
    DENSE,
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    FP8_PER_TOKEN,
    MXFP4,
    Encoding,
    Scheme,
)

_KV_PROJECTIONS = ("k_proj", "v_proj")
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


class _Tensor(msgspec.Struct, frozen=True):
    dtype: str
    qscheme: str | None = None
    is_dynamic: bool | None = False
    group_size: int | None = None
    scale_format: str | None = None


_SCHEMES = {
    _Tensor("fp8_e4m3", "per_tensor"): FP8_PER_TENSOR,
    _Tensor("fp8_e4m3", "per_tensor", True): replace(FP8_PER_TENSOR, dynamic=True),
    _Tensor("fp8_e4m3", "per_channel"): FP8_PER_CHANNEL,
    _Tensor("fp8_e4m3", "per_channel", True): FP8_PER_TOKEN,
    _Tensor("fp4", "per_group", False, 32, "e8m0"): MXFP4,
    _Tensor("fp4", "per_group", True, 32, "e8m0"): replace(MXFP4, dynamic=True),
}


class _Layer(msgspec.Struct):
    weight: _Tensor | list[Any] | None = None
    input_tensors: _Tensor | list[Any] | None = None
    output_tensors: _Tensor | list[Any] | None = None
    bias: Any = None


class _Export(msgspec.Struct):
    weight_format: str = "real_quantized"
    kv_cache_group: list[str] | None = None


class _Settings(msgspec.Struct):
    global_quant_config: _Layer | None = None
    layer_quant_config: dict[str, _Layer] | None = None
    layer_type_quant_config: dict[str, Any] | None = None
    exclude: list[str] | None = None
    export: _Export | None = None
    algo_config: list[dict[str, Any]] | dict[str, Any] | None = None


class QuarkMethod(Method):
    name = "quark"
    telltale_keys = ("global_quant_config",)
    formats = ("quark-fp8", "quark-mxfp4")
    required_keys = (("export",), ("global_quant_config",))
    ignore_keys = ("exclude",)
    lasting_keys = ("version", "quant_mode", "algo_config")
    key_names = KeyNames("dtype", "group_size", "qscheme", "qscheme")

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        settings = parse_settings(raw, _Settings)
        export, layers = settings.export or _Export(), settings.layer_quant_config or {}
        self.default = self._encoding(settings.global_quant_config or _Layer())
        self._layers = {glob: self._encoding(layer) for glob, layer in layers.items()}
        self._globs = Globs(list(layers))
        excluded = settings.exclude or []
        self._excluded = Globs([entry for entry in excluded if not entry.startswith("re:")])
        self._patterns = Patterns([entry[3:] for entry in excluded if entry.startswith("re:")])

        cached = Globs(export.kv_cache_group or [])
        for glob, layer in layers.items():
            if cached.first_match([glob]):
                self.cache_settings.append(raw["layer_quant_config"][glob])
            if layer.output_tensors and cached.first_match([glob]):
                self.kv_scheme = self._scheme(layer.output_tensors)
        if export.weight_format != "real_quantized":
            self.unsupported = f"Quark's weight_format {export.weight_format!r:.40}"
        if settings.layer_type_quant_config:
            self.unsupported = "Quark's layer_type_quant_config"
        algorithms = settings.algo_config or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            self.is_rotated |= algorithm.get("name") in ("rotation", "quarot")
            if any(algorithm.get(key) for key in _ONLINE_ROTATIONS):
                self.unsupported = "Quark's rotations at run time"

    def _encoding(self, layer: _Layer) -> Encoding:
        weights = self._scheme(layer.weight)
        if layer.bias or (weights and weights.dynamic):
            self.unsupported = "Quark's quantized biases and dynamic weights"
        if weights is None:
            return DENSE
        format = "quark-mxfp4" if weights == MXFP4 else "quark-fp8"
        return Encoding(format, weights, self._scheme(layer.input_tensors))

    def _scheme(self, tensor: _Tensor | list[Any] | None) -> Scheme | None:
        if isinstance(tensor, list):
            self.unsupported = "Quark's quantization in several stages"
        elif tensor is not None:
            is_grouped = tensor.qscheme == "per_group"
            grouping = (tensor.group_size, tensor.scale_format) if is_grouped else ()
            known = _Tensor(tensor.dtype, tensor.qscheme, bool(tensor.is_dynamic), *grouping)
            if known in _SCHEMES:
                return _SCHEMES[known]
            self.unsupported = f"Quark's {tensor.dtype:.20} {tensor.qscheme!s:.20}"
        return None

    def settings_of(self, name: str) -> Json:
        glob = self._globs.first_match([name])
        own = None if glob is None else self.raw["layer_quant_config"][glob]
        return own or self.raw.get("global_quant_config") or {}

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if module_class != "Linear" or self._excluded.first_match(names) is not None:
            return DENSE
        if any(self._patterns.first_match(name) is not None for name in names):
            return DENSE
        glob = self._globs.first_match(names)
        return self.default if glob is None else self._layers[glob]

    def entry_covers(self, entry: str, name: str) -> bool:
        with suppress(CheckpointError):
            if entry.startswith("re:"):
                return Patterns([entry[3:]]).first_match(name) is not None
        return Globs([entry]).first_match([name]) is not None

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        counts = Counter(encoding for encoding in linears.values() if encoding.weights)
        if not counts:
            raise UnsupportedError("Quark needs quantized weights")
        usual = counts.most_common(1)[0][0]
        cached = [f"*{projection}" for projection in _KV_PROJECTIONS] if kv_scheme else []
        layers = {name: e for name, e in linears.items() if e.weights and e != usual}
        layers |= dict.fromkeys(cached, usual)
        return {
            "quant_method": cls.name,
            "global_quant_config": _write_layer(usual, None),
            "layer_quant_config": {
                name: _write_layer(encoding, kv_scheme if name.endswith(_KV_PROJECTIONS) else None)
                for name, encoding in layers.items()
            },
            "layer_type_quant_config": {},
            "exclude": [name for name, encoding in linears.items() if not encoding.weights],
            "export": {
                "kv_cache_group": cached,
                "pack_method": "reorder",
                "weight_format": "real_quantized",
            },
        }


def _write_layer(encoding: Encoding, cache: Scheme | None) -> Json:
    return {
        "weight": _write_tensor(encoding.weights),
        "input_tensors": _write_tensor(encoding.activations),
        "output_tensors": _write_tensor(cache),
        "bias": None,
    }


def _write_tensor(scheme: Scheme | None) -> Json | None:
    if scheme is None:
        return None
    for tensor, known in _SCHEMES.items():
        if known == scheme:
            axis = {"channel": 0, "token": 1, "group": -1}.get(scheme.strategy)
            return msgspec.structs.asdict(tensor) | {"ch_axis": axis, "symmetric": True}
    raise UnsupportedError(f"Quark cannot state {scheme}")
