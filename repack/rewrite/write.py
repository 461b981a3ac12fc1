"""Streams a plan's tensors into shards."""

from collections.abc import Iterator
from pathlib import Path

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
from repack.rewrite.plan import Plan
from repack.rewrite.tasks import Task, encoding_task, stacking_task, task_bytes, write_tasks
from repack.workers import Workers


class Output:
    def __init__(self, plan: Plan) -> None:
        self.encodings: dict[str, Encoding] = {}
        self._plan = plan
        self._tasks = list(self._make_tasks())

    @property
    def nbytes(self) -> int:
        return task_bytes(self._tasks)

    def write(self, folder: Path, shard_bytes: int, workers: Workers) -> None:
        write_tasks(self._tasks, folder, shard_bytes, workers)

    def _make_tasks(self) -> Iterator[Task]:
        draft = self._plan.draft
        model = draft.source_index.model
        tensors = dict(model.tensors)
        resaved = {name for finding in self._plan.resaves for name in finding.modules}
        is_changed: dict[str, bool] = {}
        jobs = {job.module.name: (kind, job) for kind, job in self._plan.jobs()}
        self.encodings = {name: draft.specs[kind].encoding for name, (kind, _) in jobs.items()}
        stacking = list(self._stacking_tasks(jobs))
        for kind, job in jobs.values():
            module, spec = job.module, draft.specs[kind]
            if kind not in is_changed:
                is_changed[kind] = not isinstance(job.weight(), Format)
            copies: dict[str, Values] = {}
            if (bias := tensors.pop(f"{module.name}.bias", None)) is not None:
                copies[f"{module.name}.bias"] = job.bias(bias)
            is_resaved = module.name in resaved and not module.stack and _can_be_written(spec)
            if is_changed[kind] or is_resaved:
                yield encoding_task(job, spec, copies)
            else:
                yield Task(copies | _stored_tensors(model, module))

        yield from stacking

        renames_kv_scales = model.method.kv_scheme and draft.choices.method != model.method.name
        for name, stored in tensors.items():
            if draft.choices.drops_kv_scheme and name.endswith(KV_SUFFIXES):
                continue
            tensor = padded_vector(draft.source_index, draft.choices, name, stored)
            if renames_kv_scales and (plain := plain_kv_name(name)) != name:
                name, tensor = plain, Reshaped(tensor, tensor.shape or (1,))
            yield Task({name: tensor})

    def _stacking_tasks(self, jobs: dict[str, tuple[str, ModuleJob]]) -> Iterator[Task]:
        """Takes the experts that it writes out of `jobs`."""
        for stack in self._plan.new_stacks:
            for expert, names in enumerate(stack.experts):
                kinds, members = zip(*map(jobs.pop, names), strict=True)
                spec, *others = {self._plan.draft.specs[kind] for kind in kinds}
                if others:
                    raise FixRefusedError(f"{' and '.join(names)} are not alike.")
                yield stacking_task(members, stack.destination(expert, spec))


def _stored_tensors(model: Model, module: Module) -> dict[str, Values]:
    """A module's tensors, by their right names. The first expert of a stack brings all of it."""
    if (stack := module.stack) is None:
        return {model.renamed.get(part.name, part.name): part for part in module.parts.values()}
    if module.expert:
        return {}
    return {stack.name + stack.tails[suffix]: tensor for suffix, tensor in stack.tensors.items()}


def _can_be_written(spec: WeightSpec) -> bool:
    return not spec.encoding.quirks and not FORMATS[spec.encoding.format].objection(spec)
