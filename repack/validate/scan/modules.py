"""Scans all of a module but its codes. Experts are many and small, so a kind is taken together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import repeat

from msgspec import Struct

from repack.engines.problem import Problem
from repack.errors import CheckpointError
from repack.formats.format import Format
from repack.formats.reading import Reading
from repack.formats.weight import strips
from repack.model.module import Module
from repack.validate.scan import damage, integers, sparsity
from repack.validate.scan.floats import Extremes
from repack.validate.scan.positions import check_positions
from repack.validate.scan.results import Scales
from repack.validate.scan.scales import ScaleCheck, find_extremes

_FIRST_BYTES = 64
_BYTES_OF_ZERO = 4  # packed zeros repeat this many different bytes at most


class ModuleResult(Struct, frozen=True, gc=False):
    problems: list[Problem]
    scales: Scales | None
    first_bytes: bytes


def scan_modules(modules: Iterable[Module]) -> dict[str, ModuleResult]:
    """The result for each of these, which decode, by its name."""
    kinds: dict[Reading, list[Module]] = defaultdict(list)
    for module in modules:
        kinds[module.reading].append(module)
    return {name: result for kind in kinds.values() for name, result in _scan_kind(kind)}


def _scan_kind(modules: list[Module]) -> Iterator[tuple[str, ModuleResult]]:
    first = modules[0].weight()
    extremes: Iterator[Extremes | None] = repeat(None)
    if first.scale in first.parts:
        extremes = find_extremes([each.parts[first.scale] for each in modules], first.spec.dtype)
    for module, of_scales in zip(modules, extremes, strict=False):
        yield module.name, _scan(module, of_scales)


def _scan(module: Module, extremes: Extremes | None) -> ModuleResult:
    weight = module.weight()
    codes = weight.parts[weight.main]
    first_bytes = codes.raw()[:_FIRST_BYTES].tobytes() if codes.is_fetched else b""
    problems = [*integers.check_stored_shape(module, weight)]
    problems += check_positions(weight) if first_bytes else ()
    check = ScaleCheck(weight, extremes) if extremes else None
    if check:
        problems += integers.check_group_index(module, weight)
        problems += integers.check_zero_points(weight)
        problems += check.check_inputs()
    may_be_zero = 0 < len(set(first_bytes[: 4 * _BYTES_OF_ZERO])) <= _BYTES_OF_ZERO
    try:
        problems += check.run() if check else ()
        if not problems and may_be_zero and _is_all_zero(weight):
            problems.append(damage.ALL_ZERO.at(module.name, f"{module.name} is all zeros"))
    except CheckpointError:
        pass  # what stops a module from decoding is reported above, or by a header rule
    return ModuleResult(problems, check.scales if check else None, first_bytes)


def _is_all_zero(weight: Format) -> bool:
    rows, columns = weight.spec.shape
    return not any(sparsity.live_codes(weight, strip).any() for strip in strips(rows, columns, 8))
