"""Scores windows of tokens: one pass over the weights for each batch, and logits in pieces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from repack.arrays import Array
from repack.formats.spec import ceil_div
from repack.runtime.padding import PaddedBatch
from repack.runtime.runtime import Runtime
from repack.workers import Progress, no_progress

BLOCKS_PER_PIECE = 64  # float32 copies of the logits are made a block at a time
COMPARED_POSITIONS = 128

Row = tuple[int, ...]


class Window(NamedTuple):
    ids: Sequence[int]
    start: int
    """Tokens before this one are only context. It is 1 or more."""

    @property
    def scored(self) -> Sequence[int]:
        return self.ids[self.start :]


class Predictions(NamedTuple):
    """For each scored token of a window. The last three are there only if a base was given."""

    losses: Array
    guesses: Array
    base_losses: Array | None = None
    base_guesses: Array | None = None
    kl: Array | None = None


@dataclass
class Scorer:
    runtime: Runtime
    base: Runtime | None = None
    progress: Progress = no_progress
    label: str = "Scoring"
    divergence: list[float] = field(default_factory=list)
    """The relative error of each layer's output against the base's, in the first batch."""

    _done: int = 0
    _total: int = 0

    def score(self, windows: Sequence[Window]) -> list[Predictions]:
        users: dict[Row, list[int]] = defaultdict(list)  # one-token choices share their input
        for number, window in enumerate(windows):
            users[tuple(window.ids[:-1])].append(number)
        compute = self.runtime.compute
        batches = plan_batches(list(users), compute.pass_tokens, compute.pass_overhead)
        layers = sum(len(runtime.layers) for runtime in (self.runtime, self.base) if runtime)
        self._done, self._total = 0, layers * sum(len(b) * len(b[0]) for b in batches)

        results: dict[int, Predictions] = {}
        for batch in batches:
            placed = [(place, number) for place, row in enumerate(batch) for number in users[row]]
            scored = self._score_batch(batch, [(place, windows[n]) for place, n in placed])
            results.update(zip((number for _, number in placed), scored, strict=True))
        return [results[number] for number in range(len(windows))]

    def _score_batch(self, batch: list[Row], placed: list[tuple[int, Window]]) -> list[Predictions]:
        width, device = len(batch[0]), self.runtime.compute.device
        padded = PaddedBatch(batch, device)
        spans = (place * width + torch.arange(w.start - 1, len(w.ids) - 1) for place, w in placed)
        positions = torch.cat(list(spans)).to(device)
        targets = torch.tensor([token for _, w in placed for token in w.scored], device=device)

        hidden, states = self._forward(self.runtime, padded, positions)
        blocks = [self._log_probabilities(self.runtime, hidden)]
        if self.base:
            hidden, base_states = self._forward(self.base, padded, positions)
            blocks.append(self._log_probabilities(self.base, hidden))
            self.divergence = self.divergence or _relative_errors(states, base_states)

        measured, done = [], 0
        for pair in zip(*blocks, strict=True):
            wanted = targets[done : done + len(pair[0])]
            done += len(wanted)
            measured.append(_measure(pair, wanted))
        self.runtime.peaks.collect()
        ends = np.cumsum([len(window.scored) for _, window in placed])[:-1]
        columns = (torch.cat(column).cpu().numpy() for column in zip(*measured, strict=True))
        return [
            Predictions(*each) for each in zip(*(np.split(c, ends) for c in columns), strict=True)
        ]

    def _forward(
        self, runtime: Runtime, batch: PaddedBatch, positions: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The last hidden states at `positions`, and a sample of each layer's."""
        states = []
        sampled = positions[:: ceil_div(len(positions), COMPARED_POSITIONS)]

        def on_layer(name: str, hidden: torch.Tensor) -> None:
            if self.base and not self.divergence and hidden.shape[:2] == batch.ids.shape:
                states.append(hidden.flatten(0, 1)[sampled].flatten(1))
            self._done += batch.ids.numel()
            self.progress(self.label, min(self._done, self._total), self._total)

        runtime.on_layer = on_layer
        try:
            return runtime.hidden_states(batch).flatten(0, 1)[positions], states
        finally:
            runtime.on_layer = None

    def _log_probabilities(self, runtime: Runtime, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        block = max(1, runtime.compute.piece_logits // self.runtime.vocabulary // BLOCKS_PER_PIECE)
        for piece in torch.split(hidden, block * BLOCKS_PER_PIECE):
            for logits in torch.split(runtime.logits(piece), block):
                yield logits.log_softmax(dim=-1, dtype=torch.float32)


def plan_batches(rows: Sequence[Row], most_tokens: int, overhead: int) -> list[list[Row]]:
    """Longest first. A batch ends when it is full, or when padding would cost more than a pass."""
    batches: list[list[Row]] = []
    for taken, row in enumerate(sorted(rows, key=len, reverse=True)):
        if batches:
            width = len(batches[-1][0])
            room = min(most_tokens // width - len(batches[-1]), len(rows) - taken)
            if room > 0 and (width - len(row)) * room <= overhead:
                batches[-1].append(row)
                continue
        batches.append([row])
    return batches


def _measure(models: Sequence[torch.Tensor], targets: torch.Tensor) -> list[torch.Tensor]:
    """The columns of `Predictions`, from the model's log-probabilities and perhaps the base's."""
    columns = []
    for logs in models:
        columns += [-logs.gather(1, targets[:, None])[:, 0], logs.max(dim=1).indices]
    if len(models) == 2:
        shared = min(logs.shape[1] for logs in models)  # either vocabulary may be padded
        own, base = (logs[:, :shared] for logs in models)
        chances = base.exp()
        columns.append(torch.where(chances == 0, 0, chances * (base - own)).sum(dim=1))
    return columns


def _relative_errors(states: list[torch.Tensor], base_states: list[torch.Tensor]) -> list[float]:
    """Averaged over tokens, since a few tokens have states far larger than all the others'."""
    if [state.shape for state in states] != [state.shape for state in base_states]:
        return []
    pairs = ((own.float(), base.float()) for own, base in zip(states, base_states, strict=True))
    errors = ((own - base).norm(dim=1) / base.norm(dim=1).clamp(min=1e-20) for own, base in pairs)
    return [error.mean().item() for error in errors]
