"""The decisions that make up a plan, and the ways to change them that meet a need."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import gcd, lcm

from repack import wording
from repack.engines.releases import reads_head_dim
from repack.engines.target import Target
from repack.formats.spec import round_up
from repack.model import needs
from repack.model.architecture import Architecture
from repack.model.geometry import Axis, Geometry
from repack.rewrite.survey import Survey
from repack.rewrite.transforms.resize import HEAD_AXES, head_counts
from repack.rewrite.transforms.tower import tower_width

HEAD_OPTIONS = 8


class DeadEndError(Exception):
    """A need cannot be met without changing what the model computes. The message says why."""


@dataclass(frozen=True)
class Choices:
    method: str
    geometry: Geometry
    converted: bool = False
    """Every module takes the method's usual format, even if the source has the same method."""

    relabelled: bool = False
    group_size: int = 0
    """The most inputs that one scale may cover, or 0 to keep the groups."""

    channel_scales: bool = False
    ordered: bool = False
    matches_fused: bool = False
    dense: frozenset[str] = frozenset()
    """The kinds of module to store as floats."""

    without_kv_scheme: bool = False
    tower_width: int = 0
    """The width of the vision tower's MLPs, or 0 to keep it."""

    multiples: frozenset[tuple[Axis, int]] = frozenset()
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

    def multiple_of(self, *axes: Axis) -> int:
        return lcm(*(multiple for axis, multiple in self.multiples if axis in axes))


def meet(need: needs.Need, choices: Choices, survey: Survey, target: Target) -> list[Choices]:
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
            return [replace(choices, dense=choices.dense | (survey.kinds.keys() & modules))]
        case needs.DropKvScheme():
            return [replace(choices, without_kv_scheme=True)]
        case needs.AlignTower(multiple):
            width = choices.tower_width or tower_width(survey.model.config)
            return [replace(choices, tower_width=round_up(width, multiple))]
        case needs.SplitHeads(tp):
            return _more_heads(choices, survey, target, tp)
        case needs.Align(axis, multiple):
            aligned = replace(choices, multiples=choices.multiples | {(axis, multiple)})
            if axis in HEAD_AXES:
                return _more_heads(aligned, survey, target, target.tp)
            return [_wider(aligned, survey, axis)]
    return [choices]


def _wider(choices: Choices, survey: Survey, axis: Axis) -> Choices:
    if axis not in ("mlp", "expert", "shared"):
        raise DeadEndError(f"Padding the {axis} size would change what the model computes.")
    experts, source = survey.architecture.family.experts, survey.architecture.geometry
    _refuse_strangers(survey, experts.block if experts else "mlp")
    mlp, expert, shared = (choices.multiple_of(axis) for axis in ("mlp", "expert", "shared"))
    if experts and experts.width_key == "intermediate_size":
        mlp = expert = lcm(mlp, expert)
    shared_count = 0
    if experts and experts.shared == "shared_experts" and source.shared:
        shared_count = source.shared // source.expert  # one key sets both widths
        expert = lcm(expert, shared // gcd(shared, shared_count))
    expert_width = round_up(source.expert, expert)
    geometry = replace(
        choices.geometry,
        mlp=round_up(source.mlp, mlp),
        expert=expert_width,
        shared=shared_count * expert_width or round_up(source.shared, shared),
    )
    return replace(choices, geometry=geometry)


def _more_heads(choices: Choices, survey: Survey, target: Target, tp: int) -> list[Choices]:
    architecture = survey.architecture
    if architecture.family.qk_norm == "across heads":
        raise DeadEndError("New heads would change the q and k norms, which span all heads.")
    if not (architecture.family.reads_head_dim and reads_head_dim(architecture, target.release)):
        reader = "transformers" if not architecture.family.reads_head_dim else "this vLLM release"
        verb = "does not read" if architecture.listed else "is not known to read"
        raise DeadEndError(
            f"Heads cannot be added: {reader} {verb} head_dim for {architecture.model_type}."
        )
    _refuse_strangers(survey, "self_attn")
    if not (options := list(islice(_head_options(choices, architecture, tp), HEAD_OPTIONS))):
        raise DeadEndError(
            f"No number of heads both suits TP {tp} and is valid for {architecture.model_type}."
        )
    return [replace(choices, geometry=geometry) for geometry in options]


def _head_options(choices: Choices, architecture: Architecture, tp: int) -> Iterator[Geometry]:
    source, must_divide = architecture.geometry, architecture.family.heads_divide_hidden
    now, head_dim = choices.geometry, source.head_dim
    query, kv = choices.multiple_of("query", "attended"), choices.multiple_of("kv")
    taken = 0
    for heads, kv_heads in head_counts(source):
        splits = heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)
        aligned = heads * head_dim % query == kv_heads * head_dim % kv == 0
        is_larger = (heads, kv_heads) > (now.heads, now.kv_heads)
        is_valid = not must_divide or source.hidden % heads == 0
        if splits and aligned and is_larger and is_valid and heads != taken:
            taken = heads  # for each number of heads, the fewest KV heads will do
            yield replace(now, heads=heads, kv_heads=kv_heads)


def _refuse_strangers(survey: Survey, block: str) -> None:
    if strangers := survey.strangers(block):
        names = wording.places(strangers)
        raise DeadEndError(f"The {block} blocks cannot be widened: repack does not know {names}.")
