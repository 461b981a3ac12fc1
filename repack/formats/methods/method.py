"""What a quantization config declares, whichever library wrote it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

import msgspec

from repack import limits
from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError
from repack.formats.spec import DENSE, Encoding, Scheme

KEY = "quantization_config"
LEGACY_KEY = "compression_config"

ModuleClass = Literal["Linear", "Head", "Embedding", "Router"]
"""What a module is to a quantizer. A `Router` is one that is not built as a linear layer."""

Bits = Annotated[int, msgspec.Meta(ge=1, le=32)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=limits.WIDTH)]
BlockSide = Annotated[int, msgspec.Meta(ge=1, le=limits.WIDTH)]
Settings = TypeVar("Settings")


class Method:
    """A parsed quantization config. This base class stands for a model that has none."""

    name: ClassVar[str] = "dense"
    formats: ClassVar[tuple[str, ...]] = ()
    """The formats that the method writes, in order of preference."""

    skips_float_modules: ClassVar[bool] = False
    """Current loaders leave a module unquantized if it is stored as a float, listed or not."""

    lasting_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that `describe` cannot know, and that stay true when modules are reshaped."""

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        self.raw = raw
        self.origin = origin
        """The key of config.json, or the side file, that `raw` came from."""

        self.kv_scheme: Scheme | None = None
        self.attention_groups: Json = {}
        """Config groups that quantize activations and no weights, such as attention's queries."""

        self.unsupported: str | None = None
        """A setting that repack does not model, as a noun phrase."""

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        """What the config declares for the module that has these spellings of its name."""
        return DENSE

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        """A config for these modules. Raises UnsupportedError if the method cannot state them."""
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
