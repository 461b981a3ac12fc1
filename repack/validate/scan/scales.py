"""Every scale of every kind: of weights, of activations and of the KV cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from math import inf, isfinite, isinf, prod
from operator import or_

import numpy as np
from msgspec import structs

from repack.arrays import Array
from repack.checkpoint.tensor import Tensor, Values
from repack.engines.problem import Problem
from repack.formats.derived import as_stored
from repack.formats.format import Format, companion_suffixes
from repack.formats.spec import Scheme
from repack.formats.weight import STRIP_BYTES, strips
from repack.validate.scan import damage
from repack.validate.scan.bulk import LARGEST_WEIGHT
from repack.validate.scan.floats import FLOAT_BITS, Extremes, blocks, quote
from repack.validate.scan.results import ACTIVATION_SCALE_RANGE, Scales
from repack.validate.scan.sparsity import live_codes

UNREMARKABLE_WEIGHT = 16.0
OUTLIER_RATIO = 200
OUTLIER_GAP = 16
"""Real outliers trail off into the rest. Damage stands this many times clear of it."""

LARGER_THAN_PEERS = 300
SMALLER_THAN_PEERS = 1e-3
LARGER_THROUGHOUT = 10
"""Outliers raise some of a module's scales. None puts them all this far above its peers' peaks."""

MANY_SCALES = 64
PLAUSIBLE_PEAKS = (1e-6, 1e3)
_INPUT_SCALES = ("input_scale", "input_global_scale")
_UNDERFLOWING_DTYPES = ("F16", "F8_E4M3", "F8_E8M0")


def check_activation_scale(owner: str, name: str, tensor: Values, kind: Problem) -> list[Problem]:
    """A calibrated scale of inputs or of the KV cache, which engines divide by."""
    least, most = ACTIVATION_SCALE_RANGE
    if tensor.dtype not in FLOAT_BITS and not tensor.dtype.startswith(("I", "U")):
        return []
    for position, value in enumerate(_numbers(tensor)):
        if not least <= value <= most:
            kind = damage.ODD_ACTIVATION_SCALE if 0 < value < inf else kind
            return [kind.at(owner, quote(name, tensor.shape, position, value))]
    return []


def compare_peaks(modules: Mapping[str, Scales]) -> Iterator[Problem]:
    """The modules whose largest weight is far from that of the model's median module."""
    ordered = sorted(scales.peak for scales in modules.values() if scales.peak)
    usual = ordered[len(ordered) // 2] if ordered else 0
    least, most = PLAUSIBLE_PEAKS
    least = max(least, SMALLER_THAN_PEERS * min(usual, 1))  # padding's scale of 1 inflates it
    most = min(most, LARGER_THAN_PEERS * usual) if usual < UNREMARKABLE_WEIGHT else 0
    most, most_throughout = max(most, UNREMARKABLE_WEIGHT), max(LARGER_THROUGHOUT * usual, 1)
    for name, scales in modules.items():
        peak = scales.peak
        if peak and (not least <= peak <= most or scales.least_peak > most_throughout):
            detail = f"The scales of {name} give weights of up to {peak:.3g}"
            if least < usual < UNREMARKABLE_WEIGHT:
                detail += f", where {usual:.3g} is usual"
            yield damage.OUTLYING_SCALE.at(name, detail)


def find_extremes(tensors: Sequence[Tensor], dtype: str) -> Iterator[Extremes]:
    """Of each of these scales, which have one size. Small ones are reduced together."""
    bits, stored = FLOAT_BITS[dtype], [tensor.raw() for tensor in tensors]
    if len(stored[0]) > STRIP_BYTES:
        for data in stored:
            yield reduce(or_, (bits.extremes(block[None])[0] for block in blocks(data)))
    else:
        for some in strips(len(stored), len(stored[0])):
            yield from bits.extremes(np.concatenate(stored[some]).reshape(-1, len(stored[0])))


class ScaleCheck:
    """A quantized module's weight scales. Codes are read only where a scale looks wrong."""

    def __init__(self, weight: Format, extremes: Extremes) -> None:
        self._weight = weight
        self._extremes = extremes
        self._scheme = weight.spec.scheme
        self._tensor = as_stored(weight.parts[weight.scale])
        self._bits = FLOAT_BITS[weight.spec.dtype]
        suffixes = _input_suffixes(type(weight))
        self._input_scales = [weight.parts[each] for each in suffixes if each in weight.parts]
        self.scales: Scales | None = None

    def run(self) -> Iterator[Problem]:
        """Sets `scales` if the scales are finite."""
        bits, raw = self._bits, self._tensor.raw
        least, most = self._extremes.least, self._extremes.most
        if most >= bits.non_finite:
            yield self._problem(damage.NON_FINITE_SCALE, *bits.search(raw(), bits.non_finite))
            return
        if problem := self._check_global_scale():
            yield problem
            return
        overall, *factors = self._multipliers([1, bits.value(least), bits.value(most)])
        if least == 0 and isinf(factors[0]):
            yield self._problem(damage.NON_FINITE_SCALE, *bits.search(raw(), 0, 0))
            return
        low, high = sorted(factors)
        code = _largest_code(self._scheme)
        least_peak = low * code if prod(self._tensor.shape) >= MANY_SCALES else 0
        peak, global_factor = high * code, overall if self._scheme.global_scale else None
        self.scales = Scales(high, least_peak, peak, global_factor, self._input_scale())

        if self._extremes.has_negative and not _allows_negative_scales(self._weight):
            negative = raw().view(bits.unsigned) > bits.magnitude + 1
            yield self._problem(damage.NEGATIVE_SCALE, int(negative.argmax()), int(negative.sum()))
        if least == 0:
            yield from self._check_zeros()
        is_even = high < OUTLIER_GAP * low and peak <= LARGEST_WEIGHT
        if peak > UNREMARKABLE_WEIGHT and not is_even:
            peaks = self._live_peaks()
            self.scales = structs.replace(self.scales, peak=float(peaks.max()))
            yield from self._check_large(peaks)

    def check_inputs(self) -> Iterator[Problem]:
        for tensor in self._input_scales:
            kind = damage.BAD_ACTIVATION_SCALE
            yield from check_activation_scale(self._weight.module, tensor.name, tensor, kind)

    def _multipliers(self, scales: list[float]) -> list[float]:
        if self._weight.has_plain_scales and self._bits.dtype != "F64":  # float32 holds them
            return scales
        return list(self._weight.multipliers(np.array(scales)).tolist())

    def _input_scale(self) -> float | None:
        for tensor in self._input_scales:
            if tensor.shape in ((), (1,)):
                return _numbers(tensor)[0]
        return None

    def _check_global_scale(self) -> Problem | None:
        weight = self._weight
        if not self._scheme.global_scale:
            return None
        tensor = weight.parts[companion_suffixes(weight.spec.encoding)["weight_global_scale"]]
        value = float(tensor.array().reshape(-1)[0])
        if 0 < value < inf:
            return None
        kind = damage.ZERO_SCALE if isfinite(value) else damage.NON_FINITE_SCALE
        return kind.at(weight.module, quote(tensor.name, tensor.shape, 0, value))

    def _check_zeros(self) -> Iterator[Problem]:
        zero = self._weight.scales.view(self._bits.unsigned) & self._bits.magnitude == 0
        lost = self._tiles_with(live_codes, zero)
        if lost.any() and not zero.all():  # padding may be zero bytes, whatever those decode to
            lost = self._tiles_with(Format.codes, lost)
        if lost.any():
            kind = (
                damage.UNDERFLOWED_SCALE if self._may_underflow(zero, lost) else damage.ZERO_SCALE
            )
            detail = f"{self._describe(int(lost.argmax()))} is 0, over codes that are not"
            yield kind.at(self._weight.module, detail, int(lost.sum()))

    def _may_underflow(self, zero: Array, lost: Array) -> bool:
        """Weights too small for a float16 scale fill a row or a group, not one tile of both."""
        if self._bits.dtype not in _UNDERFLOWING_DTYPES or zero.all():
            return False
        if self._bits.dtype != "F16":
            return True
        sound = np.abs(self._weight.scales) >= np.finfo(np.float16).smallest_normal
        rows, groups = sound.mean(axis=1, keepdims=True) >= 0.5, sound.mean(axis=0) >= 0.5
        return not (lost & rows & groups).any()

    def _live_peaks(self) -> Array:
        with np.errstate(all="ignore"):
            peaks: Array = np.abs(self._weight.factors) * _largest_code(self._scheme)
        large = peaks > UNREMARKABLE_WEIGHT
        is_padding = large & ~self._tiles_with(live_codes, large)  # a scale of 1 over zeros
        peaks[is_padding] = 0
        return peaks

    def _check_large(self, peaks: Array) -> Iterator[Problem]:
        position, peak = int(peaks.argmax()), float(peaks.max())
        if peak <= UNREMARKABLE_WEIGHT:
            return
        detail = f"{self._describe(position)} gives weights of up to {peak:.3g}"
        if peak > LARGEST_WEIGHT:
            count = int((peaks > LARGEST_WEIGHT).sum())
            yield damage.HUGE_WEIGHT.at(self._weight.module, detail, count)
            return
        usual = float(np.median(peaks[peaks > 0]))
        outliers = peaks > max(OUTLIER_RATIO * usual, UNREMARKABLE_WEIGHT)
        if outliers.any() and peaks[outliers].min() > OUTLIER_GAP * peaks[~outliers].max():
            detail += f", where {usual:.3g} is usual"
            yield damage.OUTLYING_SCALE.at(self._weight.module, detail, int(outliers.sum()))

    def _tiles_with(self, read: Callable[[Format, slice, slice], Array], wanted: Array) -> Array:
        """Of the `wanted` scales, those that cover a code for which `read` is not zero."""
        weight = self._weight
        (height, width), (tile_rows, tile_columns) = (
            weight.spec.shape,
            self._scheme.tile(weight.spec.shape),
        )
        live = np.zeros_like(wanted)
        wanted_rows = np.logical_or.reduce(wanted, axis=1)
        index = weight.group_index
        order = None if index is None else np.argsort(index, kind="stable")
        # Only the columns under a wanted scale are unpacked, which keeps padded modules quick.
        groups = np.flatnonzero(wanted.any(axis=0)) if order is None else np.arange(live.shape[1])
        span = slice(int(groups[0]), int(groups[-1]) + 1)
        columns = slice(span.start * tile_columns, min(span.stop * tile_columns, width))
        starts = np.arange(0, columns.stop - columns.start, tile_columns)
        for rows in strips(height, columns.stop - columns.start, multiple=8):
            tiles = np.arange(rows.start, rows.stop) // tile_rows
            if wanted_rows[tiles].any():
                flags = read(weight, rows, columns)
                flags = flags if order is None else flags[:, order]
                found_rows, found = np.nonzero(np.logical_or.reduceat(flags, starts, axis=1))
                live[tiles[found_rows], span.start + found] = True
        live &= wanted
        return live

    def _describe(self, position: int) -> str:
        """Names a scale by its position in the grid of `[outputs, groups]`."""
        row, group = divmod(position, self._weight.spec.grid[1])
        tile_rows = self._scheme.tile(self._weight.spec.shape)[0]
        if self._weight.spec.grid == (1, 1):
            return self._tensor.name
        return f"{self._tensor.name} for row {row * tile_rows}, group {group}"

    def _problem(self, kind: Problem, position: int, instances: int) -> Problem:
        bits, tensor = self._bits, self._tensor
        value = bits.value(tensor.raw().view(bits.unsigned)[position])
        detail = quote(tensor.name, tensor.shape, position, value)
        return kind.at(self._weight.module, detail, instances)


@cache
def _input_suffixes(format: type[Format]) -> list[str]:
    return list(dict.fromkeys(format.companion_names.get(role, role) for role in _INPUT_SCALES))


def _numbers(tensor: Values) -> list[float]:
    with np.errstate(invalid="ignore"):  # casting a signalling NaN raises a flag
        return list(tensor.array().reshape(-1).astype(np.float64).tolist())


def _largest_code(scheme: Scheme) -> float:
    return float(scheme.midpoint) if scheme.type == "int" else {4: 6.0, 8: 448.0}[scheme.bits]


def _allows_negative_scales(weight: Format) -> bool:
    """AutoRound negates half its scales, which only weight-only integer kernels handle."""
    return weight.spec.scheme.type == "int" and weight.spec.encoding.activations is None
