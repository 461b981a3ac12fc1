"""`quant_method: auto-round`: the tensors of GPTQ or AWQ, under Intel's own config."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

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
from repack.formats.methods.patterns import Patterns
from repack.formats.spec import DENSE, Encoding, Quirk, Scheme

PACKINGS = {
    "auto_round:auto_gptq": Encoding("gptq").with_quirks(Quirk.NO_GROUP_INDEX),
    "auto_round:auto_awq": Encoding("awq"),
    "auto_round": Encoding("gptq").with_quirks(Quirk.NO_GROUP_INDEX, Quirk.V2_ZEROS),
}
_USUAL_PACKING = "auto_round:auto_gptq"
_FLOAT_BITS = 16
_IS_PATTERN = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Layer(msgspec.Struct, frozen=True):
    bits: Bits
    group_size: GroupSize | list[int] = -1
    sym: bool = True
    data_type: str = "int"
    act_bits: Bits | None = None


class _Settings(msgspec.Struct):
    packing_format: str | None = None
    block_name_to_quantize: list[str] | str | None = None
    to_quant_block_names: list[str] | str | None = None
    extra_config: dict[str, dict[str, Any]] | None = None


class AutoRoundMethod(Method):
    name = "auto-round"
    aliases = ("auto_round", "intel/auto-round", "inc")
    formats = ("gptq", "awq")
    side_files = ("quantization_config.json",)
    required_keys = (("bits",), ("group_size",))
    lasting_keys = ("autoround_version",)
    asymmetric_setting: ClassVar = {"sym": False}

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        settings = parse_settings(raw, _Settings)
        self.packing = settings.packing_format or _USUAL_PACKING
        if self.packing not in PACKINGS:
            self.unsupported = f"auto-round's packing_format {self.packing!r:.60}"
        self._encodings: dict[_Layer, Encoding] = {}
        self.default = self._encoding({})
        blocks = settings.block_name_to_quantize or settings.to_quant_block_names or ()
        self._blocks = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)
        self._extra = settings.extra_config or {}
        self._overrides = {key: self._encoding(changes) for key, changes in self._extra.items()}
        self._pattern_keys = list(filter(_IS_PATTERN.search, self._extra))
        self._patterns = Patterns([f".*?(?:{key})" for key in self._pattern_keys])

    def _encoding(self, changes: Json) -> Encoding:
        layer = parse_settings(self.raw | changes, _Layer)
        if layer.bits >= _FLOAT_BITS:
            return DENSE
        if not layer.data_type.startswith("int") or isinstance(layer.group_size, list):
            self.unsupported = f"auto-round's data_type {layer.data_type!r:.40}"
            return DENSE
        if (layer.act_bits or _FLOAT_BITS) < _FLOAT_BITS:
            self.unsupported = "auto-round's quantized activations"
        scheme = integer_scheme(layer.bits, layer.group_size, symmetric=layer.sym, act_order=False)
        packed = PACKINGS.get(self.packing, PACKINGS[_USUAL_PACKING])
        return self._encodings.setdefault(layer, replace(packed, weights=scheme))

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if module_class in ("Embedding", "Router"):
            return DENSE
        if (key := self._override_key(names)) is not None and key not in self._pattern_keys:
            return self._overrides[key]
        if self._blocks:
            is_covered = any(name.startswith(self._blocks) for name in names)
        else:
            is_covered = module_class != "Head"
        if key is not None and (is_covered or "bits" in self._extra[key]):
            return self._overrides[key]
        return self.default if is_covered else DENSE

    def _override_key(self, names: Sequence[str]) -> str | None:
        """A name, or the end of one, wins over a pattern."""
        for name in names if self._overrides else ():
            ending = name
            while ending:
                if ending in self._overrides:
                    return ending
                ending = ending.partition(".")[2]
        for name in names:
            if (position := self._patterns.first_match(name)) is not None:
                return self._pattern_keys[position]
        return None

    def with_ignored(self, names: Sequence[str]) -> Json:
        return {"extra_config": self._extra | dict.fromkeys(names, _write_scheme(None))}

    def zero_version_setting(self, version: int) -> Json:
        return {"packing_format": "auto_round" if version == 2 else _USUAL_PACKING}

    @classmethod
    def stored_as(cls, encoding: Encoding, *, converted: bool) -> Encoding:
        packing = "auto_round:auto_awq" if encoding.format == "awq" else _USUAL_PACKING
        if Quirk.V2_ZEROS in encoding.quirks and not converted:
            packing = "auto_round"
        return replace(
            PACKINGS[packing], weights=encoding.weights, activations=encoding.activations
        )

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        counts = Counter(encoding for encoding in linears.values() if encoding.weights)
        layouts = {replace(encoding, weights=None) for encoding in counts}
        packing = next((name for name, known in PACKINGS.items() if {known} == layouts), None)
        if kv_scheme or packing is None:
            raise UnsupportedError("auto-round has one packing for all modules, and no KV scheme")
        usual = counts.most_common(1)[0][0]
        unusual = {
            name: _write_scheme(encoding.weights)
            for name, encoding in linears.items()
            if encoding != (DENSE if is_head(name) else usual)
        }
        return {
            "quant_method": cls.name,
            **_write_scheme(usual.weights),
            "packing_format": packing,
            "extra_config": unusual,
        }


def _write_scheme(scheme: Scheme | None) -> Json:
    if scheme is None:
        return {"bits": _FLOAT_BITS, "data_type": "fp"}
    size = scheme.group_size or -1
    return {"bits": scheme.bits, "group_size": size, "sym": scheme.symmetric, "data_type": "int"}
