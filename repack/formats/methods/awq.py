"""`quant_method: awq`, as AutoAWQ writes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import msgspec

from repack import wording
from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.method import (
    KEY,
    Bits,
    GroupSize,
    Method,
    ModuleClass,
    integer_scheme,
    is_head,
    parse_settings,
)
from repack.formats.spec import DENSE, Encoding, Scheme

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Settings(msgspec.Struct):
    bits: Bits
    group_size: GroupSize
    zero_point: bool = True
    version: str | None = None
    lm_head: bool = False
    modules_to_not_convert: list[str] | None = None


class AwqMethod(Method):
    name = "awq"
    formats = ("awq",)
    telltale_keys = ("w_bit", "zero_point")
    precedence = 1
    side_files = ("quantize_config.json", "quant_config.json")
    required_keys = (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",))
    ignore_keys = ("modules_to_not_convert",)
    module_list_key = "modules_to_not_convert"
    transformers_needs = ("optimum", "gptqmodel")
    asymmetric_setting: ClassVar = {"zero_point": True}
    skips_float_modules = True
    has_one_scheme = True

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        renamed = {_OLD_KEYS.get(key, key): value for key, value in raw.items()}
        self._settings = settings = parse_settings(renamed, _Settings)
        scheme = integer_scheme(
            settings.bits, settings.group_size, symmetric=not settings.zero_point, act_order=False
        )
        self.default = Encoding("awq", scheme)
        self.layout = (settings.version or "gemm").lower()
        if self.layout != "gemm":
            self.unsupported = f"AWQ's {self.layout} layout"

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        covered = module_class == "Linear" or (module_class == "Head" and self._settings.lm_head)
        skipped = self._settings.modules_to_not_convert or ()
        if not covered or any(entry in name for entry in skipped for name in names):
            return DENSE
        return self.default

    def entry_covers(self, entry: str, name: str) -> bool:
        return entry in name

    @classmethod
    def stored_as(cls, encoding: Encoding, *, converted: bool) -> Encoding:
        assert encoding.weights
        return Encoding("awq", replace(encoding.weights, symmetric=False), encoding.activations)

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        schemes = {replace(e.weights, symmetric=False) for e in linears.values() if e.weights}
        if len(schemes) != 1 or kv_scheme:
            found = wording.listing(sorted(f"({scheme})" for scheme in schemes)) or "none"
            raise UnsupportedError(f"AWQ has one weight scheme and no KV scheme; found {found}")
        scheme = schemes.pop()
        floats = [name for name, encoding in linears.items() if not encoding.weights]
        # Given no list, vLLM makes its own, which in some families covers quantized modules.
        floats = [name for name in floats if not is_head(name)] or floats
        config = {
            "quant_method": cls.name,
            "bits": scheme.bits,
            "group_size": scheme.group_size or -1,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": floats or None,
        }
        has_head = any(is_head(name) and e.weights for name, e in linears.items())
        return config | ({"lm_head": True} if has_head else {})
