"""Judges one layer against the base's. Smoothing and reordering never reach beyond a layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repack.arrays import Array
from repack.errors import CheckpointError
from repack.validate.samples.match import ModuleMatch, match_module
from repack.validate.samples.pairs import Pair, VectorPair
from repack.validate.samples.reordering import in_base_order
from repack.validate.samples.rounding import rounds_base
from repack.validate.samples.sample import PART_GAIN, WHOLE_GAIN, Sample, relative_error
from repack.validate.samples.sampling import Sampling

CAST_ERROR = 0.005
"""More than a change of dtype moves a vector."""

TIE = 1.0001
CLEAR_FIT = 6
"""Standard errors by which smoothing's factors must fit, for that to be no chance."""


class Smoothing(NamedTuple):
    """What a changed norm would have multiplied the next modules' columns by."""

    norm: VectorPair
    adds_one: bool
    """The norm is taken to multiply by one plus its weight."""

    factors: Array


@dataclass
class LayerMatch:
    modules: list[ModuleMatch] = field(default_factory=list)
    vectors: dict[VectorPair, float] = field(default_factory=dict)
    """The error of each vector that smoothing does not account for."""

    smoothed_norms: dict[VectorPair, float] = field(default_factory=dict)
    """The errors of the others. Faint factors can fit by chance."""

    is_smoothed: bool = False
    """Undoing some factors brought a module clearly nearer to the base's."""

    plain_smoothed_norms: list[str] = field(default_factory=list)
    """Norms whose weight itself, and not one plus it, was divided by smoothing's factors."""


def match_layer(
    pairs: Sequence[Pair], vectors: Sequence[VectorPair], sampling: Sampling
) -> LayerMatch:
    with np.errstate(all="ignore"):
        return _LayerMatcher(pairs, vectors, sampling).match()


class _LayerMatcher:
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

    def _possible_smoothings(self) -> Iterator[Smoothing]:
        for vector, error in self._errors.items():
            if error > CAST_ERROR and vector.name.endswith("weight"):
                ours, theirs = vector.values
                for adds_one in (False, True) if self._sampling.has_offset_norms else (False,):
                    factors = (theirs + adds_one) / (ours + adds_one)
                    yield Smoothing(vector, adds_one, np.where(np.isfinite(factors), factors, 1))

    def _match_block(self, samples: dict[Pair, Sample]) -> None:
        output = next((pair for pair in samples if pair.ends_attention or pair.ends_mlp), None)
        moved = in_base_order(samples, output, self._sampling) if output else {}
        smoothings, stored = {}, samples | moved
        for pair, sample in stored.items():
            samples[pair], smoothings[pair] = self._unsmoothed(pair, sample)
        matches = {pair: match_module(pair, sample) for pair, sample in samples.items()}
        if output and any(match.state == "rescaled" for match in matches.values()):
            self._undo_smoothing_between(samples, matches, output)
        for pair, match in matches.items():
            if (smoothing := smoothings[pair]) and match.state == "matches":
                self._account_for_norm(smoothing)
                self._result.is_smoothed |= _is_clearly_nearer(samples[pair], stored[pair])
            if match.state == "matches" and not (pair in moved or self._result.is_smoothed):
                match.rounds_base = rounds_base(pair, stored[pair], self._sampling)
            self._account_for_bias(
                pair, samples[pair], has_moved=pair in moved and pair is not output
            )
        self._result.modules += matches.values()

    def _unsmoothed(self, pair: Pair, sample: Sample) -> tuple[Sample, Smoothing | None]:
        """The sample with the factors of the norm that explains its columns best, if any does."""
        fitting = [each for each in self._smoothings if len(each.factors) == pair.shape[1]]
        if not fitting:
            return sample, None
        options = [sample, *(sample.expecting(each.factors[sample.columns]) for each in fitting)]
        # Rows may have factors of their own, so the columns' shape decides, and size breaks a tie.
        misfits = np.array([each.expecting(each.row_gains[:, None]).distance for each in options])
        tied = np.flatnonzero(~(misfits > TIE * misfits.min()))
        best = min(tied.tolist(), key=lambda place: options[place].distance)
        return options[best], fitting[best - 1] if best else None

    def _undo_smoothing_between(
        self, samples: dict[Pair, Sample], matches: dict[Pair, ModuleMatch], output: Pair
    ) -> None:
        """Smoothing divides a module's rows by what it multiplies the output's columns by."""
        last, end = samples[output], matches[output]
        smoothed_rows = {}
        for pair, sample in samples.items():
            fed = self._fed_columns(pair, sample.rows, output.shape[1])
            is_seen = np.isin(fed, last.columns[last.related_columns]) & sample.related_rows
            if pair is not output and is_seen.any():
                opposite = last.column_gains[np.searchsorted(last.columns, fed[is_seen])]
                drift = np.log(sample.row_gains[is_seen] * opposite)
                smoothed_rows[pair] = drift, np.where(fed >= 0, sample.row_gains, 1)[:, None]

        def undo(pair: Pair) -> None:
            factors = last.column_gains if pair is output else smoothed_rows[pair][1]
            matches[pair] = match_module(pair, samples[pair].expecting(factors))

        related = [pair for pair in smoothed_rows if matches[pair].is_related and end.is_related]
        if related:
            feeder = min(related, key=lambda pair: np.abs(smoothed_rows[pair][0]).mean())
            if _cancels(smoothed_rows[feeder][0]):
                undo(feeder)
                undo(output)
                self._result.is_smoothed = True
                return
        suspects = [pair for pair in smoothed_rows if matches[pair].state == "rescaled"]
        if end.state == "rescaled" and suspects:
            feeder = min(suspects, key=lambda pair: smoothed_rows[pair][0].std())
            matches[feeder].partner, end.partner = output.name, feeder.name
        elif not end.is_related:  # what is damaged cannot vouch for its neighbour, or accuse it
            for pair, sample in samples.items():
                if matches[pair].state == "rescaled":
                    matches[pair] = match_module(pair, sample.expecting(sample.row_gains[:, None]))
        elif end.state == "rescaled" and not all(match.is_related for match in matches.values()):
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

    def _account_for_norm(self, smoothing: Smoothing) -> None:
        if (norm := smoothing.norm) in self._errors:
            self._result.smoothed_norms[norm] = self._errors.pop(norm)
            if not smoothing.adds_one:
                self._result.plain_smoothed_norms.append(norm.name)
        if (bias := self._by_name.get(norm.name.removesuffix("weight") + "bias")) in self._errors:
            ours, theirs = bias.values
            if ours.shape == smoothing.factors.shape:
                error = relative_error(ours * smoothing.factors, theirs)
                self._errors[bias] = min(self._errors[bias], error)

    def _account_for_bias(self, pair: Pair, sample: Sample, *, has_moved: bool) -> None:
        """A bias goes with its module's rows, whether they were smoothed or sorted."""
        bias = self._by_name.get(f"{pair.name}.bias")
        if bias in self._errors and len(bias.values[0]) == pair.shape[0]:
            ours, theirs = (each[sample.rows] for each in bias.values)
            smoothed = relative_error(ours, theirs * sample.row_gains)
            if has_moved or smoothed < relative_error(ours, theirs) / 2:
                del self._errors[bias]


def _cancels(drift: Array) -> bool:
    is_centred = abs(np.median(drift)) < np.log(WHOLE_GAIN)
    return bool(is_centred and np.quantile(np.abs(drift), 0.9) < np.log(PART_GAIN))


def _is_clearly_nearer(sample: Sample, other: Sample) -> bool:
    return other.distance**2 > sample.distance**2 * (1 + CLEAR_FIT**2 / sample.ours.size)
