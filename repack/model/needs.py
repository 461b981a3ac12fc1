"""What a finding asks of `fix`. Rules state needs, and the planner turns them into steps."""

from dataclasses import dataclass
from typing import Literal, get_args

OutputMethod = Literal["compressed-tensors", "gptq", "awq", "dense"]
OUTPUT_METHODS: tuple[OutputMethod, ...] = get_args(OutputMethod)


@dataclass(frozen=True)
class Resave:
    """Write the checkpoint out as it was read: its files, index, tensor names and sizes."""


@dataclass(frozen=True)
class EditJson:
    """Set or delete one value in a JSON file. The source is then read as if it said so."""

    file: str
    path: tuple[str, ...]
    value: object = None
    delete: bool = False


@dataclass(frozen=True)
class CopyFile:
    """Take a side file from the base model."""

    name: str


@dataclass(frozen=True)
class CopyTensors:
    """Take tensors that are not quantized from the base model."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class DropTensors:
    """Leave out tensors that are known to change nothing."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class RecoverConfig:
    """Rebuild a lost quantization config from a recipe, a side config or the base model."""


@dataclass(frozen=True)
class Relabel:
    """Write a new quantization config that describes the tensors, and no sparsity."""


@dataclass(frozen=True)
class Reencode:
    """Store every module that has a quirk the way its format is written today."""


@dataclass(frozen=True)
class Convert:
    """Store the weights under another quantization method."""

    method: OutputMethod


@dataclass(frozen=True)
class Align:
    """The setting at this dotted path, a width or a number of heads, must be a multiple."""

    key: str
    multiple: int


@dataclass(frozen=True)
class SplitHeads:
    """Attention heads and KV heads must share out among `tp` ranks."""

    tp: int


@dataclass(frozen=True)
class Regroup:
    """Repeat scales so that each covers at most `size` inputs."""

    size: int


@dataclass(frozen=True)
class ChannelScales:
    """Repeat per-tensor scales for each output."""


@dataclass(frozen=True)
class MatchFusedParts:
    """Widen the integer codes and repeat the scales of modules that are fused, until they agree."""


@dataclass(frozen=True)
class OrderColumns:
    """Do without act-order."""


@dataclass(frozen=True)
class Densify:
    """Store these modules as floats, which rounds them."""

    modules: tuple[str, ...]


@dataclass(frozen=True)
class DropKvScheme:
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
