"""Chooses how much to sample, and fetches it from the Hub in few enough requests."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from repack.checkpoint.ranges import ByteSpan, SparseCopy
from repack.checkpoint.tensor import DTYPE_BITS, Tensor
from repack.formats.spec import ceil_div
from repack.model.model import Model, read_model
from repack.model.module import Module
from repack.validate.samples.bands import (
    ROWS,
    SEED,
    Bands,
    banded_parts,
    can_fetch_bands,
    stored_spans,
)
from repack.validate.samples.pairs import LONGEST_VECTOR, Pair, VectorPair
from repack.validate.samples.result import Reason
from repack.validate.samples.sampling import Sampling
from repack.wording import layer_of

REQUESTS = 2_300
"""Without a token the Hub allows 3,000 in five minutes, and the headers take some."""

MOST_REMOTE_BANDS = 8
MANY_MODULES = 2_000
BANDS_OF_MANY = 8


class Side:
    """The model or its base. A remote one is read from a sparse copy."""

    def __init__(self, model: Model, scratch: Path) -> None:
        self.model, self.copy = model, None
        if model.checkpoint.store.folder is None:
            scratch.mkdir()
            self.copy = SparseCopy(model.checkpoint, scratch)
            self.model = read_model(self.copy.checkpoint)

    def can_sample(self, module: Module) -> bool:
        return self.copy is None or can_fetch_bands(module.weight())

    def requests_per_band(self, module: Module) -> int:
        return len(banded_parts(module.weight())) if self.copy else 0


def choose_sample(
    pairs: list[Pair], ours: Side, theirs: Side
) -> tuple[list[Pair], Bands, dict[Reason, list[str]]]:
    """The modules to sample, how, and by their reason those that are left out."""
    if not (ours.copy or theirs.copy):
        return pairs, Bands(ROWS if len(pairs) < MANY_MODULES else BANDS_OF_MANY), {}
    costs = {
        pair: ours.requests_per_band(pair.ours) + theirs.requests_per_band(pair.theirs)
        for pair in pairs
        if ours.can_sample(pair.ours) and theirs.can_sample(pair.theirs)
    }
    chosen = _with_fewer_experts(costs)
    count = 1 + REQUESTS // max(sum(costs[pair] for pair in chosen), 1)
    left_out = {
        Reason.SCATTERED: [pair.name for pair in pairs if pair not in costs],
        Reason.RATE_LIMIT: [pair.name for pair in costs if pair not in chosen],
    }
    bands = Bands(min(max(count, 2), MOST_REMOTE_BANDS), is_remote=True)
    return [pair for pair in pairs if pair in chosen], bands, left_out


def _with_fewer_experts(costs: dict[Pair, int]) -> set[Pair]:
    if sum(costs.values()) <= REQUESTS:
        return set(costs)
    experts: dict[str, dict[str, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    chosen = set()
    for pair in costs:
        if pair.block.rpartition(".")[2].isdecimal() and f"{pair.block}." != layer_of(pair.name):
            experts[layer_of(pair.name)][pair.block].append(pair)
        else:
            chosen.add(pair)
    fixed = sum(costs[pair] for pair in chosen)
    # An expert without its neighbours shares no request with them, at either end.
    share = (REQUESTS - fixed) / max(2 * (sum(costs.values()) - fixed), 1)
    draw = random.Random(SEED)
    for blocks in experts.values():
        for block in draw.sample(list(blocks), max(1, int(share * len(blocks)))):
            chosen.update(blocks[block])
    return chosen


def fetch_sample(
    pairs: Sequence[Pair],
    vectors: Sequence[VectorPair],
    sampling: Sampling,
    ours: Side,
    theirs: Side,
) -> None:
    def spans(is_ours: bool) -> Iterator[ByteSpan]:
        for pair in pairs:
            rows, columns = sampling.positions(pair)
            if is_ours:
                rows, columns = pair.our_rows(rows), pair.our_columns(columns)
            yield from stored_spans((pair.ours if is_ours else pair.theirs).weight(), rows, columns)
        yield from (_start_of(vector.ours if is_ours else vector.theirs) for vector in vectors)

    for side in (ours, theirs):
        if side.copy:
            side.copy.fetch(spans(side is ours))


def _start_of(tensor: Tensor) -> ByteSpan:
    most = ceil_div(LONGEST_VECTOR * DTYPE_BITS[tensor.dtype], 8)
    return ByteSpan.of(tensor)._replace(stop=tensor.offset + min(tensor.nbytes, most))
