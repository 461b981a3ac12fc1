"""The sizes that tensor parallelism cannot share out, whichever way they are quantized."""

from collections import defaultdict
from collections.abc import Iterator

from repack.engines.layers import Layer
from repack.engines.problem import REFUSED, Problem
from repack.engines.sharding import VOCABULARY_STEP, Count, Cut, counts_of, cut_matrix
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.axes import COUNT
from repack.model.model import Model
from repack.model.needs import Align, SplitHeads
from repack.model.slots import TOWER

_WIDTHS = {
    "experts": "Each expert's width",
    "embedding": "The padded vocabulary",
    "head": "The padded vocabulary",
    TOWER: "The width of a tower's layer",
}


def uneven_cuts(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    architecture, tp = model.architecture, target.tp
    if tp == 1 or architecture is None:
        return
    counts: dict[Count, list[str]] = defaultdict(list)
    counts |= {count: [] for count in _attention_heads(architecture) if not count.suits(tp)}
    whole_towers = _has_whole_tower(architecture, tp)
    for layer in layers:
        own = {count: None for each in layer.blueprints for count in counts_of(each, architecture)}
        unsuited = [count for count in own if not count.suits(tp)]
        for count in unsuited:
            counts[count] += layer.names
        if not unsuited and not (layer.role == TOWER and whole_towers):
            yield from _uneven_widths(layer, architecture, target)

    axes = architecture.axes
    heads = [count for count in counts if axes.counts_heads(count.key)]
    if heads:
        modules = tuple(dict.fromkeys(name for count in heads for name in counts[count]))
        message = _describe_heads(min(heads, key=lambda c: c.key != axes.heads_key), target)
        yield Problem(REFUSED, message, modules, code="head-split", cures=(SplitHeads(tp),))
    for count in (count for count in counts if count not in heads):
        yield _uneven_count(count, counts[count], tp)


def _attention_heads(architecture: Architecture) -> Iterator[Count]:
    """The engine asks about these before it builds a layer, and no tower's shapes show them."""
    sharing = architecture.model_class.sharing
    for key in (architecture.axes.heads_key, *filter(_is_tower, sharing)):
        if COUNT.search(key) and type(value := architecture.settings.get(key)) is int and value:
            yield Count(key, value, sharing.get(key, "divided"))


def _has_whole_tower(architecture: Architecture, tp: int) -> bool:
    """A tower whose heads do not share out is refused for that, or else kept on every rank."""
    return any(_is_tower(c.key) and c.value % tp for c in _attention_heads(architecture))


def _is_tower(key: str) -> bool:
    return key.rpartition(".")[0] not in ("", "text_config")


def _uneven_widths(layer: Layer, architecture: Architecture, target: Target) -> Iterator[Problem]:
    shards = (cut_matrix(blueprint, architecture, target) for blueprint in layer.cut_blueprints)
    cuts = (cut for shard in shards for cut in (shard.inputs, *shard.outputs))
    if cut := next((cut for cut in cuts if cut.whole % cut.ranks), None):
        error = "an AssertionError" if layer.role == "experts" else _not_divisible(cut)
        message = (
            f"{_describe_width(layer.role, cut)}, {cut.whole}, does not share out among "
            f"{cut.ranks} ranks. The engine stops with {error}."
        )
        step = VOCABULARY_STEP if layer.role in ("embedding", "head") else 1
        code = "tower-split" if layer.role == TOWER else "width-split"
        yield Problem(REFUSED, message, layer.names, code=code, cures=cut.padding(step))


def _describe_width(role: str, cut: Cut) -> str:
    if role.startswith("shared_"):
        return "The shared experts' width"
    is_mlp = cut.axis.key is not None and cut.axis.kind == "width"
    return _WIDTHS.get(role, "The MLP's width" if is_mlp else f"The width of {role}")


def _describe_heads(count: Count, target: Target) -> str:
    tp = target.tp
    if count.sharing == "divided":
        error = (
            f"Total number of attention heads ({count.value}) must be divisible by tensor "
            f"parallel size ({tp})"
        )
        outcome = target.release.stops_with(vllm=error)
        return f"The {count.value} attention heads do not share out among {tp} ranks. {outcome}"
    return (
        f"The {count.value} KV heads can neither be shared out among {tp} ranks nor copied "
        "evenly to them. The engine stops with an AssertionError."
    )


def _uneven_count(count: Count, modules: list[str], tp: int) -> Problem:
    if count.sharing == "at least":
        return next(too_few_experts(count.value, tp))
    message = (
        f"{count.key or 'A number of heads'} is {count.value}, which does not share out among {tp} "
        "ranks. The engine stops while building the model."
    )
    code = "tower-split" if _is_tower(count.key) else "head-split"
    cures = (Align(count.key, tp),) if count.key else ()
    return Problem(REFUSED, message, modules, code=code, cures=cures)


def too_few_experts(experts: int, tp: int) -> Iterator[Problem]:
    if 0 < experts < tp:
        error = f"Tensor parallel size {tp} is greater than the number of experts {experts}"
        yield Problem(REFUSED, f'The engine stops with "{error}".', code="width-split")


def _not_divisible(cut: Cut) -> str:
    return f'"{cut.whole} is not divisible by {cut.ranks}"'
