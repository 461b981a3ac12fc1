"""Where vLLM puts each tensor, and what tensor parallelism asks of each setting."""

import ast
import re
from itertools import accumulate, product

from msgspec.structs import replace

from repack.formats.spec import round_up
from repack.model.axes import COUNT
from repack.model.catalog import TOWER_ALIGNMENT, TOWER_WIDTHS, OutputPart, Placement
from repack.model.inventory import rank
from repack.model.settings import keys_of
from tools.architectures.samples import EXPERT_COUNT, spell

TP = 4
_WANTS_ANOTHER = re.compile(r"Error: Missing ")


def stored(spec, sample, indices):
    """The name and shape of the first tensor that a spec stands for."""
    if spec.shape is None:
        name = spell(spec.name, indices)
        real = sample.model.state_dict()
        last = name.rpartition(".")[2]
        return name, [*next((t.shape for n, t in real.items() if n.endswith(last)), [1])]
    shape = [sample.settings.evaluate(formula, indices) for formula in spec.shape]
    shape = shape[::-1] if spec.kind == "Conv1D" else shape
    if spec.name.endswith(".{e}"):
        name = spell(spec.name.removesuffix(".{e}"), indices)
        name += "" if name.endswith("_proj") and "experts." in name else ".weight"
        return name, [sample.settings.evaluate(spec.experts, indices), *shape]
    return spell(spec.name, indices) + (".weight" if spec.kind else ""), shape


class Observation:
    """What vLLM does with one sample, on one GPU and split among several."""

    def __init__(self, engine, sample, tensors):
        self.sample, self.tensors = sample, tensors
        self.whole = engine.ask(sample.as_saved(), 1, tensors or {"nothing": [1]})
        self.split = self.whole
        self.tp = 1
        for tp in () if "error" in self.whole else (TP, 2):
            if "error" not in (split := engine.ask(sample.as_saved(), tp, {"nothing": [1]})):
                self.split, self.tp = split, tp
                break
        self.error = self.whole.get("error") or (self.tp == 1 and split["error"])

    def fate(self, name):
        outcome = self.whole["outcomes"][name]
        if isinstance(outcome, str):  # some loaders want two tensors at once
            return "unseen" if _WANTS_ANOTHER.search(outcome) else "refused"
        return "loaded" if outcome else "skipped"

    def place(self, spec, indices):
        name, _ = stored(spec, self.sample, indices)
        if (fate := self.fate(name)) != "loaded" or not spec.kind:
            return replace(spec, fate=fate)
        parameter, row = self.whole["outcomes"][name][0]
        owner = parameter.rpartition(".")[0]
        whole, split = self.whole["layers"].get(owner, {}), self.split["layers"].get(owner, {})
        layer = _pattern((whole.get("prefix") or owner).removesuffix(".routed_experts"), indices)
        members = tuple(whole.get("members", ()))
        kind, parts = whole.get("split", "whole"), ()
        if whole.get("inputs") != split.get("inputs"):
            kind = "inputs"
        elif whole.get("outputs") != split.get("outputs"):
            kind, parts = "outputs", self._parts(spec, indices, row, whole, split)
        members = members if kind != "experts" and len(members) > 1 else ()
        placement = Placement(layer, kind, parts, members, whole.get("quantizes", False))
        prefix = whole.get("prefix") or ""  # some classes give a layer no name to be asked by
        asked = [prefix, *(f"{prefix.rpartition('.')[0]}.{member}" for member in members)]
        is_heeded = any(each in asked for each in self.whole["as_ignored"][name])
        is_moot = kind == "experts" or spec.kind == "Embedding" or not placement.quantizes
        return replace(spec, fate=fate, placement=placement, ignorable=is_heeded or is_moot)

    def _parts(self, spec, indices, row, whole, split):
        def value(formula):
            return self.sample.settings.evaluate(formula, indices)

        rows, sizes = value(spec.shape[0]), whole["outputs"]
        starts = [0, *accumulate(sizes)]
        chosen = [n for n in range(len(sizes)) if row <= starts[n] < row + rows]
        terms = _terms(ast.parse(spec.shape[0], mode="eval").body)
        formulas = _share_terms(terms, [sizes[n] for n in chosen], value)
        if len(chosen) == 1:
            formulas = spec.shape[:1]
        elif formulas is None and len({sizes[n] for n in chosen}) == 1:
            formulas = [f"({spec.shape[0]}) // {len(chosen)}"] * len(chosen)
        if not formulas or len(split["outputs"]) != len(sizes):
            return (OutputPart(spec.shape[0]),)
        parts = []
        for position, formula in zip(chosen, formulas, strict=True):
            sharing = "any" if split["outputs"][position] == sizes[position] else "divided"
            (_, factors), *more = _terms(ast.parse(formula, mode="eval").body)
            counts = [] if more else [*filter(_is_count, factors)]
            heads = next(iter(counts), "")
            if "heads" in whole:
                count = whole["heads"][min(position, 1)]
                heads = next((each for each in counts if value(each) == count), "")
                sharing = "copied" if position and (heads or count < self.tp) else sharing
                heads = heads or (str(count) if count == 1 else "")
            parts.append(OutputPart(formula, heads, sharing))
        return tuple(parts)


def _is_count(formula):
    return any(map(COUNT.search, keys_of(formula))) and "//" not in formula


def _pattern(name, indices):
    steps, position = name.split("."), 0
    for variable, index in zip("ijk", indices, strict=False):
        if str(index) in steps[position:]:
            position = steps.index(str(index), position)
            steps[position] = f"{{{variable}}}"
    return ".".join(steps)


def _terms(node):
    """A formula as a sum of products, each a whole number and the other factors."""
    match node:
        case ast.Constant(int(number)):
            return [(number, ())]
        case ast.BinOp(left, ast.Add(), right):
            return _terms(left) + _terms(right)
        case ast.BinOp(left, ast.Mult(), right):
            return [(a * b, x + y) for (a, x), (b, y) in product(_terms(left), _terms(right))]
    is_simple = isinstance(node, ast.Attribute | ast.Call | ast.Subscript)
    return [(1, (ast.unparse(node) if is_simple else f"({ast.unparse(node)})",))]


def _share_terms(terms, sizes, value):
    """A formula for each size, such that together they use up the terms."""
    left = [[number, " * ".join(factors) or "1"] for number, factors in terms]
    formulas = []
    for size in sizes:
        for term in left:
            times, rest = divmod(size, value(term[1]) or size + 1)
            if not rest and 0 < times <= term[0]:
                term[0] -= times
                formulas.append(term[1] if times == 1 else f"{times} * {term[1]}")
                break
    return formulas if len(formulas) == len(sizes) and not any(n for n, _ in left) else None


def place_group(group, seen, observations):
    """The group with vLLM's treatment of each tensor, and its forms from best to worst."""
    placed = [
        sorted(
            (tuple(observation.place(spec, indices) for spec in form) for form in group.forms),
            key=rank,
        )
        for sample, indices in seen
        if not (observation := observations[id(sample)]).error
    ]
    best = min(placed, key=lambda forms: rank(forms[0]), default=group.forms)
    return replace(group, forms=tuple(best))


def with_tower_alignment(engine, sample, groups):
    """The groups, with a mark on the layers that vLLM quantizes only in a tower of round sizes."""

    def quantized_layers(excess):
        sizes = {TOWER_WIDTHS[1]: round_up(width, TP * TOWER_ALIGNMENT) + excess}
        layers = engine.ask(sample.changing(sizes).as_saved(), 1, {"nothing": [1]}).get("layers")
        asked = {name: each for name, each in (layers or {}).items() if each["quantizes"]}
        return layers and {re.sub(r"\.\d+\.", ".{i}.", e["prefix"] or n) for n, e in asked.items()}

    def marked(spec):
        if not (spec.placement and spec.placement.layer in aligned - ragged):
            return spec
        placement = replace(spec.placement, quantizes=True, needs_aligned_tower=True)
        return replace(spec, placement=placement)

    if type(width := sample.settings.get(TOWER_WIDTHS[1])) is not int:
        return groups
    if not ((aligned := quantized_layers(0)) and (ragged := quantized_layers(16))):
        return groups
    return [replace(g, forms=tuple(tuple(map(marked, form)) for form in g.forms)) for g in groups]


def _sharing_of_count(engine, sample, key, is_in_qkv):
    """Fewer heads than ranks are copied by vLLM's qkv layer, and else only where widths show it."""

    def width(keys, count):
        changed = sample.changing(dict.fromkeys(keys, count))
        answer = engine.ask(changed.as_saved(), TP, {"nothing": [1]}) if changed.config else {}
        return sum(sum(layer.get("outputs", ())) for layer in answer.get("layers", {}).values())

    if sample.settings.get(key) < TP:  # the sample itself has fewer, and it runs
        return "copied" if is_in_qkv or sample.settings.get(key) > 1 else "single"
    # Some classes want two counts to be equal, such as the KV heads and an indexer's.
    value, heads = sample.settings.get(key), sample.text_key("num_attention_heads")
    counts = (k for k in sample.keys if COUNT.search(k) and k != heads and "vision" not in k)
    for keys in ([key], [k for k in counts if sample.settings.get(k) == value]):
        for sharing, count in (("copied", 2), ("single", 1)):
            if (few := width(keys, count)) and (is_in_qkv or few == width(keys, TP)):
                return sharing
    return "divided"


def find_sharing(engine, samples, groups):
    """What happens when TP does not divide a count or a width, tried on each in turn."""
    split_keys, widths, copied = set(), set(), set()
    for spec in (spec for group in groups for spec in group.forms[0] if spec.placement):
        axis = {"outputs": 0, "inputs": 1, "experts": int(spec is not None and "down" in spec.name)}
        if spec.placement.split in axis:
            keys = keys_of(spec.shape[axis[spec.placement.split]])
            split_keys.update(keys)
            parts = (part for part in spec.placement.parts if part.sharing == "copied")
            copied.update(key for part in parts for key in keys_of(part.heads))
            widths.update(key for key in keys if re.search("inter|ffn|mlp|moe", key))
    sharing = {}
    for sample in samples:

        def runs(key, value, tp=TP, sample=sample):
            changed = sample.changing({key: value})
            return bool(changed.config) and "error" not in engine.ask(changed.as_saved(), tp)

        if "error" in engine.ask(sample.as_saved(), TP, {"nothing": [1]}):
            continue
        used = {key for n in sample.present for f in sample.tensors[n].shape for key in keys_of(f)}
        for key in sample.keys:
            value = sample.settings.get(key)
            # A formula may name a width that this sample does not use, so every sample is tried.
            is_open = key not in sharing or (key in widths and sharing[key] == "any")
            if not is_open or type(value) is not int:
                continue
            is_attention = re.search(r"(^|\.)(num_attention_heads|num_heads|n_heads?)$", key)
            is_text = key.rpartition(".")[0] in ("", "text_config")
            if is_attention and is_text:
                sharing[key] = "divided"
            elif is_attention:
                sharing[key] = "any" if runs(key, 2) or value % TP else "divided"
            elif key in used and EXPERT_COUNT.search(key):
                sharing[key] = "at least" if not runs(key, 2) and runs(key, 2, 1) else "any"
            elif key in used & split_keys and COUNT.search(key):
                sharing[key] = _sharing_of_count(engine, sample, key, key in copied)
            elif key in used & widths and value > 64:
                sharing[key] = "any" if runs(key, value + 2) else "divided"
    return sharing
