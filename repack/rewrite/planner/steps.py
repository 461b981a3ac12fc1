"""A draft in words: each thing that it does, and whether that is exact."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from repack import wording
from repack.formats.reading import FORMATS
from repack.formats.spec import Quirk, WeightSpec
from repack.model.slots import TOWER
from repack.rewrite.planner.draft import Draft
from repack.rewrite.planner.source_index import count_modules

_BLOCKS = {
    "expert_down": "each expert",
    "shared_down": "the shared expert",
    TOWER: "the vision tower's MLPs",
}


class Step(NamedTuple):
    kind: Literal["exact", "repair", "lossy"]
    text: str


def steps_of(draft: Draft) -> list[Step]:
    exact = [Step("exact", text) for text in (*_sizes(draft), *_layouts(draft))]
    return (
        exact + [Step("repair", text) for text in _by_change(draft, _stating)] + lossy_steps(draft)
    )


def _stating(before: WeightSpec, after: WeightSpec) -> str | None:
    if (stated := after.encoding.activations) and not before.encoding.activations:
        return f"State activations ({stated}) for {{}}, as vLLM quantizes them for the source too"
    return None


def lossy_steps(draft: Draft) -> list[Step]:
    source_index, choices = draft.source_index, draft.choices

    def rounding(before: WeightSpec, after: WeightSpec) -> str | None:
        old, new = before.encoding, after.encoding
        if old.weights and not new.weights:
            dropped = ", and drop their activation quantization" if old.activations else ""
            return f"Round {{}} to {after.dtype}{dropped}"
        if old.activations and old.weights and new.weights and _block(before) != _block(after):
            return f"Split the blocks of {{}} to {_block(after)}, which regroups activations too"
        return None

    texts = list(_by_change(draft, rounding))
    if choices.orders_columns and source_index.unfoldable:
        modules = wording.count(len(source_index.unfoldable), "module")
        texts.append(f"Round {modules}, whose act-order cannot be folded, to ordered 8-bit groups")
    if choices.drops_kv_scheme and source_index.quantizes_attention:
        texts.append("Drop the KV-cache scheme and its scales")
    return [Step("lossy", text) for text in texts]


def _sizes(draft: Draft) -> Iterator[str]:
    source = draft.source_index.architecture
    resized = source.resized(draft.choices.sizes)
    widths: dict[tuple[str, int, int], None] = {}
    for slot in (module.slot for module, *_ in draft.source_index.kinds.values() if module.slot):
        old, new = (each.blueprint.matrix[1] for each in (slot, resized.slot_like(slot)))
        inputs = source.layout(slot).sides[1][0]
        if old != new and inputs.kind == "width" and inputs.key not in source.axes.delta_keys:
            widths[_BLOCKS.get(slot.role, "the MLP"), old, new] = None
    for what, old, new in widths:
        yield f"Pad {what} with zeros, from {old} to {new} channels"
    for key in source.axes.delta_keys[1:]:
        if (old := source.settings.get(key)) != (new := resized.settings.get(key)):
            yield f"Add zero heads to the linear attention, from {old} to {new} value heads"
    before, after = source.axes.heads(), resized.axes.heads()
    if before.heads != after.heads:
        yield f"Add zero heads inside the KV groups, from {before.heads} to {after.heads} heads"
    if before.kv_heads != after.kv_heads and not source.has_latent_attention:
        yield f"Add copied or zero KV heads, from {before.kv_heads} to {after.kv_heads}"


def _layouts(draft: Draft) -> Iterator[str]:
    def conversion(before: WeightSpec, after: WeightSpec) -> str | None:
        old, new = before.encoding, after.encoding
        if old.weights and not new.weights:
            return None
        if old.format != new.format:
            zeros = ", zeros included" if old.sparsity else ""
            return f"Store {{}} as {new.format} instead of {old.format}{zeros}"
        if quirks := sorted(old.quirks - new.quirks - {Quirk.DIVIDING_SCALES}):
            return f"Store {{}} anew, as they had {wording.listing(quirks)}"
        return None

    def reciprocal(before: WeightSpec, after: WeightSpec) -> str | None:
        if not after.encoding.weights:
            return None
        if Quirk.DIVIDING_SCALES in before.encoding.quirks:
            return "Replace the scales of {}, which divide, by float32 reciprocals"
        old, new = (FORMATS[spec.encoding.format] for spec in (before, after))
        if old.global_scales_multiply != new.global_scales_multiply:
            return (
                "Replace the global scales of {} by float32 reciprocals. That rounds them once, "
                "which moves weights by about 1 part in 10 million"
            )
        return None

    def widening(before: WeightSpec, after: WeightSpec) -> str | None:
        old, new = before.encoding.weights, after.encoding.weights
        if draft.choices.matches_fused and old and new and old.bits != new.bits:
            return (
                f"Widen the codes of {{}} from {old.bits} to {new.bits} bits, to suit their layer"
            )
        return None

    def regrouping(before: WeightSpec, after: WeightSpec) -> str | None:
        old, new = before.encoding.weights, after.encoding.weights
        if not (old and new) or (old.strategy, old.group_size) == (new.strategy, new.group_size):
            return None
        if old.strategy == "block" and before.encoding.activations:
            return None
        return f"Repeat the scales of {{}}, from {old.granularity} to {new.granularity}"

    for describe in (conversion, reciprocal, widening, regrouping):
        yield from _by_change(draft, describe)
    source_index, choices = draft.source_index, draft.choices
    if choices.orders_columns:
        if folds := {module.name for module in source_index.folds.values()}:
            yield f"Fold the act-order of {wording.count(len(folds), 'MLP')} into gate and up"
        elif not source_index.unfoldable:
            yield "Clear the act-order flag, as the columns are already in order"
    if draft.model.method is not source_index.model.method:
        if not draft.model.method.raw:
            yield "Remove the quantization config"
        else:
            yield f"Describe the tensors in a new {draft.model.method.name} config"


def _by_change(
    draft: Draft, describe: Callable[[WeightSpec, WeightSpec], str | None]
) -> Iterator[str]:
    """One text for each different change, with the number of modules in place of `{}`."""
    counts: dict[str, int] = defaultdict(int)
    for members, before, after in draft.changed():
        if text := describe(before, after):
            counts[text] += count_modules(members)
    return (text.format(wording.count(number, "module")) for text, number in counts.items())


def _block(spec: WeightSpec) -> str | None:
    return spec.scheme.granularity if spec.scheme.strategy == "block" else None
