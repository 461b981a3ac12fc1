"""Streams a plan's tensors into shards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from repack.checkpoint.tensor import Values
from repack.checkpoint.writer import Entry, Place, create_shards, write_tensor
from repack.errors import FixRefusedError, UnsupportedError
from repack.formats.format import Format, companion_layout
from repack.formats.reading import FORMATS
from repack.formats.spec import Encoding, WeightSpec
from repack.model.names import KV_SUFFIXES
from repack.rewrite.pipeline import ModuleJob
from repack.rewrite.plan import Plan
from repack.workers import Workers


@dataclass(frozen=True)
class _Task:
    """Tensors that stay in one shard: some are copied, and a module's may be encoded anew."""

    copies: Mapping[str, Values]
    entries: Mapping[str, Entry]
    job: ModuleJob | None = None


class Output:
    def __init__(self, plan: Plan) -> None:
        self.encodings: dict[str, Encoding] = {}
        self._plan = plan
        self._tasks = list(self._make_tasks())

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for task in self._tasks for entry in task.entries.values())

    def write(self, folder: Path, shard_bytes: int, workers: Workers) -> None:
        places = create_shards(folder, (task.entries for task in self._tasks), shard_bytes)
        work = [(task, {name: places[name] for name in task.entries}) for task in self._tasks]
        # A file takes one writer at a time, so neighbouring tasks should be in different files.
        work.sort(key=lambda item: max((place.offset for place in item[1].values()), default=0))
        workers.run("Writing", _write, work, lambda item: sum(p.nbytes for p in item[1].values()))

    def _make_tasks(self) -> Iterator[_Task]:
        draft = self._plan.draft
        model = draft.survey.model
        tensors = dict(model.tensors)
        resaved = {name for finding in self._plan.resaves for name in finding.modules}
        layout_of = cache(_layout)
        is_changed: dict[str, bool] = {}
        for kind, job in self._plan.jobs():
            module, spec = job.module, draft.specs[kind]
            self.encodings[module.name] = spec.encoding
            if kind not in is_changed:
                is_changed[kind] = not isinstance(job.weight(), Format)
            copies: dict[str, Values] = {}
            if (bias := tensors.pop(f"{module.name}.bias", None)) is not None:
                copies[f"{module.name}.bias"] = job.bias(bias)
            if is_changed[kind] or (module.name in resaved and _can_be_written(spec)):
                companions = companion_layout(spec.encoding)
                copies |= {f"{module.name}.{suffix}": module.parts[suffix] for suffix in companions}
                encoded = {f"{module.name}.{suffix}": entry for suffix, entry in layout_of(spec)}
                yield _Task(copies, encoded | _entries(copies), job)
            else:
                copies |= {model.renamed.get(t.name, t.name): t for t in module.parts.values()}
                yield _Task(copies, _entries(copies))

        for name, tensor in tensors.items():
            if not (draft.choices.drops_kv_scheme and name.endswith(KV_SUFFIXES)):
                yield _Task({name: tensor}, _entries({name: tensor}))


def _can_be_written(spec: WeightSpec) -> bool:
    return not spec.encoding.quirks and not FORMATS[spec.encoding.format].objection(spec)


def _layout(spec: WeightSpec) -> list[tuple[str, Entry]]:
    layout = FORMATS[spec.encoding.format].layout(spec)
    return [(suffix, Entry(part.dtype, part.shape or ())) for suffix, part in layout.items()]


def _entries(tensors: Mapping[str, Values]) -> dict[str, Entry]:
    return {name: Entry(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _write(item: tuple[_Task, Mapping[str, Place]]) -> None:
    task, places = item
    for name, tensor in task.copies.items():
        write_tensor(places[name], [tensor.array()])
    if task.job is None:
        return
    name, weight = task.job.module.name, task.job.weight()
    try:
        pieces = FORMATS[weight.spec.encoding.format].encode(weight, weight.spec)
    except UnsupportedError as error:
        raise FixRefusedError(f"{name}: {error}. Use --format compressed-tensors.") from None
    for suffix, tensor_pieces in pieces.items():
        write_tensor(places[f"{name}.{suffix}"], tensor_pieces)
