"""`quant_method: modelopt`, from NVIDIA's Model Optimizer: FP8, NVFP4, MXFP8, or a mixture.

Its `config_groups` only resemble those of compressed-tensors: `quant_algo` is what counts.
hf_quant_config.json has the same settings under `quantization`, some by other names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.method import (
    KEY,
    GroupSize,
    KeyNames,
    Method,
    ModuleClass,
    parse_settings,
)
from repack.formats.methods.patterns import Globs
from repack.formats.spec import (
    DENSE,
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    FP8_PER_TOKEN,
    MXFP8,
    NVFP4,
    Encoding,
    Scheme,
)

ALGORITHMS = {
    "FP8": Encoding("modelopt-fp8", FP8_PER_TENSOR, FP8_PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Encoding("modelopt-fp8", FP8_PER_CHANNEL, FP8_PER_TOKEN),
    "FP8_PB_WO": Encoding("modelopt-fp8", Scheme("float", 8, "block", 128, 128)),
    "W8A16_FP8": Encoding("modelopt-fp8", FP8_PER_TENSOR),
    "NVFP4": Encoding("modelopt-nvfp4", NVFP4, replace(NVFP4, dynamic=True)),
    "W4A16_NVFP4": Encoding("modelopt-nvfp4", NVFP4),
    "MXFP8": Encoding("mxfp8-quantized", MXFP8, replace(MXFP8, dynamic=True)),
}
MIXED = "MIXED_PRECISION"
_NESTED = "quantization"
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: GroupSize | None = None


class _Settings(_Layer):
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _Layer] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None


class ModeloptMethod(Method):
    name = "modelopt"
    aliases = ("modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
    telltale_keys = ("quant_algo", _NESTED)
    precedence = 2
    formats = ("modelopt-fp8", "modelopt-nvfp4", "mxfp8-quantized")
    side_files = ("hf_quant_config.json",)
    required_keys = (("quant_algo", _NESTED),)
    ignore_keys = ("ignore", "exclude_modules")
    lasting_keys = ("producer",)
    key_names = KeyNames("quant_algo", "group_size", "quant_algo", "quant_algo")

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        self._stated = raw.get(_NESTED, raw)
        self._settings = settings = parse_settings(self._stated, _Settings)
        self.algorithm = (settings.quant_algo or "").upper()
        self.default = DENSE if self.algorithm == MIXED else self._encoding(settings)
        layers = settings.quantized_layers if self.algorithm == MIXED else None
        self._layers = {name: self._encoding(layer) for name, layer in (layers or {}).items()}
        self._excluded = settings.ignore or settings.exclude_modules or []
        self._exclusions = Globs(self._excluded, anywhere=True)
        self._read_cache(settings.kv_cache_quant_algo or settings.kv_cache_scheme)

    def _encoding(self, layer: _Layer) -> Encoding:
        if not layer.quant_algo:
            return DENSE
        if (encoding := ALGORITHMS.get(layer.quant_algo.upper())) is None:
            self.unsupported = f"ModelOpt's quant_algo {layer.quant_algo!r:.40}"
            return DENSE
        if encoding.weights == NVFP4 and layer.group_size not in (None, NVFP4.group_size):
            self.unsupported = f"NVFP4 in groups of {layer.group_size}"
        return encoding

    def _read_cache(self, stated: Json | str | None) -> None:
        if isinstance(stated, dict):
            is_fp8 = (stated.get("type"), stated.get("num_bits")) == ("float", 8)
        else:
            is_fp8 = str(stated).upper() == "FP8"
        if is_fp8:
            self.kv_scheme = FP8_PER_TENSOR
        elif stated:
            self.unsupported = f"ModelOpt's KV-cache scheme {stated!r:.80}"

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if (
            module_class in ("Embedding", "Router")
            or self._exclusions.first_match(names) is not None
        ):
            return DENSE
        if not self._layers:
            return self.default
        blocks = (name.partition(".experts.")[0] + ".experts" for name in names)
        return next((self._layers[n] for n in (*names, *blocks) if n in self._layers), DENSE)

    @property
    def ignore_lists(self) -> dict[str, list[str]]:
        key = "ignore" if self._stated is self.raw and not self._settings.exclude_modules else None
        return {key or "exclude_modules": self._excluded}

    def entry_covers(self, entry: str, name: str) -> bool:
        return Globs([entry], anywhere=True).first_match([name]) is not None

    def _with_lists(self, lists: Json) -> Json:
        return lists if self._stated is self.raw else {_NESTED: self._stated | lists}

    def side_file_contents(self) -> dict[str, Json]:
        kept = ("quant_algo", "group_size", "quantized_layers")
        settings = {key: self._stated[key] for key in kept if key in self._stated}
        settings["kv_cache_quant_algo"] = "FP8" if self.kv_scheme else None
        settings["exclude_modules"] = self._excluded
        producer = self.raw.get("producer", {"name": self.name})
        return {self.side_files[0]: {"producer": producer, _NESTED: settings}}

    def transformers_fault(self) -> str | None:
        encodings = self._layers.values() or [self.default]
        if {encoding.weights.bits for encoding in encodings if encoding.weights} != {8}:
            return None  # it stops at the shapes of packed FP4
        return (
            "transformers 5 has no reader for ModelOpt. It drops the scales of FP8 weights, and "
            "gives garbage with only a logged report of keys."
        )

    def served_activations(self, encoding: Encoding) -> Scheme | None:
        is_block = encoding == ALGORITHMS["FP8_PB_WO"]
        return Scheme("float", 8, "group", 128, dynamic=True) if is_block else None

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        encodings = {encoding for encoding in linears.values() if encoding.weights}
        stated = {encoding: _write_algorithm(encoding) for encoding in encodings}
        if not stated or kv_scheme not in (None, FP8_PER_TENSOR):
            raise UnsupportedError("ModelOpt needs quantized weights, and an FP8 cache if any")
        floats = [name for name, encoding in linears.items() if not encoding.weights]
        config: Json = {"quant_method": cls.name, "ignore": floats}
        if len(stated) == 1:
            config |= stated[encodings.pop()]
        else:
            layers = {name: stated[e] for name, e in linears.items() if e.weights}
            config |= {"quant_algo": MIXED, "quantized_layers": layers}
        exclusions = Globs(floats, anywhere=True)
        for name, encoding in linears.items():
            if encoding.weights and (entry := exclusions.first_match([name])):
                raise UnsupportedError(f"ModelOpt cannot exclude {entry} and keep {name}")
        return config | {"kv_cache_scheme": _FP8_CACHE} if kv_scheme else config


def _write_algorithm(encoding: Encoding) -> Json:
    for name, known in ALGORITHMS.items():
        if known == encoding and known.weights:
            size = known.weights.group_size
            return {"quant_algo": name, "group_size": size} if size else {"quant_algo": name}
    raise UnsupportedError(f"ModelOpt has no quant_algo for {encoding}")
