"""`quant_method: gptq`, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.json_file import Json, read_json
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.methods.method import (
    FUSED_NAMES,
    KEY,
    Bits,
    GroupSize,
    Method,
    ModuleClass,
    integer_scheme,
    is_head,
    parse_settings,
)
from repack.formats.methods.patterns import Patterns, merge_layers
from repack.formats.spec import DENSE, Encoding, Quirk, Scheme

V1_ZERO_QUIRKS = frozenset({Quirk.BORROWING_ZEROS, Quirk.CLOBBERING_ZEROS})
_AUTO_GPTQ_KEYS = {"is_marlin_format", "model_file_base_name", "model_name_or_path"}


class _Settings(msgspec.Struct):
    bits: Bits
    group_size: GroupSize = -1
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    is_marlin_format: bool = False
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    meta: dict[str, Any] | None = None


class GptqMethod(Method):
    name = "gptq"
    formats = ("gptq",)
    telltale_keys = ("bits",)
    precedence = 3
    side_files = ("quantize_config.json",)
    required_keys = (("bits",), ("group_size",), ("desc_act",), ("sym",))
    module_list_key = "modules_in_block_to_quantize"
    transformers_needs = ("optimum", "gptqmodel")
    asymmetric_setting: ClassVar = {"sym": False}
    act_order_setting: ClassVar = {"desc_act": True}
    skips_float_modules = True
    lasting_keys = ("meta", "is_marlin_format")  # they say how a zero point of 0 was stored

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        self._settings = settings = parse_settings(raw, _Settings)
        self._stated_format = _stated_format(settings)
        self._read()

    def read_context(self, checkpoint: Checkpoint) -> None:
        """The producer's own file may be the only one to say that zero points are of version 2."""
        if self.side_files[0] not in checkpoint.store.files:
            return
        with suppress(CheckpointError):  # a rule reports a side file that cannot be read
            side = read_json(checkpoint.store, self.side_files[0])
            layout = _stated_format(parse_settings({"bits": 4} | side, _Settings))
            if layout not in (None, self.layout):
                self.side_format = layout
                self._read()

    def _read(self) -> None:
        settings = self._settings
        self.layout = self._stated_format or self.side_format or "gptq"
        if self.layout not in ("gptq", "gptq_v2"):
            self.unsupported = f"GPTQ's checkpoint_format {self.layout!r}"
        if settings.pack_dtype != "int32":
            self.unsupported = f"GPTQ packed into {settings.pack_dtype}"

        self.default = self._encoding(settings)
        overrides = settings.dynamic or {}
        self._patterns = Patterns([key.removeprefix("-:").removeprefix("+:") for key in overrides])
        self._overrides = [
            DENSE if key.startswith("-:") else self._overridden(override)
            for key, override in overrides.items()
        ]
        blocks = settings.modules_in_block_to_quantize or ()
        self._listed = [
            n for block in blocks for n in ([block] if isinstance(block, str) else block)
        ]

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        if module_class == "Head":
            if not self._settings.lm_head:
                return DENSE
        elif module_class != "Linear" or (
            self._listed and not any(entry in name for entry in self._listed for name in names)
        ):
            return DENSE
        for name in names:
            if (position := self._patterns.first_match(name)) is not None:
                return self._overrides[position]
        return self.default

    def _overridden(self, override: Json | bool) -> Encoding:
        changes = override if isinstance(override, dict) else {}
        return self._encoding(parse_settings({**self.raw, **changes, "dynamic": None}, _Settings))

    def _encoding(self, settings: _Settings) -> Encoding:
        scheme = integer_scheme(
            settings.bits, settings.group_size, symmetric=settings.sym, act_order=settings.desc_act
        )
        return Encoding("gptq", scheme).with_quirks(*self._zero_convention())

    def _zero_convention(self) -> list[Quirk]:
        if {self._stated_format, self.side_format} == {"gptq", "gptq_v2"}:
            return [Quirk.UNLABELLED]
        if self.layout == "gptq_v2":
            return [Quirk.V2_ZEROS]
        quantizer = str((self._settings.meta or {}).get("quantizer", "")).lower()
        if "gptqmodel" in quantizer:
            return [Quirk.BORROWING_ZEROS]
        if "auto_gptq" in quantizer.replace("-", "_") or _AUTO_GPTQ_KEYS & self.raw.keys():
            return [Quirk.CLOBBERING_ZEROS]
        return []

    def zero_version_setting(self, version: int) -> Json:
        keys = ["checkpoint_format", "format"] if "format" in self.raw else ["checkpoint_format"]
        return dict.fromkeys(keys, "gptq_v2" if version == 2 else "gptq")

    @classmethod
    def stored_as(cls, encoding: Encoding, *, converted: bool) -> Encoding:
        kept = V1_ZERO_QUIRKS if converted else V1_ZERO_QUIRKS | {Quirk.V2_ZEROS}
        return Encoding(
            "gptq", encoding.weights, encoding.activations, None, encoding.quirks & kept
        )

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        quantized = {name: encoding for name, encoding in linears.items() if encoding.weights}
        if kv_scheme or not quantized:
            raise UnsupportedError("GPTQ needs quantized weights, and has no KV-cache scheme")
        usual = Counter(quantized.values()).most_common(1)[0][0]
        unusual: dict[Scheme | None, list[str]] = defaultdict(list)
        for name, encoding in linears.items():
            if encoding != usual and (encoding.weights or not is_head(name)):
                unusual[encoding.weights].append(_pattern(name))
        overrides = {
            f"{'+' if scheme else '-'}:{pattern}": _write_scheme(scheme) if scheme else {}
            for scheme, patterns in unusual.items()
            for pattern in merge_layers(patterns)
        }
        assert usual.weights
        return {
            "quant_method": cls.name,
            **_write_scheme(usual.weights),
            "checkpoint_format": "gptq_v2" if Quirk.V2_ZEROS in usual.quirks else "gptq",
            "lm_head": any(map(is_head, quantized)),
        } | ({"dynamic": overrides} if overrides else {})


def _stated_format(settings: _Settings) -> str | None:
    layout = "marlin" if settings.is_marlin_format else settings.checkpoint_format
    return (layout or settings.format or "").lower() or None


def _pattern(name: str) -> str:
    """Matches the module under its own name, and under that of the layer vLLM fuses it into."""
    block, is_expert, _ = name.partition(".experts.")
    if is_expert:
        return re.escape(f"{block}.experts")
    block, _, last = name.rpartition(".")
    if last in FUSED_NAMES:
        return re.escape(f"{block}.") + f"({last}|{FUSED_NAMES[last]})$"
    return re.escape(name) + "$"


def _write_scheme(scheme: Scheme) -> Json:
    return {
        "bits": scheme.bits,
        "group_size": scheme.group_size or -1,
        "sym": scheme.symmetric,
        "desc_act": scheme.act_order,
    }
