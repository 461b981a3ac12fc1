"""What transformers and vLLM make of each architecture, as `make architectures` recorded it.

A formula is a Python expression over the settings `c`, their JSON `raw`, and the loop variables
`i`, `j` and `k`. Those stand in names too, as in `model.layers.{i}.mlp.experts.{e}.down_proj`,
where `e` counts experts.
"""

from pathlib import Path
from typing import Literal

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.model.tables import GeneratedTable

RECORDED_CAPABILITIES = (75, 80, 90, 100, 120)
TOWER_ALIGNMENT = 64
TOWER_WIDTHS = ("vision_config.hidden_size", "vision_config.intermediate_size")

Scope = tuple[tuple[str, str], ...]
"""Loops, each a variable and a formula for its count, and conditions, which have no variable."""

Fate = Literal["loaded", "skipped", "refused", "unseen"]
"""What vLLM did with a tensor. `unseen` means that no config that it built has one."""

Split = Literal["whole", "outputs", "inputs", "vocabulary", "experts"]
Sharing = Literal["divided", "copied", "single", "at least", "any"]
"""What TP asks of a count: to divide it; that, or to be a multiple of it; that, or for it to be 1;
not to exceed it; or nothing, as whatever does not share out is kept whole."""

Padding = Literal["width", "interleaved", "heads", "delta heads"]
"""How a setting grows. A delta net's key heads and value heads keep their ratio."""


class UnlistedError(UnsupportedError):
    """The table has no entry for the model type, though transformers may have a class."""


class Record(msgspec.Struct, omit_defaults=True, frozen=True):
    pass


class Refusal(Record, frozen=True):
    """A `raise` in one of transformers' classes."""

    scope: Scope
    message: str


class SubConfig(Record, frozen=True):
    model_type: str
    is_free: bool = False
    """The config may name another `model_type`."""

    is_optional: bool = False
    is_flat: bool = False
    """If it is left out, its keys are read from the top level."""

    defaults: Json = {}
    renamed_types: dict[str, str] = {}


class ConfigFormulas(Record, frozen=True):
    model_type: str
    settings: dict[str, str]
    aliases: dict[str, str] = {}
    sub_configs: dict[str, SubConfig] = {}
    refusals: list[Refusal] = []


class OutputPart(Record, frozen=True):
    """A stretch of a matrix's outputs that vLLM shares out by itself."""

    size: str
    heads: str = ""
    """The formula for its number of attention heads, if ranks take whole ones."""

    sharing: Sharing = "divided"


class Placement(Record, frozen=True):
    """The layer of vLLM's that a matrix is loaded into."""

    layer: str
    split: Split = "whole"
    parts: tuple[OutputPart, ...] = ()
    members: tuple[str, ...] = ()
    """The last names of the modules that vLLM asks the quantization config about."""

    quantizes: bool = True
    needs_aligned_tower: bool = False
    """It does so only if the vision tower's widths are multiples of `TOWER_ALIGNMENT`."""


class TensorSpec(Record, frozen=True, cache_hash=True):
    name: str
    """For a matrix, the name of its module."""

    shape: tuple[str, ...] | None
    kind: Literal["Linear", "Conv1D", "Embedding", "Head", "Router"] | None = None
    """None for a tensor that is no matrix."""

    experts: str = ""
    fate: Fate = "unseen"
    placement: Placement | None = None
    ignorable: bool = True
    """vLLM knows its layer by this name, in compressed-tensors' ignore list and targets."""

    loads_either_way: bool = False
    """vLLM takes this stack upright or transposed. Otherwise it wants what `kind` says."""

    holds: Literal["floats", "factors", "integers"] = "floats"
    """Factors, such as most norms' weights, are floats that training starts at one."""


class Group(Record, frozen=True):
    """A tensor, or a layer's experts, in each form that it is saved in. vLLM's own comes first."""

    scope: Scope
    forms: tuple[tuple[TensorSpec, ...], ...]
    is_tied: bool = False
    """It repeats another tensor, and so need not be stored. A head goes by the config instead."""

    @property
    def name(self) -> str:
        return self.forms[0][0].name


class ModelClass(Record, frozen=True):
    model_type: str
    classes: list[str]
    """The names in `architectures` that stand for it."""

    groups: list[Group]
    sub_types: dict[str, str] = {}
    """The model type of each sub-config that `groups` holds for."""

    text_prefixes: list[str] = []
    """The ways to spell the text model's prefix."""

    refusals: list[Refusal] = []
    is_native: bool = True
    """vLLM has a class of its own for it, and does not build transformers'."""

    has_own_config: bool = False
    """vLLM reads the config with a class of its own."""

    failure: str = ""
    """Why vLLM could not build it, in which case nothing below is known."""

    is_refused: bool = False
    """The failure holds for the class, whatever its config."""

    ties: Literal["", "config", "text_config"] = "config"
    """Whose `tie_word_embeddings` vLLM heeds, if anyone's."""

    required_keys: list[str] = []
    """Keys of the text config that vLLM needs, and that transformers neither needs nor writes."""

    sharing: dict[str, Sharing] = {}
    gpu_refusals: dict[int, str] = {}
    """vLLM's error on each compute capability that cannot run it."""

    ignored_keys: list[str] = []
    """Settings that shape tensors in transformers, and that vLLM does not read."""

    unexpected: dict[str, Fate] = {}
    """What vLLM does with a tensor that has no place: `other`, `bias`, `draft` or `mtp`."""

    ignored_tensors: list[str] = []
    """Patterns for what old checkpoints have, and loaders drop."""

    padding: dict[str, Padding] = {}
    """The settings that can grow, by adding zeros, without a change to the logits."""

    @property
    def transposes_stacks(self) -> bool:
        """Whether its experts are stacked as `[experts, inputs, outputs]`."""
        firsts = (form[0] for group in self.groups for form in group.forms)
        return any(spec.experts and spec.kind == "Conv1D" for spec in firsts)


CONFIG_FORMULAS = GeneratedTable(
    Path(__file__).with_name("config_formulas.json.gz"), ConfigFormulas
)
MODEL_CLASSES = GeneratedTable(Path(__file__).with_name("architectures.json.gz"), list[ModelClass])
"""By model type: one entry for each set of sub-config types that was recorded."""
