"""Streams a plan's tensors into shards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from repack.checkpoint.tensor import Values
from repack.checkpoint.writer import Entry, Place, create_shards, write_tensor
from repack.errors import FixRefusedError, UnsupportedError
from repack.formats.format import Format, companion_layout
from repack.formats.reading import FORMATS
from repack.formats.spec import Encoding, WeightSpec
from repack.rewrite.pipeline import ModuleJob
from repack.rewrite.plan import Plan
from repack.workers import Workers

KV_SUFFIXES = ("k_scale", "v_scale", "q_scale", "kv_scale", "k_zero_point", "v_zero_point")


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
        workers.run("Writing", _write, work, lambda item: sum(p.nbytes for p in item[1].values()))

    def _make_tasks(self) -> Iterator[_Task]:
        draft = self._plan.draft
        tensors = dict(draft.survey.model.tensors)
        kind_of = {m.name: kind for kind, members in draft.survey.kinds.items() for m in members}
        layouts: dict[str, dict[str, Entry] | None] = {}
        for job in self._plan.jobs():
            module, kind = job.module, kind_of[job.module.name]
            if kind not in layouts:
                layouts[kind] = _new_layout(job, draft.specs[kind])
            layout, spec = layouts[kind], draft.specs[kind]
            self.encodings[module.name] = spec.encoding
            kept = module.parts if layout is None else companion_layout(spec.encoding)
            copies: dict[str, Values] = {f"{module.name}.{s}": module.parts[s] for s in kept}
            if job.is_untouched:  # keeps even the names of compressed-tensors 0.5
                renamed = draft.survey.model.renamed
                copies = {renamed.get(t.name, t.name): t for t in module.parts.values()}
            if (bias := tensors.pop(f"{module.name}.bias", None)) is not None:
                copies[f"{module.name}.bias"] = job.bias(bias)
            encoded = {f"{module.name}.{suffix}": entry for suffix, entry in (layout or {}).items()}
            yield _Task(copies, encoded | _entries(copies), job if layout else None)

        for name, tensor in tensors.items():
            if not (draft.choices.drops_kv_scheme and name.endswith(KV_SUFFIXES)):
                yield _Task({name: tensor}, _entries({name: tensor}))


def _new_layout(job: ModuleJob, spec: WeightSpec) -> dict[str, Entry] | None:
    """The tensors to encode, or None if the stored ones can be copied."""
    is_as_stored = isinstance(job.weight(), Format)
    if job.is_untouched or (is_as_stored and not job.module.reading.flaws):
        return None
    layout = FORMATS[spec.encoding.format].layout(spec)
    return {suffix: Entry(part.dtype, part.shape or ()) for suffix, part in layout.items()}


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
