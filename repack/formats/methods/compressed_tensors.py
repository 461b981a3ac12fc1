"""`quant_method: compressed-tensors`, from 2024 to today."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import msgspec

from repack.checkpoint.json_file import Json
from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.format import Parts
from repack.formats.methods.method import (
    FUSED_NAMES,
    KEY,
    LEGACY_KEY,
    Bits,
    BlockSide,
    GroupSize,
    KeyNames,
    Method,
    ModuleClass,
    Rotation,
    is_head,
    parse_settings,
)
from repack.formats.methods.patterns import Patterns, merge_layers
from repack.formats.reading import FORMATS
from repack.formats.spec import DENSE, Encoding, Quirk, Scheme, Sparsity

BITMASK_FORMATS = ("sparse-bitmask", "sparse-24-bitmask")
_DECIDED_BY_SCHEME = (None, "dense", "naive-quantized", "mixed-precision", *BITMASK_FORMATS)
_READ_UNCOMPRESSED = ("pack-quantized", "int-quantized", "float-quantized")
_CLASS_NAMES: dict[ModuleClass, str] = {"Linear": "Linear", "Embedding": "Embedding"}
_EXPERT_TAIL = r"\.(?:\w+\.)?experts\.\d+\.(?:gate_proj|up_proj|down_proj|w1|w2|w3)"
_EXPERT = re.compile(rf"(?P<layer>.*layers\.\d+){_EXPERT_TAIL}")


class _Arguments(msgspec.Struct):
    num_bits: Bits = 8
    type: Literal["int", "float", "INT", "FLOAT"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[BlockSide, BlockSide] | str | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | str | None = None
    scale_dtype: str | None = None


class _CacheArguments(_Arguments):
    type: Literal["int", "float"] = "int"  # vLLM compares this one as it is written.


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"
    sparsity_structure: str | None = None
    targets: list[str] | None = None
    ignore: list[str] | None = None


class _Application(msgspec.Struct):
    targets: list[str] | str
    location: str
    inverse: bool = False
    ignore: list[str] | str | None = None


class _Transform(msgspec.Struct):
    type: str
    apply: list[_Application] = []
    head_dim: BlockSide | None = None
    randomize: bool = False


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _CacheArguments | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None
    version: str | None = None


class _Targets:
    """Whole names, `re:` patterns and class names. The most specific match wins."""

    def __init__(self, entries: Sequence[str] | str | None) -> None:
        entries = [entries] if isinstance(entries, str) else entries
        self._entries = set(entries or ())
        self._pattern_entries = [entry for entry in entries or () if entry.startswith("re:")]
        self._patterns = Patterns([entry.removeprefix("re:") for entry in self._pattern_entries])

    def match(self, names: Sequence[str], module_class: ModuleClass) -> str | None:
        for name in names:
            if name in self._entries:
                return name
        for name in names:
            if (position := self._patterns.first_match(name)) is not None:
                return self._pattern_entries[position]
        class_name = _CLASS_NAMES.get(module_class)
        return class_name if class_name in self._entries else None


class CompressedTensors(Method):
    name = "compressed-tensors"
    precedence = 0
    formats = (
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
    )
    aliases = ("sparseml", "compressed_tensors")
    telltale_keys = ("config_groups", "sparsity_config")
    ignore_keys = ("ignore",)
    lasting_keys = ("transform_config",)
    key_names = KeyNames(bits="num_bits")

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        self._settings = settings = parse_settings(raw, _Settings)
        self.config_groups = raw.get("config_groups") or {}
        groups = (settings.config_groups or {}).values()
        self._uncompressed: dict[Encoding, Encoding] = {}
        self._encodings: dict[str, Encoding] = {}
        for group in groups:
            encoding = self._read_group(group)
            for target in group.targets:
                earlier = self._encodings.get(target, encoding)
                if earlier != encoding and earlier.weights and encoding.weights:
                    self.contested_targets.append(target)
                    self.overruled.append(earlier)
                self._encodings[target] = encoding
        self.overruled = list(dict.fromkeys(self.overruled))
        self._targets = _Targets(list(self._encodings))
        self._ignore = _Targets(settings.ignore)
        self.kv_scheme = _read_scheme(settings.kv_cache_scheme)
        self.attention_groups = {
            name: self.config_groups[name]
            for name, group in (settings.config_groups or {}).items()
            if group.input_activations and not group.weights
        }

        self._sparsity = sparsity = settings.sparsity_config or _Sparsity()
        self._sparse_targets = _Targets(sparsity.targets or ["Linear"])
        self._sparse_ignore = _Targets(sparsity.ignore)
        if sparsity.format not in ("dense", *BITMASK_FORMATS):
            self.unsupported = f"the sparsity format {sparsity.format!r}"
        self._read_transforms(settings.transform_config or _Transforms())

    def _read_transforms(self, transforms: _Transforms) -> None:
        self._rotated: list[tuple[Rotation, _Targets, _Targets]] = []
        for name, group in transforms.config_groups.items():
            for use in group.apply:
                self.is_rotated = True
                if use.location in ("weight_input", "weight_output"):
                    continue
                if use.location not in ("input", "output"):
                    self.unsupported = f"a rotation at {use.location!r:.40}"
                elif group.randomize or group.type not in ("hadamard", "random-hadamard"):
                    self.unsupported = "rotations at run time that are no plain Hadamard matrix"
                rotation = Rotation(name, use.location, group.type, group.head_dim, use.inverse)
                self.rotations.append(rotation)
                self._rotated.append((rotation, _Targets(use.targets), _Targets(use.ignore)))

    def rotations_of(self, names: Sequence[str], module_class: ModuleClass) -> list[Rotation]:
        module_class = "Linear" if module_class == "Head" else module_class
        return [
            rotation
            for rotation, targets, ignored in self._rotated
            if targets.match(names, module_class) and not ignored.match(names, module_class)
        ]

    def settle(self, declared: Encoding, parts: Parts) -> Encoding:
        """`format: dense` means an uncompressed save, unless the tensors show a mere mislabel."""
        if self._uncompressed and "weight_scale" in parts and "weight" in parts:
            is_float = parts["weight"].dtype in FLOAT_DTYPES
            return self._uncompressed.get(declared, declared) if is_float else declared
        return declared

    def outdated_forms(self) -> list[str]:
        forms = {
            f"is under {LEGACY_KEY}": self.origin == LEGACY_KEY,
            "has quantization_status: frozen": self._is_frozen,
            "has quant_method: sparseml": self.raw.get("quant_method") == "sparseml",
        }
        return [form for form, is_shown in forms.items() if is_shown]

    def modernized(self) -> Json:
        status = {"quantization_status": "compressed"} if self._is_frozen else {}
        return self.raw | {"quant_method": self.name} | status

    @property
    def _is_frozen(self) -> bool:
        return self.raw.get("quantization_status") == "frozen" and self._settings.format != "dense"

    def transformers_fault(self) -> str | None:
        for format in (self._settings.format, self._sparsity.format):
            if format in ("marlin-24", *BITMASK_FORMATS):
                return (
                    f"transformers 5 has no reader for {format}. It loads random weights in their "
                    "place, or stops with an error about something else."
                )
        return None

    def entry_covers(self, entry: str, name: str) -> bool:
        with suppress(CheckpointError):
            return _Targets([entry]).match([name], "Router") is not None
        return False

    def with_ignored(self, names: Sequence[str]) -> Json:
        """A layer's experts are built alike, so one pattern stands for them: see `_entries`."""
        experts = [found for found in map(_EXPERT.fullmatch, names) if found]
        patterns = merge_layers(_expert_pattern(found["layer"]) for found in experts)
        return super().with_ignored([*(n for n in names if not _EXPERT.fullmatch(n)), *patterns])

    @classmethod
    def stored_as(cls, encoding: Encoding, *, converted: bool) -> Encoding:
        assert encoding.weights
        format = encoding.format
        if converted or format not in cls.formats:
            format = format_for(encoding.weights, encoding.activations)
        return Encoding(format, encoding.weights, encoding.activations)

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        encoding = DENSE
        target = self._targets.match(names, module_class) if module_class != "Router" else None
        if target is not None and self._ignore.match(names, module_class) is None:
            encoding = self._encodings[target]
        return self._with_sparsity(encoding, names, module_class)

    def _with_sparsity(
        self, encoding: Encoding, names: Sequence[str], module_class: ModuleClass
    ) -> Encoding:
        sparsity = self._sparsity
        is_bitmask = sparsity.format in BITMASK_FORMATS
        if not is_bitmask and sparsity.sparsity_structure != "2:4":
            return encoding
        structure: Sparsity = "2:4" if sparsity.sparsity_structure == "2:4" else "unstructured"
        is_target = self._sparse_targets.match(names, module_class) is not None
        if not is_target or self._sparse_ignore.match(names, module_class) is not None:
            if not is_bitmask or sparsity.targets is not None:
                return encoding
            structure = "unstructured"  # with no targets, the 2024 writer compressed every tensor
        format = sparsity.format if is_bitmask else encoding.format
        return replace(encoding, format=format, sparsity=structure)

    def _read_group(self, group: _Group) -> Encoding:
        weights = _read_scheme(group.weights)
        if weights is None:
            return DENSE
        activations = _read_scheme(group.input_activations)
        format = stated = group.format or self._settings.format
        if format == "mxfp8-quantized":
            weights, activations = _microscaled(weights), activations and _microscaled(activations)
        if format in _DECIDED_BY_SCHEME:
            format = format_for(weights, activations)
        if format not in FORMATS:
            self.unsupported = f"the compressed-tensors format {format!r}"
        if group.output_activations:
            self.unsupported = "quantized output activations"
        encoding = Encoding(format, weights, activations)
        if stated == "dense" and format in _READ_UNCOMPRESSED:
            self._uncompressed[encoding] = replace(encoding, format="uncompressed")
        if format == "marlin-24":
            return replace(encoding, sparsity="2:4").with_quirks(*self._marlin_scale_order())
        return encoding

    def _marlin_scale_order(self) -> list[Quirk]:
        """Writers before 0.8.0 left group scales unpermuted. The config's shape dates it."""
        version = (self._settings.version or "").split(".")[:2]
        if self.origin == LEGACY_KEY or version in (["0", "5"], ["0", "6"], ["0", "7"]):
            return [Quirk.PLAIN_SCALE_ORDER]
        has_targets = bool(
            self._settings.sparsity_config and self._settings.sparsity_config.targets
        )
        return [] if self._settings.version or has_targets else [Quirk.UNKNOWN_SCALE_ORDER]

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        counts = Counter(encoding for encoding in linears.values() if encoding.weights)
        groups = {}
        for number, (encoding, _) in enumerate(counts.most_common()):
            if encoding.format not in cls.formats:
                raise UnsupportedError(f"compressed-tensors has no format {encoding.format}")
            names = _entries(linears, {encoding})
            # One scheme may cover the class. Several are named, as loaders rank matches unalike.
            beyond_class = [name for name in names if is_head(name) or "embed" in name]
            targets = ["Linear", *beyond_class] if len(counts) == 1 else _with_fused(names)
            groups[f"group_{number}"] = {
                "targets": targets,
                "weights": write_scheme(encoding.weights),
                "input_activations": write_scheme(encoding.activations),
                "output_activations": None,
                "format": encoding.format,
            }
        formats = {encoding.format for encoding in counts} or {"dense"}
        return {
            "quant_method": cls.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _entries(linears, set(linears.values()) - counts.keys()),
            "kv_cache_scheme": write_scheme(kv_scheme),
        }


def _entries(linears: Mapping[str, Encoding], wanted: Set[Encoding]) -> list[str]:
    """Entries that match the modules with these encodings, and no others.

    A layer's experts share a pattern if they are all alike. That keeps the config small, and
    covers the names that loaders give them, which for Mixtral are not the stored ones.
    """
    members: dict[str | None, list[str]] = defaultdict(list)
    for name in linears:
        expert = _EXPERT.fullmatch(name)
        members[expert["layer"] if expert else None].append(name)
    entries, patterns = [], []
    for layer, names in members.items():
        chosen = [name for name in names if linears[name] in wanted]
        if layer and chosen == names:
            patterns.append(_expert_pattern(layer))
        else:
            entries += chosen
    return entries + merge_layers(patterns)


def _with_fused(names: list[str]) -> list[str]:
    paths = (name.rpartition(".") for name in names)
    fused = (f"{parent}.{FUSED_NAMES[last]}" for parent, _, last in paths if last in FUSED_NAMES)
    return list(dict.fromkeys([*names, *fused]))


def _expert_pattern(layer: str) -> str:
    return f"re:{re.escape(layer)}{_EXPERT_TAIL}$"


def _microscaled(scheme: Scheme) -> Scheme:
    is_grouped_fp8 = (scheme.type, scheme.bits, scheme.strategy) == ("float", 8, "group")
    return replace(scheme, microscaled=is_grouped_fp8)


def format_for(weights: Scheme, activations: Scheme | None) -> str:
    """The format that compressed-tensors saves these schemes in."""
    if weights.type == "int":
        is_w8a8 = activations is not None and weights.bits == 8
        return "int-quantized" if is_w8a8 else "pack-quantized"
    if weights.bits == 4:
        return "nvfp4-pack-quantized" if weights.global_scale else "mxfp4-pack-quantized"
    return "mxfp8-quantized" if weights.microscaled else "float-quantized"


def _read_scheme(arguments: _Arguments | None) -> Scheme | None:
    if arguments is None:
        return None
    size = arguments.group_size
    implied = "tensor" if size is None else "group" if size > 0 else "channel"
    strategy = (arguments.strategy or implied).lower()
    scheme = Scheme(
        "int" if arguments.type.lower() == "int" else "float",
        arguments.num_bits,
        "tensor",
        symmetric=arguments.symmetric,
        dynamic=bool(arguments.dynamic),
    )
    match strategy:
        case "tensor" | "attn_head":
            return replace(scheme, per_head=strategy == "attn_head")
        case "channel":
            return scheme.regrouped("channel")
        case "token":
            return scheme.regrouped("token")
        case "group" | "tensor_group" if size and size > 0:
            scheme = scheme.regrouped("group", size)
            return replace(
                _microscaled(scheme) if arguments.scale_dtype == "torch.uint8" else scheme,
                act_order=arguments.actorder in (True, "group", "dynamic"),
                global_scale=strategy == "tensor_group",
            )
        case "block" if arguments.block_structure:
            block = arguments.block_structure
            sides = block.split("x") if isinstance(block, str) else block
            rows, columns = parse_settings(sides, tuple[BlockSide, BlockSide])
            return scheme.regrouped("block", columns, rows)
        case "group" | "tensor_group" | "block":
            needed = "block_structure" if strategy == "block" else "a positive group_size"
            raise CheckpointError(f"the strategy {strategy!r} needs {needed}")
    raise CheckpointError(f"{strategy!r} is not a quantization strategy")


def write_scheme(scheme: Scheme | None) -> Json | None:
    if scheme is None:
        return None
    arguments: Json = {
        "num_bits": scheme.bits,
        "type": scheme.type,
        "symmetric": scheme.symmetric,
        "strategy": "tensor_group" if scheme.global_scale else scheme.strategy,
        "dynamic": "local" if scheme.dynamic and scheme.global_scale else scheme.dynamic,
    }
    if scheme.per_head:
        arguments["strategy"] = "attn_head"
    if scheme.strategy == "group":
        arguments["group_size"] = scheme.group_size
    if scheme.strategy == "block":
        arguments["block_structure"] = [scheme.block_rows, scheme.group_size]
    if scheme.act_order:
        arguments["actorder"] = "group"
    if scheme.microscaled or (scheme.type, scheme.bits) == ("float", 4):
        arguments["scale_dtype"] = "torch.float8_e4m3fn" if scheme.global_scale else "torch.uint8"
    return arguments
