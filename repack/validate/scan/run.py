"""Runs the value scan: tasks gather what the bytes hold, and the value rules judge it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from repack.arrays import Array
from repack.checkpoint.tensor import Tensor, Values
from repack.engines.problem import Problem, merge
from repack.errors import CheckpointError
from repack.formats.bitmask import SparseVector
from repack.formats.reading import FORMATS
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import KV_SUFFIXES
from repack.validate import catalog  # noqa: F401 (it registers the value rules)
from repack.validate.finding import Finding
from repack.validate.modules import is_factor
from repack.validate.rule import judge
from repack.validate.scan import damage, holes, integers, scales
from repack.validate.scan.bulk import Chunk, ChunkResult, chunks, scan_chunk
from repack.validate.scan.checksums import verify_checksums
from repack.validate.scan.modules import ModuleResult, scan_modules
from repack.validate.scan.results import ModuleStatistics, Scales, ScanResults, value_rule
from repack.validate.subject import Subject
from repack.workers import Workers


@dataclass(frozen=True)
class Scan:
    findings: list[Finding]
    statistics: dict[str, ModuleStatistics]


def scan_weights(subject: Subject, workers: Workers, *, checksums: bool = False) -> Scan:
    """Scans whatever decodes. `checksums` also hashes the files, which is several times slower."""
    model = subject.model
    if model.unknown_format:
        return Scan([], {})
    tasks = [t for t in _tasks(model) if not isinstance(t, Chunk) or t.tensor.is_fetched]
    results = workers.run_batched("Scanning values", _run_tasks, tasks, _task_bytes)

    scanned = ScanResults(subject)
    found: list[Problem] = []
    nonzero: Counter[str] = Counter()
    sound_scales: dict[str, Scales] = {}
    zero_runs: dict[tuple[str, Tensor], list[Array]] = defaultdict(list)
    for task, result in zip(tasks, results, strict=True):
        if result is None:
            continue
        found += result.problems
        if isinstance(task, Module) and isinstance(result, ModuleResult):
            scanned.first_bytes[task.name] = result.first_bytes
            if result.scales:
                scanned.scales[task.name] = result.scales
            if result.scales and not result.problems:
                sound_scales[task.name] = result.scales
        elif isinstance(task, Chunk) and isinstance(result, ChunkResult):
            if result.zero_runs is not None and task.tensor.file.is_whole:
                zero_runs[task.owner, task.tensor].append(result.zero_runs)
            if result.nonzero is not None:
                nonzero[task.owner] += result.nonzero
    found += scales.compare_peaks(sound_scales)
    found += holes.find_holes(model, zero_runs)
    found += _check_vectors(model)
    if checksums:
        found += verify_checksums(model.checkpoint, workers)
    scanned.problems = merge(found)

    statistics = {name: ModuleStatistics(s.largest) for name, s in scanned.scales.items()}
    for name, count in nonzero.items():
        spec = model.modules[name].spec
        assert spec
        scale_max = statistics.get(name, ModuleStatistics()).scale_max
        statistics[name] = ModuleStatistics(scale_max, 1 - count / prod(spec.shape))
    refined = list(value_rule.problems(scanned, has_geometry=model.architecture is not None))
    return Scan(judge([*scanned.problems, *refined], subject.target, "weights"), statistics)


def _tasks(model: Model) -> Iterator[Chunk | Module]:
    for name, module in model.modules.items():
        if not module.reading.decodable or module.spec is None:
            for suffix in sorted(module.parts.keys() - module.mismatched_parts("dtype")):
                yield from chunks(name, module.parts[suffix], None)
            continue
        yield from chunks(name, module.parts[FORMATS[module.spec.encoding.format].main], module)
        if zeros := integers.packed_zero_points(module.spec, module.parts):
            yield from chunks(name, zeros, None)
        yield module
    for name, values in model.tensors.items():
        if not _is_kv_scale(model, name):
            stored = values.compressed if isinstance(values, SparseVector) else values
            assert isinstance(stored, Tensor)
            yield from chunks(name, stored, None)


def _is_kv_scale(model: Model, name: str) -> bool:
    return name.endswith(KV_SUFFIXES) and name.endswith("scale") and bool(model.method.raw)


def _task_bytes(task: Chunk | Module) -> int:
    if isinstance(task, Chunk):
        return task.stop - task.start
    assert task.spec
    scales = task.parts.get(FORMATS[task.spec.encoding.format].scale)
    return scales.nbytes if scales else 0


def _run_tasks(tasks: list[Chunk | Module]) -> list[ChunkResult | ModuleResult | None]:
    modules = scan_modules(task for task in tasks if isinstance(task, Module))
    return [modules[task.name] if isinstance(task, Module) else scan_chunk(task) for task in tasks]


def _check_vectors(model: Model) -> Iterator[Problem]:
    known = model.architecture.vectors if model.architecture else {}
    for name, tensor in model.tensors.items():
        if _is_kv_scale(model, name):
            yield from scales.check_activation_scale(name, name, tensor, damage.BAD_KV_SCALE)
            continue
        is_convolution = name in known and name.endswith(".weight") and len(tensor.shape) > 2
        multiplies = is_factor(model, name) or (is_convolution and _is_at_hand(tensor))
        if isinstance(tensor, SparseVector) or multiplies:
            try:
                if not any(tensor.array().tobytes()) and multiplies:
                    yield damage.ALL_ZERO.at(name, f"{name} is all zeros")
            except CheckpointError as error:
                yield damage.BAD_MASK.at(name, str(error))


def _is_at_hand(tensor: Values) -> bool:
    return not isinstance(tensor, Tensor) or tensor.is_fetched
