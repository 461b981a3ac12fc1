"""Turns modules and tensors into writes that can run in any order, on any worker."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice, starmap
from operator import itemgetter
from pathlib import Path

from msgspec import Struct

from repack.checkpoint.places import Filling, Place, fill_places
from repack.checkpoint.tensor import Values
from repack.checkpoint.writer import Entry, create_shards
from repack.errors import FixRefusedError, UnsupportedError
from repack.formats.format import Pieces
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import Encoding, WeightSpec
from repack.rewrite.pipeline import ModuleJob
from repack.rewrite.stacking import Destination, stacked_destination
from repack.workers import Workers


class Task(Struct, frozen=True, gc=False):
    """Tensors that stay in one shard: some are copied, and a module's may be encoded anew."""

    copies: Mapping[str, Values]
    jobs: Sequence[ModuleJob] = ()
    """One module's, or those of a gate and an up that become one matrix of a stack."""

    destinations: Mapping[str, Destination] = {}
    """Where each part of them goes, by suffix."""

    uses_kernels: bool = False

    @property
    def entries(self) -> dict[str, Entry]:
        encoded = {each.name: each.entry for each in self.destinations.values()}
        return encoded | {name: Entry(t.dtype, t.shape) for name, t in self.copies.items()}


PlacedTask = tuple[Task, Mapping[str, Place]]


def encoding_task(job: ModuleJob, spec: WeightSpec, copies: Mapping[str, Values]) -> Task:
    """Writes the job's module, which comes out as `spec`, and `copies` beside it."""
    module, destinations = job.module, {}
    for suffix, entry in _layout(spec):
        if module.stack is None:
            destinations[suffix] = Destination(f"{module.name}.{suffix}", entry)
        elif destination := stacked_destination(module.stack, module.expert, suffix, entry):
            destinations[suffix] = destination
    assert module.spec
    return Task(copies, [job], destinations, _uses_kernels(module.spec.encoding, spec.encoding))


def task_bytes(tasks: Sequence[Task]) -> int:
    return sum(entry.nbytes for group in _groups(tasks) for entry in group.values())


def write_tasks(tasks: Sequence[Task], folder: Path, shard_bytes: int, workers: Workers) -> None:
    places = create_shards(folder, _groups(tasks), shard_bytes)
    work = _across_files([(task, _places(task, places)) for task in tasks])
    if any(task.uses_kernels for task in tasks):
        from repack.formats import kernels

        kernels.warm_up()
    workers.run_batched("Writing", _write, work, _placed_bytes)


def _placed_bytes(item: PlacedTask) -> int:
    return sum(place.nbytes for place in item[1].values())


def _across_files(work: Sequence[PlacedTask]) -> list[PlacedTask]:
    """A file takes one writer at a time, so all files are begun together and ended together."""
    by_file: dict[Path, list[PlacedTask]] = defaultdict(list)
    for task, places in work:
        for first in islice(places.values(), 1):
            by_file[first.path].append((task, places))
    shares = ((n / len(items), item) for items in by_file.values() for n, item in enumerate(items))
    return [item for _, item in sorted(shares, key=itemgetter(0))]


def _groups(tasks: Sequence[Task]) -> Iterator[dict[str, Entry]]:
    """The tensors of each task. A stack counts with its first expert."""
    seen: dict[str, Entry] = {}
    for task in tasks:
        entries = task.entries
        for name in entries.keys() & seen.keys():
            if entries.pop(name) != seen[name]:
                raise FixRefusedError(f"The experts of {name} would no longer be alike.")
        seen |= entries
        yield entries


def _places(task: Task, places: Mapping[str, Place]) -> dict[str, Place]:
    encoded = {each.name: each.place(places[each.name]) for each in task.destinations.values()}
    return encoded | {name: places[name] for name in task.copies}


def _uses_kernels(before: Encoding, after: Encoding) -> bool:
    """Whether the weight is decoded or transposed on the way. A wrong answer only costs time."""
    if before.weights is None or after.weights is None:
        return before.weights != after.weights
    is_turned = FORMATS[before.format].column_major or FORMATS[after.format].column_major
    return before.weights.act_order or (is_turned and before.format != after.format)


@cache
def _layout(spec: WeightSpec) -> list[tuple[str, Entry]]:
    return [(suffix, Entry(p.dtype, p.shape or ())) for suffix, p in full_layout(spec).items()]


def _write(batch: list[PlacedTask]) -> list[None]:
    fill_places(chain.from_iterable(starmap(_fillings, batch)))
    return []


def _fillings(task: Task, places: Mapping[str, Place]) -> Iterator[Filling]:
    for name, tensor in sorted(task.copies.items()):
        yield places[name], [tensor.array()]
    encoded = [_encode(job) for job in task.jobs]
    for suffix, destination in sorted(task.destinations.items()):
        pieces = chain.from_iterable([each[suffix] for each in encoded])
        yield places[destination.name], destination.arranged(pieces)


def _encode(job: ModuleJob) -> Pieces:
    weight = job.weight()
    format = FORMATS[weight.spec.encoding.format]
    try:
        return format.encode(weight, weight.spec) | format.encode_companions(weight)
    except UnsupportedError as error:
        advice = "Use --format compressed-tensors."
        raise FixRefusedError(f"{job.module.name}: {error}. {advice}") from None
