"""What a forward pass shows. docs/probe.md has the measurements behind each threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from repack.engines.gpus import find_gpu
from repack.engines.predict import predict
from repack.engines.problem import NOT_KNOWN, SUSPICIOUS, WRONG_NUMBERS, Consequence, Problem
from repack.validate.base_model import tokenizer_change
from repack.validate.finding import Finding
from repack.validate.probe.gate import RUINED_KL, Gate
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.result import (
    CLEAR_EXCESS,
    COLLAPSED_SHARE,
    DOUBTFUL_EXCESS,
    FLOAT16_MAX,
    RUINED_EXCESS,
    Completion,
    ProbeResult,
    quote,
)
from repack.validate.probe.text import LONG_PASSAGE
from repack.validate.rule import RuleSet, judge
from repack.validate.subject import Subject

THIN_HEADROOM = 2
LACKS_BFLOAT16 = "T4"
LONG_INPUT_DECAY = 1.4
UNAIDED_REPEAT_COST = 0.6
FOREIGN_EXCESS = 3.0

MORE_BITS = "Quantize with more bits, smaller groups or better calibration, or raise the limit."
FIND_THE_LAYER = "Pass --base with the unquantized model to see at which layer the two diverge."


@dataclass
class Probed:
    subject: Subject
    result: ProbeResult
    options: ProbeOptions

    @cached_property
    def is_finite(self) -> bool:
        score = self.result.score
        return self.result.first_non_finite is None and not (score and math.isnan(score.loss))

    @cached_property
    def has_collapsed(self) -> bool:
        guesses = self.result.guesses
        return self.is_finite and guesses is not None and guesses.share >= COLLAPSED_SHARE

    @property
    def has_usable_logits(self) -> bool:
        """No fault has been found that would explain all the others."""
        return self.is_finite and not self.has_collapsed

    @property
    def output(self) -> str:
        samples, guesses = self.result.samples, self.result.guesses
        if samples:
            return f"{_shown(samples[0])}."
        return f"Its first guesses read {quote(guesses.opening)}." if guesses else ""

    def peaks_over(self, limit: float) -> dict[str, float]:
        peaks = self.result.peaks if self.has_usable_logits else {}
        return {module: peak for module, peak in peaks.items() if peak > limit}

    @property
    def runs_in_float16(self) -> bool:
        return self.subject.prediction.dtype == "float16"

    @property
    def may_run_in_float16(self) -> bool:
        """Whether no GPU is named, and one without bfloat16 would run it in float16."""
        model, target = self.subject.model, self.subject.target
        if target.gpu:
            return False
        prediction = predict(model, replace(target, gpu=find_gpu(LACKS_BFLOAT16)))
        return prediction.runs and prediction.dtype == "float16"


probe_rule = RuleSet[Probed]("probe")


def judge_probe(
    subject: Subject, result: ProbeResult, options: ProbeOptions | None = None
) -> list[Finding]:
    probed = Probed(subject, result, options or ProbeOptions())
    problems = [*probe_rule.problems(probed), *_changed_tokenizer(probed)]
    return judge(problems, subject.target, "probe")


def _changed_tokenizer(probed: Probed) -> Iterator[Problem]:
    """Unless the headers have told of it."""
    subject = probed.subject
    if probed.result.tokenizes_otherwise and not tokenizer_change(subject.model, subject.base):
        message = "The tokenizer cuts plain English into other tokens than the base's does."
        yield Problem(WRONG_NUMBERS, message, code="changed-tokenizer")


@probe_rule(
    remedy="Look at that module's weights and scales, and quantize again from the original.",
    symptoms=(r"!{8,}", r"probability tensor contains either `?inf"),
)
def non_finite_output(probed: Probed) -> Iterator[Problem]:
    """The forward pass gives NaN or infinity.

    Every later layer inherits it, and an engine then picks token 0 for ever. That is `!` in many
    vocabularies. In others it is a special token, and the output looks empty.
    """
    if probed.is_finite:
        return
    if probed.result.first_non_finite is None:
        yield Problem(WRONG_NUMBERS, f"The logits are not finite. {probed.output}")
        return
    module, is_input = probed.result.first_non_finite
    side = "input" if is_input else "output"
    yield Problem(
        WRONG_NUMBERS,
        f"NaN or infinity first appears in the {side} of {module}. {probed.output}",
        [module],
    )


@probe_rule(remedy=FIND_THE_LAYER, symptoms=(r"!{8,}",))
def output_collapse(probed: Probed) -> Iterator[Problem]:
    """The model predicts the same token whatever it is given.

    The numbers are finite, but something drowns the input: zero points that are off by one,
    scales that are far too large, or a head or norm of zeros.
    """
    if probed.has_collapsed and (guesses := probed.result.guesses):
        yield Problem(
            WRONG_NUMBERS,
            f"Its first choice is {quote(guesses.commonest)} at {guesses.share:.0%} of "
            f"positions. {probed.output}",
        )


@probe_rule(remedy=FIND_THE_LAYER)
def output_loops(probed: Probed) -> Iterator[Problem]:
    """Generated text goes round in circles.

    Small healthy models loop under greedy decoding, so only sampled text is judged. It is an
    error if every sample loops, and a warning if most do.
    """
    sampled = probed.result.samples[1:]
    if probed.has_usable_logits and (problem := _loops(sampled)):
        yield problem


@probe_rule(
    remedy=f"{FIND_THE_LAYER} If it was trained on quite other text, pass some with --text."
)
def low_quality(probed: Probed) -> Iterator[Problem]:
    """The model predicts every kind of text far worse than a small healthy model does.

    It is judged by the passage that it does best on, so a model that knows only code, or only
    one of the languages, passes. Pruning without retraining, too few bits and misread scales
    all end here.
    """
    result = probed.result
    scored = [passage for passage in result.passages if passage.score.bytes > 0]
    if not probed.has_usable_logits or not scored:
        return
    best = min(scored, key=lambda passage: passage.excess)
    if best.excess < DOUBTFUL_EXCESS:
        return
    limit = RUINED_EXCESS * (1 if result.saw_every_kind else 2)
    yield Problem(
        _consequence(best.excess >= limit),
        f"Even its best passage ({best.name}) costs {best.score.bits_per_byte:.2f} bits per "
        f"byte, where a small healthy model needs about {best.usual:.2f}. {probed.output}",
    )


@probe_rule(
    remedy="Compare the row order of q_proj and k_proj, and the rotary settings, with the original."
)
def context_ignored(probed: Probed) -> Iterator[Problem]:
    """The model cannot repeat a sentence that it has just read.

    Even the smallest healthy models do that almost for free. One whose attention is scrambled, as
    by rotary pairs in the wrong order, still knows which word tends to follow which, so its
    perplexity is only mediocre. It is an error if it is also mediocre on every passage.
    """
    cost, excess = probed.result.repeat_cost, {p.name: p.excess for p in probed.result.passages}
    if (
        not probed.has_usable_logits
        or cost is None
        or excess.get(LONG_PASSAGE, math.inf) > FOREIGN_EXCESS
    ):
        return  # the sentence is in English
    if cost > UNAIDED_REPEAT_COST and (best := min(excess.values())) < RUINED_EXCESS:
        yield Problem(
            _consequence(best >= CLEAR_EXCESS and probed.result.saw_every_kind),
            f"A sentence that comes again costs {cost:.0%} of what it did at first, where healthy "
            f"models pay a third at most. {probed.output}",
        )


@probe_rule(
    remedy="Compare rope_theta, rope_scaling and sliding_window with the original's config."
)
def long_input_decay(probed: Probed) -> Iterator[Problem]:
    """The model starts a long passage well and ends it badly.

    More context should help. When it harms, positions are encoded otherwise than in training.
    """
    if not probed.has_usable_logits or probed.result.long_input is None:
        return
    start, end = probed.result.long_input
    if start.excess < RUINED_EXCESS and end.excess > LONG_INPUT_DECAY * max(start.excess, 1):
        yield Problem(
            _consequence(end.excess >= RUINED_EXCESS),
            f"The start of a long passage costs {start.score.bits_per_byte:.2f} bits per byte, "
            f"and its end {end.score.bits_per_byte:.2f}.",
        )


@probe_rule(
    remedy="Serve it with --dtype bfloat16, on a GPU and with a kernel that allow it.",
    blame="target",
    symptoms=(r"!{8,}",),
)
def float16_overflow(probed: Probed) -> Iterator[Problem]:
    """An activation is too large for float16, which the target will run in.

    Float16 ends at 65,504, and bfloat16 has the range of float32. Past the end a value becomes
    infinite, then NaN, and the output is `!!!!` or empty. With no GPU named, it is a warning
    if only the GPUs without bfloat16 would use float16.
    """
    if not (over := probed.peaks_over(FLOAT16_MAX)):
        return
    first = next(iter(over))
    reach = (
        f"Activations reach {over[first]:,.0f} in {first}, and float16 ends at {FLOAT16_MAX:,.0f}."
    )
    if probed.runs_in_float16:
        yield Problem(WRONG_NUMBERS, f"{reach} The target will run in float16.", list(over))
    elif probed.may_run_in_float16:
        yield Problem(
            SUSPICIOUS,
            f"{reach} On a GPU without bfloat16, such as a {LACKS_BFLOAT16}, the engine changes to "
            "float16 and the output is garbage. Name the GPU with --gpu.",
            list(over),
        )


@probe_rule("warning", remedy="Prefer --dtype bfloat16.", blame="target")
def float16_headroom(probed: Probed) -> Iterator[Problem]:
    """An activation comes within a factor of two of float16's end.

    The probe's text fits, but other prompts may overflow.
    """
    near = probed.peaks_over(FLOAT16_MAX / THIN_HEADROOM)
    if probed.runs_in_float16 and near and (peak := max(near.values())) <= FLOAT16_MAX:
        yield Problem(
            SUSPICIOUS,
            f"Activations reach {peak:,.0f}, which is {peak / FLOAT16_MAX:.0%} of the range of "
            "float16. The target will run in float16.",
            list(near),
        )


@probe_rule(
    "warning", remedy="Check that --base is this model's original. If so, look at that layer."
)
def far_from_base(probed: Probed) -> Iterator[Problem]:
    """The model's predictions are further from its base's than quantization explains.

    This finds damage that leaves the text fluent. It is a warning above 0.15 nats of KL
    divergence at 8 bits or more and above 0.6 at fewer, and an error above 2. `--max-kl` takes
    the place of these limits, and `--max-perplexity-ratio` adds one. Past either it is an error.
    """
    base, gate = probed.result.comparison, Gate.of(probed.subject.model, probed.options)
    if not probed.is_finite:
        return
    if base is None:
        if gate.is_users:
            yield Problem(
                NOT_KNOWN,
                "It could not be compared with the base, so your limits were not applied.",
            )
        return
    layers = [base.diverging_layer] if base.diverging_layer else []
    where = f" It diverges at {layers[0]}." if layers else ""
    kl = f"KL divergence from the base is {base.kl_mean:.3g} nats"
    tail = f"They agree on {base.top1_agreement:.0%} of top tokens.{where}"
    if gate.max_kl is None and base.kl_mean > gate.warning_kl:
        limit = f"where {gate.bits} bits should stay under {gate.warning_kl}"
        yield Problem(_consequence(base.kl_mean > RUINED_KL), f"{kl}, {limit}. {tail}", layers)
    elif gate.max_kl is not None and base.kl_mean > gate.max_kl:
        message = f"{kl}, over --max-kl {gate.max_kl:g}. {tail}"
        yield Problem(WRONG_NUMBERS, message, layers, remedy=MORE_BITS)
    if gate.max_perplexity_ratio and base.perplexity_ratio > gate.max_perplexity_ratio:
        message = (
            f"Perplexity is {base.perplexity_ratio:.4g} times the base's, over "
            f"--max-perplexity-ratio {gate.max_perplexity_ratio:g}."
        )
        yield Problem(WRONG_NUMBERS, message, layers, remedy=MORE_BITS)


@probe_rule(
    remedy="If the checkpoint passes here, suspect the server's kernel, dtype or TP size.",
    blame="target",
    symptoms=(r"!{8,}",),
)
def endpoint_degenerate(probed: Probed) -> Iterator[Problem]:
    """The running server repeats one token, or loops.

    Some faults lie in a kernel, which is chosen by the number of tokens, so they show only for
    short prompts or only for long ones. One stuck sample is therefore an error.
    """
    samples = probed.result.endpoint_samples
    if samples and not any(sample.output for sample in samples):  # token 0 may be the end token
        yield Problem(
            WRONG_NUMBERS, f"The server writes nothing for any of {len(samples)} prompts."
        )
    elif stuck := [sample for sample in samples if sample.is_stuck]:
        lengths = sorted(len(sample.prompt) for sample in stuck)
        span = " to ".join(dict.fromkeys(f"{length:,}" for length in (lengths[0], lengths[-1])))
        yield Problem(
            WRONG_NUMBERS,
            f"The server repeats one token for {len(stuck)} of {len(samples)} prompts, "
            f"of {span} characters. {_shown(stuck[0])}.",
        )
    elif problem := _loops(samples):
        yield problem


@probe_rule(
    "warning",
    remedy="Serve this checkpoint there. If it is the same one under another path, give it the "
    "folder's name with --served-model-name.",
    blame="target",
)
def endpoint_other_model(probed: Probed) -> Iterator[Problem]:
    """The server does not say that it runs this checkpoint, so its samples do not clear it.

    vLLM lists the folder or the repo that it loaded as each model's `root`.
    """
    if other := probed.result.other_served_model:
        label = probed.subject.model.label
        yield Problem(NOT_KNOWN, f"The server runs {other!r:.200}, and this check is of {label}.")


def _loops(samples: list[Completion]) -> Problem | None:
    looping = [sample for sample in samples if sample.is_looping]
    if 2 * len(looping) <= len(samples):
        return None
    return Problem(
        _consequence(len(looping) == len(samples)),
        f"{len(looping)} of {len(samples)} samples loop. {_shown(looping[0])}.",
    )


def _shown(sample: Completion) -> str:
    return f"After {quote(sample.prompt, 40)} it writes {quote(sample.output, 60)}"


def _consequence(is_certain: bool) -> Consequence:
    return WRONG_NUMBERS if is_certain else SUSPICIOUS
