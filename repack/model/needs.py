"""What a finding asks of `fix`. Rules state needs, and the planner turns them into steps."""

from typing import Literal, get_args

from msgspec import Struct

OutputMethod = Literal["compressed-tensors", "gptq", "awq", "dense"]
OUTPUT_METHODS: tuple[OutputMethod, ...] = get_args(OutputMethod)


class Resave(Struct, frozen=True):
    """Write the checkpoint out as it was read: its files, index, tensor names and sizes."""


class EditJson(Struct, frozen=True):
    """Set or delete one value in a JSON file. The source is then read as if it said so."""

    file: str
    path: tuple[str, ...]
    value: object = None
    delete: bool = False


class CopyFile(Struct, frozen=True):
    """Take a side file from the base model."""

    name: str


class CopyTensors(Struct, frozen=True):
    """Take tensors that are not quantized from the base model."""

    names: tuple[str, ...]


class DropTensors(Struct, frozen=True):
    """Leave out tensors that are known to change nothing."""

    names: tuple[str, ...]


class RecoverConfig(Struct, frozen=True):
    """Rebuild a lost quantization config from a recipe, a side config or the base model."""


class Relabel(Struct, frozen=True):
    """Write a new quantization config that describes the tensors, and no sparsity."""


class Reencode(Struct, frozen=True):
    """Store every module that has a quirk the way its format is written today."""


class Convert(Struct, frozen=True):
    """Store the weights under another quantization method."""

    method: OutputMethod


class Align(Struct, frozen=True):
    """The setting at this dotted path, a width or a number of heads, must be a multiple."""

    key: str
    multiple: int


class SplitHeads(Struct, frozen=True):
    """Attention heads and KV heads must share out among `tp` ranks."""

    tp: int


class Regroup(Struct, frozen=True):
    """Repeat scales so that each covers at most `size` inputs."""

    size: int


class ChannelScales(Struct, frozen=True):
    """Repeat per-tensor scales for each output."""


class MatchFusedParts(Struct, frozen=True):
    """Widen the integer codes and repeat the scales of modules that are fused, until they agree."""


class OrderColumns(Struct, frozen=True):
    """Do without act-order."""


class Densify(Struct, frozen=True):
    """Store these modules as floats, which rounds them."""

    modules: tuple[str, ...]


class DropKvScheme(Struct, frozen=True):
    """Remove the KV-cache scheme and its scales, which loses their calibration."""


Need = (
    Resave
    | EditJson
    | CopyFile
    | CopyTensors
    | DropTensors
    | RecoverConfig
    | Relabel
    | Reencode
    | Convert
    | Align
    | SplitHeads
    | Regroup
    | ChannelScales
    | MatchFusedParts
    | OrderColumns
    | Densify
    | DropKvScheme
)
