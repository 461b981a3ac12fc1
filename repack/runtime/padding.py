"""Rows of tokens of several lengths, as one batch whose padding is never multiplied."""

from collections.abc import Callable, Sequence

import torch


class PaddedBatch:
    """No token sees what follows it, so padding needs no mask.

    A short row repeats itself, and each repeat takes the products of the token that it repeats.
    So padding holds only values that real text gives, and raises no peak.
    """

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        lengths = torch.tensor([[len(row)] for row in rows], device=device)
        columns = torch.arange(max(map(len, rows)), device=device)
        self._real = (columns < lengths).flatten().nonzero()[:, 0]
        self._origins = lengths.cumsum(0) - lengths + columns % lengths
        self.ids = torch.tensor([t for row in rows for t in row], device=device)[self._origins]

    def on_real_tokens(
        self, function: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor
    ) -> torch.Tensor:
        """`function` of `values`, where it treats each token by itself."""
        rows, width = self.ids.shape
        is_by_token = values.shape[:-1] == (rows, width) and rows != width
        if not is_by_token or len(self._real) == rows * width:
            return function(values)
        return function(values.flatten(0, 1)[self._real][None])[0][self._origins]
