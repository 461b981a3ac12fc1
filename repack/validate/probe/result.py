"""What the probe measured. The rules judge it, and reports show it."""

import math
from dataclasses import asdict, dataclass, field

from repack.checkpoint.json_file import Json, with_nulls

FLOAT16_MAX = 65504.0
COLLAPSED_SHARE = 0.75
CLEAR_EXCESS = 1.25
DOUBTFUL_EXCESS = 1.5
RUINED_EXCESS = 2.0
SHORTEST_LOOP = 16  # characters


@dataclass(frozen=True)
class Score:
    """How well some text was predicted. Errors are standard errors, for independent tokens."""

    tokens: int
    bytes: int
    loss: float
    """The mean negative log-likelihood of a token, in nats."""

    loss_error: float

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)

    @property
    def bits_per_byte(self) -> float:
        return self._per_byte(self.loss)

    @property
    def bits_per_byte_error(self) -> float:
        return self._per_byte(self.loss_error)

    def _per_byte(self, nats: float) -> float:
        return nats / math.log(2) * self.tokens / max(self.bytes, 1)

    def to_dict(self) -> Json:
        return {
            "perplexity": self.perplexity,
            "perplexity_error": self.perplexity * self.loss_error,
            "bits_per_byte": self.bits_per_byte,
            "bits_per_byte_error": self.bits_per_byte_error,
            "tokens": self.tokens,
            "bytes": self.bytes,
        }


@dataclass(frozen=True)
class PassageScore:
    name: str
    score: Score
    usual: float
    """The bits per byte of a small, healthy model that knows this kind of text."""

    @property
    def excess(self) -> float:
        """How many times the usual cost the model pays."""
        return self.score.bits_per_byte / self.usual


@dataclass(frozen=True)
class Guesses:
    """The model's first choice of next token, over all scored positions."""

    commonest: str
    share: float
    opening: str
    """The first few choices, as text."""


@dataclass(frozen=True)
class Completion:
    prompt: str
    output: str
    finished: bool = False
    """The model ended the output itself."""

    @property
    def is_looping(self) -> bool:
        """Whether all but the start of the output is one piece, said again and again."""
        return not self.finished and _repeats(self.output[len(self.output) // 4 :], times=3)

    @property
    def is_stuck(self) -> bool:
        """Whether the output is one token from its start. A server hides special ones."""
        if self.finished or self.output.isspace():  # small healthy models run into blank lines
            return False
        return not self.output or _repeats(self.output[1:], times=12)


@dataclass(frozen=True)
class Divergence:
    """The model against its base, on the same tokens. KL divergence is in nats."""

    kl_mean: float
    kl_error: float
    kl_median: float
    kl_p99: float
    kl_max: float
    top1_agreement: float
    top1_agreement_error: float
    perplexity_ratio: float
    perplexity_ratio_error: float
    diverging_layer: str | None
    """The first layer at which the difference between their hidden states jumps."""


@dataclass
class ProbeResult:
    score: Score | None = None
    """None if only an endpoint could be probed."""

    passages: list[PassageScore] = field(default_factory=list)
    """The passages that quality is judged by."""

    saw_every_kind: bool = False
    """Each of the probe's own passages was scored, so a specialist had its chance."""

    long_input: tuple[PassageScore, PassageScore] | None = None
    """The start and the end of the long passage."""

    repeat_cost: float | None = None
    """What a sentence costs when it comes again, as a share of what it cost at first."""

    guesses: Guesses | None = None
    samples: list[Completion] = field(default_factory=list)
    endpoint_samples: list[Completion] = field(default_factory=list)
    other_served_model: str | None = None
    """What the endpoint says that it runs, if that is not the checkpoint."""

    peaks: dict[str, float] = field(default_factory=dict)
    """The largest finite magnitude that entered or left each module, in the order they ran."""

    first_non_finite: tuple[str, bool] | None = None
    """The first module to meet NaN or infinity, and whether that was in its input."""

    tokenizes_otherwise: bool = False
    """The base cuts the same text into other tokens, so the two cannot be compared."""

    comparison: Divergence | None = None
    divergence: list[float] = field(default_factory=list)
    """The relative error of each layer's output against the base's."""

    device: str = ""
    dtype: str = ""
    """What the probe computed in, which is never float16."""

    notes: list[str] = field(default_factory=list)

    @property
    def highest_peak(self) -> tuple[str, float] | None:
        finite = (item for item in self.peaks.items() if math.isfinite(item[1]))
        return max(finite, key=lambda item: item[1], default=None)

    def to_dict(self) -> Json:
        """Valid JSON: a number that is not finite becomes null."""
        unscored = {"perplexity": None, "bits_per_byte": None, "tokens": 0}
        peak = self.highest_peak
        report: Json = with_nulls(
            {
                **(self.score.to_dict() if self.score else unscored),
                "passages": {p.name: p.score.to_dict() for p in self.passages},
                "repeat_cost": self.repeat_cost,
                "top_token_share": self.guesses and self.guesses.share,
                "peak_activation": peak and {"module": peak[0], "value": peak[1]},
                "first_non_finite": self.first_non_finite and self.first_non_finite[0],
                "samples": [asdict(sample) for sample in self.samples],
                "endpoint_samples": [asdict(sample) for sample in self.endpoint_samples],
                "base": self.comparison and asdict(self.comparison) | {"layers": self.divergence},
                "device": self.device,
                "dtype": self.dtype,
                "notes": self.notes,
            }
        )
        return report

    def facts(self) -> list[tuple[str, str]]:
        """Rows of a label and its text, for reports."""
        rows = []
        if score := self.score:
            perplexity = _figure(score.perplexity, score.perplexity * score.loss_error)
            scope = f"{score.tokens:,} tokens ({self.device}, {self.dtype})"
            rows.append(("Perplexity", f"{perplexity} on {scope}"))
            rows.append(("Bits per byte", _figure(score.bits_per_byte, score.bits_per_byte_error)))
        if len(self.passages) > 1 and score and math.isfinite(score.loss):
            each = (f"{p.name} {p.score.bits_per_byte:.2f}" for p in self.passages)
            rows.append(("By passage", ", ".join(each)))
        if peak := self.highest_peak:
            share = f"{peak[1] / FLOAT16_MAX:.0%} of float16's range"
            rows.append(("Peak activation", f"{_number(peak[1])} in {peak[0]} ({share})"))
        if self.comparison:
            rows += _comparison_facts(self.comparison)
        for label, samples in (("Completion", self.samples), ("Endpoint", self.endpoint_samples)):
            rows += [(label, f"{quote(s.prompt)} -> {quote(s.output)}") for s in samples[:1]]
        return rows + [("Note", note) for note in self.notes]


def quote(text: str, most: int = 120) -> str:
    """Model output on one line, with its control characters spelled out."""
    return repr(text if len(text) <= most else text[:most] + "...")


def _repeats(text: str, times: int) -> bool:
    periods = range(1, len(text) // times + 1)
    return len(text) >= SHORTEST_LOOP and any(text[p:] == text[:-p] for p in periods)


def _comparison_facts(base: Divergence) -> list[tuple[str, str]]:
    tail = f"median {base.kl_median:.3g}, 99th percentile {base.kl_p99:.3g}, most {base.kl_max:.3g}"
    rows = [
        ("KL from base", f"{_figure(base.kl_mean, base.kl_error)} nats ({tail})"),
        ("Same top token", f"{base.top1_agreement:.1%} ± {base.top1_agreement_error:.1%}"),
        ("Perplexity ratio", _figure(base.perplexity_ratio, base.perplexity_ratio_error)),
    ]
    return rows + ([("Diverges at", base.diverging_layer)] if base.diverging_layer else [])


def _figure(value: float, error: float) -> str:
    return f"{_number(value)} ± {_number(error, 2)}" if math.isfinite(value) else "not finite"


def _number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= value < 1e7 else f"{value:.{digits}g}"
