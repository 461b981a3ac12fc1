"""The forms in which a model's tensors are saved, by transformers' own conversions."""

import copy
import re
from collections import defaultdict
from itertools import compress, product

import torch
from msgspec.structs import replace
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from repack.model.catalog import Group, TensorSpec
from tools.architectures.samples import spell

_MARKS = (7001, 7002, 7003)
"""Stand-ins for the loop variables, which no real name has."""

_STACK = re.compile(r"(.*\.\w*experts)\.(gate_up_proj|up_proj|down_proj)(_bias)?")


class Saver:
    """Names tensors as `save_pretrained` does, for a model that was loaded in some dialect."""

    def __init__(self, model, *, keeps_prefixes=False, is_base=False):
        self._model, self._dropped = model, f"{model.base_model_prefix}." if is_base else ""
        self._conversions = [
            each
            for each in get_model_conversion_mapping(model, add_legacy=False)
            if keeps_prefixes or not isinstance(each, PrefixChange)
        ]

    def merged_name(self, pattern):
        """A name that all tensors share which are saved as one."""
        reverse = [
            each.reverse_transform()
            for each in self._conversions[::-1]
            if isinstance(each, WeightConverter)
        ]
        return apply_converters(spell(pattern, _MARKS), reverse)[0]

    def save(self, shapes):
        tensors = {
            spell(name.removeprefix(self._dropped), _MARKS): torch.empty(shape, device="meta")
            for name, shape in shapes.items()
        }
        self._model._weight_conversions = self._conversions
        saved = revert_weight_conversion(self._model, tensors)
        return {_unmarked(name): tuple(tensor.shape) for name, tensor in saved.items()}

    def rename(self, name):
        return next(iter(self.save({f"{name}.other": (1,)}))).removesuffix(".other")


def other_spellings(group, model, parameters):
    """The forms that undo only some of transformers' renamings, which overshoot in places.

    vLLM's own `parameters` are tried too, where transformers would load a tensor of that name.
    """
    renamings = [
        WeightRenaming(source, target)
        for each in get_model_conversion_mapping(model, add_legacy=False)
        if isinstance(each, WeightRenaming) and not isinstance(each, PrefixChange)
        for source, target in zip(
            each._original_source_patterns, each._original_target_patterns, strict=False
        )
    ]
    reverse = [each.reverse_transform() for each in renamings[::-1]]

    def renamed(spec, steps):
        tail = ".weight" if spec.kind and not spec.name.endswith("{e}") else ""
        name = apply_renamings(spell(spec.name, _MARKS, _MARKS[-1] + 1) + tail, steps)
        name = _unmarked(name).replace(str(_MARKS[-1] + 1), "{e}")
        return replace(spec, name=name.removesuffix(tail))

    found = dict.fromkeys(group.forms)
    for direction in (renamings, reverse):
        for form in list(found):
            useful = [step for step in direction if renamed(form[0], [step]) != form[0]][:4]
            for wanted in product((False, True), repeat=len(useful)):
                found[tuple(renamed(spec, [*compress(useful, wanted)]) for spec in form)] = None
    own = {spec.name: spec for spec, *others in group.forms if not others and not spec.kind}
    for parameter in parameters:
        name = re.sub(r"\.\d+\.", ".{i}.", parameter.removesuffix(".weight"), count=1)
        if spec := own.get(renamed(TensorSpec(name, None), renamings).name):
            found[(replace(spec, name=name),)] = None
    return [form for form in found if form not in group.forms]


def savers(model):
    return [Saver(model), Saver(model, keeps_prefixes=True), Saver(model, is_base=True)]


def find_groups(samples):
    """Each group, with the samples that have it and the loop variables that it has there."""
    tensors, dialects = samples[0].tensors, savers(samples[0].model)
    head = _head_name(samples[0].model)
    tied = {name for name in samples[0].model.all_tied_weights_keys if not name.startswith(head)}
    joined = defaultdict(list)
    for position, tensor in enumerate(tensors):
        stack = _STACK.fullmatch(tensor.name)
        is_stack = stack and len(tensor.shape) == (2 if stack[3] else 3)
        name = stack[1] if is_stack else dialects[0].merged_name(tensor.name)
        joined[name, bool(is_stack), tensor.scope].append(position)
    for (name, is_stack, scope), positions in joined.items():
        members = [tensors[position] for position in positions]
        seen = [(s, s.rounds[positions[0]][0]) for s in samples if s.rounds[positions[0]]]
        if is_stack:
            forms = _expert_forms(name, members, dialects, seen)
        else:
            forms = [
                form for saver in dialects if (form := _saved_form(members, saver, seen, head))
            ]
            forms.append(tuple(_spec(each.name, each.shape, each, head) for each in members))
            for sample, indices in seen[:1]:
                holds = _contents(sample.model, spell(members[0].name, indices))
                forms = [tuple(replace(spec, holds=holds) for spec in form) for form in forms]
        is_tied = all(spell(each.name, (0, 0, 0)) in tied for each in members)
        yield Group(scope, tuple(dict.fromkeys(forms)), is_tied), seen


def _contents(model, name):
    """What a tensor holds, by how transformers initializes it."""
    owner, _, own_name = name.rpartition(".")
    module = model.get_submodule(owner)
    tensor = getattr(module, own_name)
    if not tensor.is_floating_point():
        return "integers"
    if tensor.dim() > 1 or any(each.dim() > 1 for each in module.parameters(recurse=False)):
        return "floats"
    fresh = copy.deepcopy(module).to_empty(device="cpu", recurse=False)
    getattr(fresh, own_name).data.zero_()
    parents = (each for path, each in model.named_modules() if name.startswith(path))
    *_, nearest = (each for each in parents if isinstance(each, PreTrainedModel))
    nearest._init_weights(fresh)
    starts_at_one = (getattr(fresh, own_name) == 1).all()
    return "factors" if starts_at_one and not _adds_one(fresh, own_name) else "floats"


def _adds_one(module, name):
    """Whether it is a norm that passes anything on when its weight is zero."""
    if name != "weight":
        return False
    zeros = {key: torch.zeros(each.shape) for key, each in module.named_parameters()}
    try:
        return torch.func.functional_call(module, zeros, torch.rand(1, 1, len(module.weight))).any()
    except Exception:  # a gated norm wants more inputs
        return False


def _unmarked(name):
    for variable, mark in zip("ijk", _MARKS, strict=True):
        name = name.replace(str(mark), f"{{{variable}}}")
    return name


def _head_name(model):
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), "lm_head")


def _spec(name, shape, source, head):
    shape = None if "unknown" in shape else tuple(shape)
    if shape is None or len(shape) != 2 or not name.endswith(".weight"):
        return TensorSpec(name, shape)
    classes = {nn.Embedding: "Embedding", nn.Linear: "Linear", Conv1D: "Conv1D"}
    kind = next((kind for cls, kind in classes.items() if issubclass(source.owner, cls)), "Router")
    kind = "Head" if source.name == f"{head}.weight" else kind
    return TensorSpec(
        name.removesuffix(".weight"), shape[::-1] if kind == "Conv1D" else shape, kind
    )


def _shapes(members, seen):
    if not seen or any("unknown" in each.shape for each in members):
        return {each.name: (6,) * len(each.shape) for each in members}
    sample, indices = seen[0]
    return {t.name: tuple(sample.settings.evaluate(f, indices) for f in t.shape) for t in members}


def _saved_form(members, saver, seen, head):
    shapes = _shapes(members, seen)
    try:
        saved = saver.save(shapes)
    except Exception:  # a conversion that needs values, or the real sizes
        return None
    first, own = members[0], shapes[members[0].name]
    form = []
    for name, shape in saved.items():
        sides = [_side(size, axis, members, own, len(saved)) for axis, size in enumerate(shape)]
        form.append(_spec(name, sides, first, head))
    return tuple(form)


def _side(size, axis, members, own, pieces):
    """The formula for one side of a saved tensor, given the shape in memory of the first member."""
    formulas = members[0].shape
    if len(members) > 1 and size not in own[axis : axis + 1] and axis < len(own):
        return " + ".join(f"({each.shape[axis]})" for each in members)
    for length, formula in [
        *[*zip(own, formulas, strict=True)][axis:],
        *zip(own, formulas, strict=True),
    ]:
        if length == size:
            return formula
        if pieces > 1 and length == size * pieces:
            return f"({formula}) // {pieces}"
    return "1" if size == 1 else "unknown"


def _expert_forms(prefix, members, dialects, seen):
    stacks = {each.name.rpartition(".")[2]: each for each in members}
    up, down = stacks.get("gate_up_proj") or stacks["up_proj"], stacks["down_proj"]
    is_transposed = up.shape[2] != down.shape[1]
    count, hidden, width = down.shape[0], *(down.shape[:0:-1] if is_transposed else down.shape[1:])
    is_gated, is_biased = "gate_up_proj" in stacks, "down_proj_bias" in stacks
    wide = up.shape[2 if is_transposed else 1]

    def one_by_one(names):
        *ups, last = names
        shapes = dict.fromkeys(ups, (width if len(ups) > 1 else wide, hidden)) | {
            last: (hidden, width)
        }
        form = [TensorSpec(name, shape, "Linear", count) for name, shape in shapes.items()]
        biases = [TensorSpec(f"{each.name}.bias", each.shape[:1], None, count) for each in form]
        return (*form, *(biases if is_biased else ()))

    def stacked(names):
        shapes = zip(names, [(wide, hidden), (hidden, width)], strict=True)
        form = [
            TensorSpec(f"{name}.{{e}}", shape, "Conv1D" if is_transposed else "Linear", count)
            for name, shape in shapes
        ]
        biases = [
            TensorSpec(f"{name}_bias", (count, rows))
            for name, rows in zip(names, (wide, hidden), strict=True)
        ]
        return (*form, *(biases if is_biased else ()))

    forms = []
    for saver in dialects:
        try:
            shapes = _shapes([up, down], seen)
            names = [
                name for each in (up, down) for name in saver.save({each.name: shapes[each.name]})
            ]
        except Exception:
            continue
        firsts = [
            n.replace(".0.", ".{e}.").removesuffix(".weight")
            for n in names
            if re.search(r"\.0\.\w+\.weight$", n)
        ]
        if len(names) == 2 and not firsts:
            forms.append(stacked([name.removesuffix(".weight") for name in names]))
        elif len(firsts) in (2, 3):
            forms.append(one_by_one(firsts))
    projections = ["gate_proj", "up_proj", "down_proj"][0 if is_gated else 1 :]
    for name in [*(saver.rename(prefix) for saver in dialects), prefix]:
        forms.append(one_by_one([f"{name}.{{e}}.{projection}" for projection in projections]))
        forms.append(stacked([f"{name}.{each.name.rpartition('.')[2]}" for each in (up, down)]))
    return forms
