"""Judges one layer against the base's. Smoothing and reordering never reach beyond a layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from repack.checkpoint.tensor import Array
from repack.errors import CheckpointError
from repack.validate.samples.bands import Bands, is_stored_by_columns, read_rows
from repack.validate.samples.pairs import Pair, VectorPair
from repack.validate.samples.sample import PART_GAIN, WHOLE_GAIN, Sample, relative_error

State = Literal["matches", "zero", "unrelated", "rescaled"]

CAST_ERROR = 0.005
"""More than a change of dtype moves a vector."""

TIE = 1.0001


@dataclass(eq=False)
class ModuleMatch:
    pair: Pair
    state: State
    error: float
    noise: float
    sketches: tuple[Array, Array]
    part: str = ""
    """Where it is in that state, if not everywhere."""

    gain: float | None = None
    """The factor that it is off by, if one factor tells it."""

    partner: str | None = None
    """A module that it was smoothed with. Either of the two may be the one at fault."""

    @property
    def is_related(self) -> bool:
        return self.state in ("matches", "rescaled")


@dataclass
class LayerMatch:
    modules: list[ModuleMatch] = field(default_factory=list)
    vectors: dict[VectorPair, float] = field(default_factory=dict)
    """The error of each vector that smoothing does not account for."""

    plain_smoothed_norms: list[str] = field(default_factory=list)
    """Norms whose weight itself, and not one plus it, was divided by smoothing's factors."""


@dataclass(frozen=True)
class Sampling:
    bands: Bands
    ours_is_remote: bool
    theirs_is_remote: bool
    head_size: int

    def positions(self, pair: Pair) -> tuple[Array, Array]:
        sides = ((pair.ours, self.ours_is_remote), (pair.theirs, self.theirs_is_remote))
        is_banded = any(
            is_remote and is_stored_by_columns(side.weight()) for side, is_remote in sides
        )
        height, width = pair.shape
        rows = self.bands.rows(height, inner=pair.is_vocabulary)
        return rows, self.bands.columns(width) if is_banded else np.arange(width)

    def take(self, pair: Pair, our_rows: Array | None = None) -> Sample:
        rows, columns = self.positions(pair)
        our_rows = pair.our_rows(rows) if our_rows is None else our_rows
        weight, our_columns = pair.ours.weight(), pair.our_columns(columns)
        ours = read_rows(weight, our_rows)[:, our_columns]
        theirs = read_rows(pair.theirs.weight(), rows)[:, columns]
        steps = None
        if (scheme := weight.spec.encoding.weights) and scheme.type == "int":
            grid = np.abs(weight.factors[our_rows // scheme.tile(weight.spec.shape)[0]])
            steps = grid[:, weight.column_groups[our_columns]]
        return Sample(ours, theirs, rows, columns, steps)


def match_layer(
    pairs: Sequence[Pair], vectors: Sequence[VectorPair], sampling: Sampling
) -> LayerMatch:
    with np.errstate(all="ignore"):
        return _Layer(pairs, vectors, sampling).match()


class _Layer:
    def __init__(self, pairs: Sequence[Pair], vectors: Sequence[VectorPair], sampling: Sampling):
        self._sampling = sampling
        self._blocks: dict[str, list[Pair]] = defaultdict(list)
        for pair in pairs:
            self._blocks[pair.block].append(pair)
        self._errors = {vector: relative_error(*vector.values) for vector in vectors}
        self._by_name = {vector.name: vector for vector in vectors}
        self._smoothings = list(self._possible_smoothings())
        self._result = LayerMatch()

    def match(self) -> LayerMatch:
        for block in self._blocks.values():
            samples = {}
            for pair in block:
                with suppress(CheckpointError):  # the scan says why it does not decode
                    samples[pair] = self._sampling.take(pair)
            self._match_block(samples)
        self._result.vectors = self._errors
        return self._result

    def _possible_smoothings(self) -> Iterator[tuple[VectorPair, int, Array]]:
        """For each changed norm, the factors that the next modules' columns would have."""
        for vector, error in self._errors.items():
            if error > CAST_ERROR and vector.name.endswith("weight"):
                ours, theirs = vector.values
                for offset in (0, 1):  # some norms multiply by one plus their weight
                    factors = (theirs + offset) / (ours + offset)
                    yield vector, offset, np.where(np.isfinite(factors), factors, 1)

    def _match_block(self, samples: dict[Pair, Sample]) -> None:
        output = next((pair for pair in samples if pair.ends_block), None)
        is_reordered = False
        if (
            output
            and samples[output].is_unrelated
            and (sorted_ := self._reordered(samples, output))
        ):
            samples, is_reordered = samples | sorted_, True
        norms = {}
        for pair in samples:
            samples[pair], norms[pair] = self._unsmoothed(pair, samples[pair])
        matches = {pair: _match(pair, sample) for pair, sample in samples.items()}
        if output:
            self._settle_trades(samples, matches, output)
        for pair, match in matches.items():
            self._excuse_vectors(match, samples[pair], norms[pair], is_reordered)
        self._result.modules += matches.values()

    def _unsmoothed(
        self, pair: Pair, sample: Sample
    ) -> tuple[Sample, tuple[VectorPair, int] | None]:
        """The sample with the factors of the norm that explains its columns best, if any does."""
        options: list[tuple[Sample, tuple[VectorPair, int] | None]] = [(sample, None)]
        options += [
            (sample.expecting(factors[sample.columns]), (norm, offset))
            for norm, offset, factors in self._smoothings
            if len(factors) == pair.shape[1]
        ]
        if len(options) == 1:
            return options[0]
        # Rows may have factors of their own, so the columns' shape decides, and size breaks a tie.
        misfits = [each.expecting(each.row_gains[:, None]).distance for each, _ in options]
        tied = (
            o for o, misfit in zip(options, misfits, strict=True) if not misfit > TIE * min(misfits)
        )
        return min(tied, key=lambda option: option[0].distance)

    def _reordered(self, samples: dict[Pair, Sample], output: Pair) -> dict[Pair, Sample]:
        """The block with its channels back in the base's order, if sorting act-order moved them."""
        width, last = output.shape[1], samples[output]
        feeders = [p for p in samples if p is not output and p.shape[0] in (width, 2 * width)]
        if self._sampling.ours_is_remote or len(last.columns) < width or not feeders:
            return {}
        sizes = np.linalg.norm(last.theirs, axis=1, keepdims=True) + np.float32(1e-30)
        candidates = last.ours / sizes
        candidates = np.nan_to_num(candidates / np.linalg.norm(candidates, axis=0))

        def place(channels: Array) -> Array:
            best: Array = ((last.theirs / sizes)[:, channels].T @ candidates).argmax(axis=1)
            return best

        found = {}
        for pair in feeders:
            half, channels = np.divmod(samples[pair].rows, width)
            rows = pair.our_rows(half * width + place(channels))
            found[pair] = _without_strays(self._sampling.take(pair, rows))
        if not any(sample.rows.size > len(samples[p].rows) / 2 for p, sample in found.items()):
            return {}
        channels = np.unique(np.concatenate([each.rows % width for each in found.values()]))
        places = place(channels)
        steps = None if last.steps is None else last.steps[:, places]
        moved = Sample(last.ours[:, places], last.theirs[:, channels], last.rows, channels, steps)
        healthy = {p: s for p, s in found.items() if s.rows.size > len(samples[p].rows) / 2}
        return healthy | {output: moved}

    def _settle_trades(
        self, samples: dict[Pair, Sample], matches: dict[Pair, ModuleMatch], output: Pair
    ) -> None:
        """Smoothing divides a module's rows by what it multiplies the output's columns by."""
        last, end = samples[output], matches[output]
        if all(match.state != "rescaled" for match in matches.values()):
            return
        trades = {}
        for pair, sample in samples.items():
            fed = self._fed_columns(pair, sample.rows, output.shape[1])
            if pair is not output and (is_seen := np.isin(fed, last.columns)).any():
                opposite = last.column_gains[np.searchsorted(last.columns, fed[is_seen])]
                drift = np.log(sample.row_gains[is_seen] * opposite)
                trades[pair] = drift, np.where(fed >= 0, sample.row_gains, 1)[:, None]

        def undo(pair: Pair) -> None:
            factors = last.column_gains if pair is output else trades[pair][1]
            matches[pair] = _match(pair, samples[pair].expecting(factors))

        related = [pair for pair in trades if matches[pair].is_related and end.is_related]
        if related:
            feeder = min(related, key=lambda pair: np.abs(trades[pair][0]).mean())
            if _cancels(trades[feeder][0]):
                undo(feeder)
                undo(output)
                return
        suspects = [pair for pair in trades if matches[pair].state == "rescaled"]
        if end.state == "rescaled" and suspects:
            feeder = min(suspects, key=lambda pair: trades[pair][0].std())
            matches[feeder].partner, end.partner = output.name, feeder.name
        elif not end.is_related:  # what is damaged cannot vouch for its neighbour, or accuse it
            for pair in suspects:
                undo(pair)
        elif end.state == "rescaled" and not all(matches[pair].is_related for pair in trades):
            undo(output)

    def _fed_columns(self, pair: Pair, rows: Array, width: int) -> Array:
        """The output's column that each row feeds, or -1. In a fused module those rows are last."""
        height, head = pair.shape[0], self._sampling.head_size
        if height >= width:
            return np.asarray(np.maximum(rows - (height - width), -1))
        if head and width % height == 0:  # each KV head serves a group of heads
            fed: Array = rows // head * head * (width // height) + rows % head
            return fed
        return np.full_like(rows, -1)

    def _excuse_vectors(
        self,
        match: ModuleMatch,
        sample: Sample,
        norm: tuple[VectorPair, int] | None,
        is_reordered: bool,
    ) -> None:
        """Takes out of `_errors` the vectors whose change this module makes up for."""
        if norm and match.state == "matches":
            vector, offset = norm
            if self._errors.pop(vector, None) and not offset:
                self._result.plain_smoothed_norms.append(vector.name)
            bias = self._by_name.get(vector.name.removesuffix("weight") + "bias")
            if bias in self._errors:
                factors = next(f for v, o, f in self._smoothings if (v, o) == norm)
                ours, theirs = bias.values
                self._errors[bias] = min(self._errors[bias], relative_error(ours * factors, theirs))
        bias = self._by_name.get(f"{match.pair.name}.bias")
        if bias in self._errors and len(bias.values[0]) == match.pair.shape[0]:
            ours, theirs = (each[sample.rows] for each in bias.values)
            is_traded = relative_error(ours, theirs * sample.row_gains) < self._errors[bias] / 2
            if is_traded or (is_reordered and not match.pair.ends_block):
                del self._errors[bias]


def _match(pair: Pair, sample: Sample) -> ModuleMatch:
    fitted = sample.freely_scaled
    match = ModuleMatch(pair, "matches", sample.error, fitted.noise, sample.sketches())
    if sample.is_zero:
        return replace(match, state="zero")
    if not np.isfinite(sample.ours).all() and np.isfinite(sample.theirs).all():
        return replace(match, state="unrelated")
    states: list[tuple[State, Array, Array]] = [
        ("unrelated", sample.unrelated_parts(0), sample.unrelated_parts(1)),
        ("zero", sample.zero_parts(0), sample.zero_parts(1)),
    ]
    for state, rows, blocks in states:
        if (
            rows.sum() > (state == "zero")
            or blocks.any()
            or (state == "unrelated" and sample.is_unrelated)
        ):
            return replace(match, state=state, part=_describe_part(sample, rows, blocks))
    if sample.has_right_size:
        return match
    gain = float(np.median(sample.row_gains))
    is_uniform = sample.expecting(np.array(gain, np.float32)).has_right_size
    is_uniform = is_uniform and not _varies(sample.column_gains)
    return replace(match, state="rescaled", gain=gain if is_uniform else None)


def _describe_part(sample: Sample, rows: Array, blocks: Array) -> str:
    """Nothing if it is the whole module."""
    if blocks.any() and not blocks.all() and (rows.all() or blocks.mean() >= rows.mean() == 0):
        return f"{blocks.sum()} of {len(blocks)} blocks of columns"
    if rows.any() and rows.mean() < 0.9:
        first, last = sample.rows[rows][[0, -1]]
        return f"{rows.sum()} of {len(rows)} sampled rows, between {first:,} and {last:,}"
    return ""


def _cancels(drift: Array) -> bool:
    is_centred = abs(np.median(drift)) < np.log(WHOLE_GAIN)
    return bool(is_centred and np.quantile(np.abs(drift), 0.9) < np.log(PART_GAIN))


def _varies(gains: Array) -> bool:
    """Whether these are the factors of smoothing, and not one factor with noise."""
    low, high = np.quantile(np.log(gains), [0.1, 0.9])
    return bool(high - low > 2 * np.log(WHOLE_GAIN))


def _without_strays(sample: Sample) -> Sample:
    """Less the rows that were looked for in the wrong place."""
    kept = ~(sample.unrelated_parts(0) | sample.zero_parts(0))
    steps = None if sample.steps is None else sample.steps[kept]
    return Sample(sample.ours[kept], sample.theirs[kept], sample.rows[kept], sample.columns, steps)
