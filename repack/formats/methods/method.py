"""What a quantization config declares, whichever library wrote it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from repack import limits
from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.format import Parts
from repack.formats.spec import DENSE, Encoding, Scheme

KEY = "quantization_config"
LEGACY_KEY = "compression_config"
FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
"""What engines call the layer that they join a module into, and may ask a config about."""

ModuleClass = Literal["Linear", "Head", "Embedding", "Router"]
"""What a module is to a quantizer. A `Router` is one that is not built as a linear layer."""

Bits = Annotated[int, msgspec.Meta(ge=1, le=32)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=limits.WIDTH)]
BlockSide = Annotated[int, msgspec.Meta(ge=1, le=limits.WIDTH)]
Settings = TypeVar("Settings")


class KeyNames(NamedTuple):
    """What a method's config calls each setting, for messages."""

    bits: str = "bits"
    group_size: str = "group_size"
    block: str = "block_structure"
    strategy: str = "strategy"


class Rotation(NamedTuple):
    """A matrix of ±1 that multiplies a module's inputs or outputs as it runs.

    It is divided by the root of its size. Modules share one matrix for each name and size, and
    only the first of them stores it.
    """

    name: str
    location: str
    """`input` or `output`, or a place that belongs to no linear layer, such as `k_cache`."""

    type: str
    size: int | None
    """The side of the block that repeats along the diagonal. None is the module's whole side."""

    inverse: bool

    @property
    def suffix(self) -> str:
        """What follows the module's name in the matrix's."""
        return f"{self.name}_{self.location}.weight"


class Method:
    """A parsed quantization config. This base class stands for a model that has none.

    Code outside `formats` asks a method for its traits, and does not branch on its name.
    """

    all: ClassVar[list[type["Method"]]] = []

    name: ClassVar[str] = "dense"
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other values of `quant_method` that mean it."""

    telltale_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that give it away in an old config, which has no `quant_method`."""

    precedence: ClassVar[int] = 5
    """Of the methods that fit a config or a set of formats, the lowest is taken."""

    formats: ClassVar[tuple[str, ...]] = ()
    """The formats that the method writes, in order of preference."""

    side_files: ClassVar[tuple[str, ...]] = ()
    """The files in which producers repeat the config, or keep it instead of in config.json."""

    required_keys: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The settings that loaders have no default for, each with its spellings."""

    ignore_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that list the modules which stay floats."""

    module_list_key: ClassVar[str] = ""
    """The key of a list that, if it has entries, stops loaders from skipping float modules."""

    literal_ignore_key: ClassVar[str] = ""
    """The key of an ignore list that transformers matches by whole names."""

    transformers_needs: ClassVar[tuple[str, ...]] = ()
    """The packages without which transformers does not load it."""

    lasting_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that `describe` cannot know, and that stay true when modules are reshaped."""

    key_names: ClassVar[KeyNames] = KeyNames()
    asymmetric_setting: ClassVar[Json] = {}
    """What says that weights have zero points, if one setting does."""

    act_order_setting: ClassVar[Json] = {}
    skips_float_modules: ClassVar[bool] = False
    """Current loaders leave a module unquantized if it is stored as a float, listed or not."""

    has_one_scheme: ClassVar[bool] = False
    """It cannot give modules different widths or group sizes."""

    has_channel_scales: ClassVar[bool] = True
    """Its config can state a scale for each output."""

    def __init_subclass__(cls) -> None:
        Method.all.append(cls)

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        self.raw = raw
        self.origin = origin
        """The key of config.json, or the side file, that `raw` came from."""

        self.default = DENSE
        """What a module gets unless the config says otherwise, if the method has such a thing."""

        self.layout: str | None = None
        """What the config calls the order of its codes, for a method that has several."""

        self.algorithm = ""
        """The name that stands for the whole scheme, for a method that has such names."""

        self.config_groups: Json = {}
        """The schemes that the compressed-tensors library parses, as they are written."""

        self.kv_scheme: Scheme | None = None
        self.cache_settings: list[Json] = []
        """The entries of the modules that fill the KV cache, as they are written."""

        self.attention_groups: Json = {}
        """Config groups that quantize activations and no weights, such as attention's queries."""

        self.contested_targets: list[str] = []
        """Targets that the config lists with several schemes. Loaders keep the last."""

        self.overruled: list[Encoding] = []
        """The schemes that lose those targets."""

        self.side_format: str | None = None
        """The layout that the side file states, if config.json states another or none."""

        self.is_rotated = False
        """The weights are in another basis than the base model's, and cannot be compared to its."""

        self.rotations: list[Rotation] = []
        """The rotations that are applied at run time. The others are part of the weights."""

        self.unsupported: str | None = None
        """A setting that repack does not model, as a noun phrase."""

    def read_context(self, checkpoint: Checkpoint) -> None:
        """Learn what the config leaves to the model's config, a side file or the tensors' names."""

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        """What the config declares for the module that has these spellings of its name."""
        return DENSE

    def settle(self, declared: Encoding, parts: Parts) -> Encoding:
        """What loaders make of `declared` once they see the module's tensors."""
        is_float = self.skips_float_modules and "weight" in parts and "qweight" not in parts
        return DENSE if is_float else declared

    def settings_of(self, name: str) -> Json:
        """The entry that holds for a module, as it is written, if modules have their own."""
        return {}

    def outdated_forms(self) -> list[str]:
        """What marks the config as of a form that transformers no longer reads, as predicates."""
        return []

    def modernized(self) -> Json:
        return self.raw

    def transformers_fault(self) -> str | None:
        """A sentence on how transformers misreads such weights, if it does."""
        return None

    def rotations_of(self, names: Sequence[str], module_class: ModuleClass) -> list[Rotation]:
        return []

    def is_rotation_matrix(self, tensor: str) -> bool:
        return any(tensor.endswith(f".{rotation.suffix}") for rotation in self.rotations)

    @property
    def missing_keys(self) -> list[str]:
        return [keys[0] for keys in self.required_keys if self.raw.keys().isdisjoint(keys)]

    @property
    def ignore_lists(self) -> dict[str, list[str]]:
        """The lists of modules that stay floats, by their keys in `raw`."""
        return {key: self.raw[key] for key in self.ignore_keys if self.raw.get(key)}

    def entry_covers(self, entry: str, name: str) -> bool:
        """Whether an entry of an ignore list means this module."""
        return entry == name

    def with_ignored(self, names: Sequence[str]) -> Json:
        """The top-level settings that also leave these modules as floats, if any can."""
        lists = self.ignore_lists or {key: [] for key in self.ignore_keys}
        return self._with_lists({key: [*entries, *names] for key, entries in lists.items()})

    def without_ignored(self, names: Collection[str]) -> Json:
        """The top-level settings without the entries that cover these modules, if any do."""
        changed = {}
        for key, entries in self.ignore_lists.items():
            kept = [e for e in entries if not any(self.entry_covers(e, name) for name in names)]
            if kept != entries:
                changed[key] = kept
        return self._with_lists(changed) if changed else {}

    def _with_lists(self, lists: Json) -> Json:
        return lists

    def zero_version_setting(self, version: int) -> Json:
        """The top-level settings that say which version of GPTQ's zero points is stored."""
        return {}

    def side_file_contents(self) -> dict[str, Json]:
        """The side files that have to go with this config, for loaders that read only those."""
        return {}

    def served_activations(self, encoding: Encoding) -> Scheme | None:
        """How engines quantize the inputs of such a module, though the config does not say so."""
        return None

    @classmethod
    def stored_as(cls, encoding: Encoding, *, converted: bool) -> Encoding:
        """How the method writes these schemes. Unless `converted`, a format of its own stays."""
        format = encoding.format if encoding.format in cls.formats else cls.formats[0]
        return replace(encoding, format=format, sparsity=None, quirks=frozenset())

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        """A config for these modules. Raises UnsupportedError if the method cannot state them."""
        if cls is not Method:
            raise UnsupportedError(f"repack does not write {cls.name} configs")
        return {}


def parse_settings(raw: object, schema: type[Settings]) -> Settings:
    try:
        return msgspec.convert(raw, schema, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise CheckpointError(str(error).replace("`$.", "`")) from None


def integer_scheme(bits: int, group_size: int, *, symmetric: bool, act_order: bool) -> Scheme:
    """The scheme of a config in which a group size of -1 means one group."""
    if group_size == 0:
        raise CheckpointError("group_size must be positive, or -1 for one group")
    if group_size < 0:
        return Scheme("int", bits, "channel", symmetric=symmetric)
    return Scheme("int", bits, "group", group_size, symmetric=symmetric, act_order=act_order)


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] == "lm_head"
