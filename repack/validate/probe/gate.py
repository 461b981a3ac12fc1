"""How far a model may move from its base, and whether the text so far settles that."""

import math
from dataclasses import dataclass

from repack.model.model import Model
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.result import Divergence

RUINED_KL = 2.0
WARNING_KL = {8: 0.15, 0: 0.6}
"""By the fewest bits that a weight or an activation must have."""

STANDARD_ERRORS = 3
OPENING_BIAS = 2
"""The first tokens of a passage have little context, and diverge up to this much more or less."""


@dataclass(frozen=True)
class Gate:
    bits: int
    max_kl: float | None
    max_perplexity_ratio: float | None

    @classmethod
    def of(cls, model: Model, options: ProbeOptions) -> "Gate":
        encodings = {m.spec.encoding for m in model.modules.values() if m.spec}
        schemes = (s for e in encodings for s in (e.weights, e.activations) if s)
        bits = min((scheme.bits for scheme in schemes), default=16)
        return cls(bits, options.max_kl, options.max_perplexity_ratio)

    @property
    def is_users(self) -> bool:
        return self.max_kl is not None or self.max_perplexity_ratio is not None

    @property
    def warning_kl(self) -> float:
        return next(kl for fewest, kl in WARNING_KL.items() if self.bits >= fewest)

    def is_near_limit(self, found: Divergence, bias: float = OPENING_BIAS) -> bool:
        """Whether the figures of a longer text could lie on the other side of a limit."""
        limits = (self.warning_kl, RUINED_KL) if self.max_kl is None else (self.max_kl,)
        if any(_spans(found.kl_mean, found.kl_error, bias, limit) for limit in limits):
            return True
        ratio, limit = found.perplexity_ratio, self.max_perplexity_ratio
        if limit is None or not 0 < ratio < math.inf:
            return False
        return _spans(math.log(ratio), found.perplexity_ratio_error / ratio, bias, math.log(limit))


def _spans(mean: float, error: float, bias: float, limit: float) -> bool:
    low, high = sorted((mean / bias, mean * bias))
    return low - STANDARD_ERRORS * error < limit < high + STANDARD_ERRORS * error
