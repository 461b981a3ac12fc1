"""Decides, for each tensor of a plan's output, whether it is copied or encoded anew."""

from collections.abc import Iterator

from repack.checkpoint.tensor import Values
from repack.errors import FixRefusedError
from repack.formats.derived import Reshaped
from repack.formats.format import Format
from repack.formats.reading import FORMATS
from repack.formats.spec import Encoding, WeightSpec
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import KV_SUFFIXES, plain_kv_name
from repack.rewrite.pipeline import ModuleJob, padded_vector
from repack.rewrite.planner.draft import Draft
from repack.rewrite.planner.plan import Plan
from repack.rewrite.tasks import Task, encoding_task

Jobs = dict[str, tuple[str, ModuleJob]]
"""Each module's kind and job, by its name."""


def output_encodings(plan: Plan) -> dict[str, Encoding]:
    kinds, specs = plan.draft.source_index.kinds, plan.draft.specs
    encodings = {each.name: specs[kind].encoding for kind in kinds for each in kinds[kind]}
    return {name: encodings[name] for name in plan.draft.source_index.modules}


def output_tasks(plan: Plan) -> list[Task]:
    jobs = {job.module.name: (kind, job) for kind, job in plan.jobs()}
    tensors = dict(plan.source.model.tensors)
    stacks = list(_stack_tasks(plan, jobs))
    return [*_module_tasks(plan, jobs, tensors), *stacks, *_tensor_tasks(plan.draft, tensors)]


def _stack_tasks(plan: Plan, jobs: Jobs) -> Iterator[Task]:
    """Takes the experts that it writes out of `jobs`."""
    for stack in plan.new_stacks:
        for expert, names in enumerate(stack.experts):
            kinds, members = zip(*map(jobs.pop, names), strict=True)
            spec, *others = {plan.draft.specs[kind] for kind in kinds}
            if others:
                raise FixRefusedError(f"{' and '.join(names)} are not alike.")
            yield Task({}, members, {"weight": stack.destination(expert, spec)}, uses_kernels=True)


def _module_tasks(plan: Plan, jobs: Jobs, tensors: dict[str, Values]) -> Iterator[Task]:
    """Takes the biases that it writes out of `tensors`."""
    resaved = {name for finding in plan.resaves for name in finding.modules}
    is_changed: dict[str, bool] = {}
    for kind, job in jobs.values():
        module, spec = job.module, plan.draft.specs[kind]
        if kind not in is_changed:
            is_changed[kind] = not isinstance(job.weight(), Format)
        copies: dict[str, Values] = {}
        if (bias := tensors.pop(f"{module.name}.bias", None)) is not None:
            copies[f"{module.name}.bias"] = job.bias(bias)
        is_resaved = module.name in resaved and not module.stack and _can_be_written(spec)
        if is_changed[kind] or is_resaved:
            yield encoding_task(job, spec, copies)
        else:
            yield Task(copies | _stored_tensors(plan.source.model, module))


def _tensor_tasks(draft: Draft, tensors: dict[str, Values]) -> Iterator[Task]:
    method = draft.source_index.model.method
    renames_kv_scales = method.kv_scheme and draft.choices.method != method.name
    for name, stored in tensors.items():
        if draft.choices.drops_kv_scheme and name.endswith(KV_SUFFIXES):
            continue
        tensor = padded_vector(draft.source_index, draft.choices, name, stored)
        if renames_kv_scales and (plain := plain_kv_name(name)) != name:
            name, tensor = plain, Reshaped(tensor, tensor.shape or (1,))
        yield Task({name: tensor})


def _stored_tensors(model: Model, module: Module) -> dict[str, Values]:
    """A module's tensors, by their right names. The first expert of a stack brings all of it."""
    if (stack := module.stack) is None:
        return {model.renamed.get(part.name, part.name): part for part in module.parts.values()}
    if module.expert:
        return {}
    return {stack.name + stack.tails[suffix]: tensor for suffix, tensor in stack.tensors.items()}


def _can_be_written(spec: WeightSpec) -> bool:
    return not spec.encoding.quirks and not FORMATS[spec.encoding.format].objection(spec)
