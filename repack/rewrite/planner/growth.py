"""The larger sizes that a model can take without a change to what it computes."""

from collections.abc import Iterator
from itertools import islice
from math import gcd, lcm

from repack import wording
from repack.engines.releases import reads_head_dim
from repack.engines.sharding import Count
from repack.engines.target import Target
from repack.errors import CheckpointError
from repack.formats.spec import round_up
from repack.model.architecture import Architecture, Sizes
from repack.model.axes import KV_HEADS, Heads
from repack.model.resize import head_counts, side_maps, with_heads
from repack.model.settings import UntracedError
from repack.model.slots import Blueprint, Slot
from repack.rewrite.planner.source_index import SourceIndex

HEAD_OPTIONS = 12


class DeadEndError(Exception):
    """A need cannot be met without changing what the model computes. The message says why."""


def wider(source_index: SourceIndex, sizes: Sizes, key: str, multiple: int) -> Sizes:
    """`sizes`, with the width at `key` padded to a multiple."""
    architecture = source_index.architecture
    if key not in architecture.model_class.padding:
        raise DeadEndError(
            f"Padding {key} is not known to keep what {architecture.model_type} computes."
        )
    if key in architecture.axes.delta_keys:
        larger = _more_delta_heads(architecture, sizes, key, multiple)
    else:
        larger = {key: round_up(architecture.settings.get(key), multiple)}
    grown = frozenset((dict(sizes) | larger).items())
    if objection := _objection(architecture, grown):
        raise DeadEndError(f"{key} cannot grow to {larger[key]}: {objection}")
    _refuse_unexpected_tensors(source_index, grown)
    return grown


def _more_delta_heads(
    architecture: Architecture, sizes: Sizes, key: str, multiple: int
) -> dict[str, int]:
    """Each key head serves a fixed number of value heads, so both counts grow together."""
    keys_key, values_key = architecture.axes.delta_keys
    heads = architecture.settings.get(keys_key)
    ratio = architecture.settings.get(values_key) // heads
    step = multiple if key == keys_key else multiple // gcd(multiple, ratio)
    if keys_key in dict(sizes):  # keep whatever the last count was a multiple of
        step = lcm(step, dict(sizes)[keys_key])
    return {keys_key: round_up(heads, step), values_key: round_up(heads, step) * ratio}


def head_options(
    source_index: SourceIndex, sizes: Sizes, multiples: tuple[int, int], target: Target
) -> list[Sizes]:
    """`sizes` with more heads, in the few smallest ways that suit TP and these multiples."""
    architecture = source_index.architecture
    model_type, is_exact = architecture.model_type, architecture.model_class.padding
    if architecture.axes.heads_key not in is_exact:
        raise DeadEndError(f"New heads are not known to keep what {model_type} computes.")
    if not reads_head_dim(architecture, target.release):
        raise DeadEndError(
            f"Heads cannot be added: {target.release} does not read head_dim for {model_type}."
        )
    options = list(
        islice(_with_more_heads(architecture, sizes, multiples, target.tp), HEAD_OPTIONS)
    )
    if not options:
        raise DeadEndError(
            f"No number of heads both suits TP {target.tp} and is valid for {model_type}."
        )
    _refuse_unexpected_tensors(source_index, options[0])
    return options


def _with_more_heads(
    architecture: Architecture, sizes: Sizes, multiples: tuple[int, int], tp: int
) -> Iterator[Sizes]:
    source, now, tried = architecture.axes.heads(), architecture.resized(sizes).axes.heads(), 0
    for heads in head_counts(source):
        # The fewest KV heads will do, unless blocks of scales let heads be added only at the end.
        is_appended = heads.heads * source.kv_heads == heads.kv_heads * source.heads
        is_wanted = is_appended or (heads.heads != tried and not architecture.has_latent_attention)
        splits = not heads.heads % tp and Count(KV_HEADS, heads.kv_heads, "copied").suits(tp)
        is_aligned = not any(count % step for count, step in zip(heads, multiples, strict=True))
        if splits and is_aligned and heads > now and is_wanted:
            grown = frozenset((dict(sizes) | with_heads(architecture, heads)).items())
            if not _objection(architecture, grown):
                tried = heads.heads
                yield grown


def _objection(architecture: Architecture, sizes: Sizes) -> str | None:
    """Why a config with these sizes would not describe the padded tensors, if it would not."""
    try:
        resized = architecture.resized(sizes)
        known = {*architecture.config_refusals(), *architecture.model_refusals()}
        for refusal in (*resized.config_refusals(), *resized.model_refusals()):
            if refusal not in known:
                return f"transformers would stop with {refusal!r}."
        for blueprint in architecture.inventory.blueprints:
            if blueprint.shape and not _grows_as_described(blueprint, architecture, sizes):
                return f"{blueprint.spec.name} would not have the shape that the config gives it."
    except (CheckpointError, UntracedError):
        return "transformers is not known to build the model with it."
    return None


def _grows_as_described(blueprint: Blueprint, architecture: Architecture, sizes: Sizes) -> bool:
    slot, resized = Slot(blueprint, blueprint.indices), architecture.resized(sizes)
    maps = side_maps(architecture, sizes, slot)
    shape = tuple(side.length for side in maps) if maps else blueprint.shape
    if resized.slot_like(slot).blueprint.shape != shape:
        return False
    # Heads pair with KV heads by position, so a layer with a count of its own cannot follow.
    before, after = (each.axes.heads(blueprint.layer) for each in (architecture, resized))
    return before == after or _has_only(before, blueprint, architecture)


def _has_only(heads: Heads, blueprint: Blueprint, architecture: Architecture) -> bool:
    placement = blueprint.spec.placement
    is_attention = placement and blueprint.is_text and blueprint.fused_role == "qkv"
    formulas = [part.heads for part in placement.parts] if placement and is_attention else []
    return all(
        not f or architecture.settings.count(f, blueprint.indices) in heads for f in formulas
    )


def _refuse_unexpected_tensors(source_index: SourceIndex, sizes: Sizes) -> None:
    """A tensor of unknown meaning, in a block that grows, could depend on its widths."""
    architecture = source_index.architecture
    slots = (Slot(each, each.indices) for each in architecture.inventory.blueprints if each.shape)
    growing = (slot.blueprint for slot in slots if side_maps(architecture, sizes, slot))
    for block, is_text in sorted({(b.block.rpartition(".")[2], b.is_text) for b in growing}):
        if unexpected := source_index.unexpected_in(block, is_text=is_text):
            names = wording.places(unexpected)
            raise DeadEndError(
                f"The {block} blocks cannot be widened: repack does not know {names}."
            )
