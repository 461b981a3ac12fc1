"""The decisions that make up a plan, and the ways to change them that meet a need."""

from dataclasses import dataclass, replace
from math import gcd, lcm

from repack.engines.target import Target
from repack.model import needs
from repack.model.architecture import Sizes
from repack.rewrite.planner.growth import head_options, wider
from repack.rewrite.planner.source_index import SourceIndex


@dataclass(frozen=True)
class Choices:
    method: str
    sizes: Sizes = frozenset()
    """The settings that grow."""

    converted: bool = False
    """Every module takes the method's usual format, even if the source has the same method."""

    relabelled: bool = False
    group_size: int = 0
    """The most inputs that one scale may cover, or 0 to keep the groups."""

    channel_scales: bool = False
    ordered: bool = False
    matches_fused: bool = False
    states_activations: bool = False
    """The config spells out the method's `served_activations`."""

    dense: frozenset[str] = frozenset()
    """The kinds of module to store as floats."""

    without_kv_scheme: bool = False
    multiples: frozenset[tuple[str, int]] = frozenset()
    """Every alignment asked for so far, so that a later one does not undo it."""

    @property
    def is_all_dense(self) -> bool:
        return self.converted and self.method == "dense"

    @property
    def drops_kv_scheme(self) -> bool:
        return self.without_kv_scheme or self.is_all_dense

    @property
    def orders_columns(self) -> bool:
        return self.ordered and not self.is_all_dense

    def multiple_of(self, key: str) -> int:
        return lcm(*(multiple for each, multiple in self.multiples if each == key))


def apply_need(
    need: needs.Need, choices: Choices, source_index: SourceIndex, target: Target
) -> list[Choices]:
    """The ways to meet `need`, from `choices`. Raises DeadEndError if there is none."""
    match need:
        case needs.Convert(method):
            return [replace(choices, method=method, converted=True)]
        case needs.Relabel() | needs.Reencode():
            return [replace(choices, relabelled=True)]
        case needs.Regroup(size):
            return [replace(choices, group_size=gcd(size, choices.group_size))]
        case needs.ChannelScales():
            return [replace(choices, channel_scales=True)]
        case needs.MatchFusedParts():
            return [replace(choices, matches_fused=True)]
        case needs.OrderColumns():
            return [replace(choices, ordered=True)]
        case needs.Densify(modules):
            return [replace(choices, dense=choices.dense | (source_index.kinds.keys() & modules))]
        case needs.DropKvScheme():
            return [replace(choices, without_kv_scheme=True)]
        case needs.SplitHeads(tp):
            return _more_heads(choices, source_index, target, tp)
        case needs.Align(key, multiple):
            aligned = replace(choices, multiples=choices.multiples | {(key, multiple)})
            if source_index.architecture.axes.counts_heads(key):
                return _more_heads(aligned, source_index, target, target.tp)
            sizes = wider(source_index, choices.sizes, key, aligned.multiple_of(key))
            return [replace(aligned, sizes=sizes)]
    return [choices]


def _more_heads(
    choices: Choices, source_index: SourceIndex, target: Target, tp: int
) -> list[Choices]:
    axes = source_index.architecture.axes
    multiples = choices.multiple_of(axes.heads_key), choices.multiple_of(axes.kv_heads_key)
    options = head_options(source_index, choices.sizes, multiples, replace(target, tp=tp))
    return [replace(choices, sizes=sizes) for sizes in options]
