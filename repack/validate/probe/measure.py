"""Runs the model over the text, and fills in the probe's result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import numpy as np

from repack import wording
from repack.engines.kernels.sharded_layer import unrounded_modules
from repack.errors import CheckpointError, UnsupportedError, UsageError
from repack.model.model import Model
from repack.runtime.device import find_device
from repack.runtime.generation import generate
from repack.runtime.runtime import Runtime, open_runtime, require_runnable
from repack.runtime.scoring import Predictions, Scorer, Window
from repack.runtime.tokenizer import Tokenizer
from repack.validate.base_model import matching_base
from repack.validate.probe import statistics, text, windows
from repack.validate.probe.gate import OPENING_BIAS, Gate
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.result import (
    CLEAR_EXCESS,
    COLLAPSED_SHARE,
    Completion,
    PassageScore,
    ProbeResult,
)
from repack.validate.subject import Subject
from repack.workers import Progress

LONG_INPUT_TOKENS = 768
LONG_INPUT_PART = 192
READ_BYTES_PER_SECOND = 2e9
STARTING_SECONDS = 2
MOST_GATE_TOKENS = 32_768
MORE_TOKENS = "The distance from the base was near a limit, so more tokens were scored."


def measure(
    subject: Subject,
    options: ProbeOptions,
    user_text: str | None,
    progress: Progress,
    announce: Callable[[str], None],
) -> ProbeResult:
    model, device = subject.model, find_device(options.device)
    unrounded = unrounded_modules(subject.prediction.problems)
    with ExitStack() as stack:
        runtime = stack.enter_context(
            open_runtime(model, device, subject.prediction.dtype, unrounded)
        )
        tokenizer, base = Tokenizer(model, runtime.config), None
        if (original := matching_base(model, subject.base)) and original.checkpoint.store.folder:
            require_runnable(original)
            base = stack.enter_context(closing(Runtime(original, runtime.compute, False)))
        scorer = Scorer(runtime, base, progress, "Probing")
        probe = _Probe(scorer, tokenizer, Gate.of(model, options), announce)
        return probe.run(user_text, options.tokens)


class _Probe:
    def __init__(
        self, scorer: Scorer, tokenizer: Tokenizer, gate: Gate, announce: Callable[[str], None]
    ) -> None:
        self._scorer, self._tokenizer, self._announce = scorer, tokenizer, announce
        self._gate = gate
        self._runtime = runtime = scorer.runtime
        self._runtimes = [each for each in (runtime, scorer.base) if each]
        self._length = windows.window_length(self._runtimes)
        self._seconds_per_token = sum(each.seconds_per_token for each in self._runtimes)
        self._result = ProbeResult(
            device=runtime.compute.device.type, dtype=runtime.compute.dtype_name
        )

    def run(self, user_text: str | None, tokens: int | None) -> ProbeResult:
        result, peaks = self._result, self._runtime.peaks
        budget = tokens or windows.default_budget(self._seconds_per_token)
        if base := self._scorer.base:
            result.tokenizes_otherwise = not self._has_same_tokens(base)
        if result.tokenizes_otherwise:
            self._scorer.base = None
            result.notes.append("Its predictions were not compared: the base has other tokens.")
        elif base and budget < windows.FEWEST_DEFAULT_TOKENS:
            budget = windows.FEWEST_DEFAULT_TOKENS
            result.notes.append(f"A comparison with the base takes at least {budget} tokens.")
        peaks.is_recording = True
        if user_text is None:
            # However slow the device, a wrong RoPE setting must not pass by default.
            least_long = LONG_INPUT_TOKENS if tokens is None else 0
            self._judge_own_text(budget, least_long)
            if result.long_input is None and self._length > LONG_INPUT_TOKENS:
                result.notes.append("Long inputs were not checked. A larger --tokens checks them.")
        else:
            self._score_user_text(user_text, budget)
        if result.comparison and self._gate.is_users and self._is_near_limit(bias=1):
            result.notes.append(
                "A limit lies within the error of the measurement, so the mean decided."
            )
        peaks.is_recording = False
        result.peaks = peaks.highest
        if first := peaks.first_non_finite:
            result.first_non_finite = first.module, first.is_input
        try:
            result.samples = self._generate()
        except UnsupportedError as error:
            result.notes.append(f"No sample was generated, so looping was not checked: {error}.")
        return result

    def _is_near_limit(self, bias: float = OPENING_BIAS) -> bool:
        found = self._result.comparison
        return found is not None and self._gate.is_near_limit(found, bias)

    def _judge_own_text(self, budget: int, least_long: int) -> None:
        whole = windows.own_windows(self._tokenizer, sys.maxsize, self._length, self._result.notes)
        lengths = [len(window.scored) for window in whole.values()]
        cut, predictions = self._score_own_text(budget, least_long)
        self._summarize(cut, predictions, lengths)
        if self._is_near_limit() and cut != list(whole.values()):
            self._summarize(*self._score_own_text(sum(lengths)), lengths)
            self._result.notes.append(MORE_TOKENS)

    def _score_own_text(
        self, budget: int, least_long: int = 0
    ) -> tuple[list[Window], list[Predictions]]:
        result = self._result
        named = windows.own_windows(self._tokenizer, budget, self._length, result.notes, least_long)
        if not named:
            raise CheckpointError(f"the tokenizer of {self._runtime.model.label} drops all text")
        repeated = windows.repeated_window(self._tokenizer)
        extra = [repeated] if 1 < len(repeated.ids) <= self._length else []
        predictions = self._score(list(named.values()), extra)
        result.passages = []
        if extra:
            result.repeat_cost = statistics.repeat_cost(predictions.pop().losses)
        for (name, window), (losses, *_) in zip(named.items(), predictions, strict=True):
            result.passages.append(self._passage(name, window, losses))
            if name == text.LONG_PASSAGE and len(losses) >= LONG_INPUT_TOKENS:
                part = LONG_INPUT_PART
                start = Window(window.ids[: window.start + part], window.start)
                end = Window(window.ids, len(window.ids) - part)
                result.long_input = (
                    self._passage(name, start, losses[:part]),
                    self._passage(name, end, losses[-part:]),
                )
        result.guesses = statistics.summarize_guesses(self._tokenizer, predictions)
        result.saw_every_kind = budget >= windows.FEWEST_DEFAULT_TOKENS
        return list(named.values()), predictions

    def _score_user_text(self, user_text: str, budget: int) -> None:
        result, tokenizer, asked = self._result, self._tokenizer, budget
        while True:
            cut, is_whole = windows.user_windows(tokenizer, user_text, budget, self._length)
            if not cut:
                raise UsageError("--text: it is too short to score, as it needs two tokens or more")
            predictions = self._score(cut)
            self._summarize(cut, predictions, [len(window.scored) for window in cut])
            # Past the first window, the start of a text is no different from the rest.
            bias = OPENING_BIAS if len(cut) == 1 else 1
            if is_whole or budget >= MOST_GATE_TOKENS or not self._is_near_limit(bias):
                break
            budget = min(4 * budget, MOST_GATE_TOKENS)
        if budget > asked:
            result.notes.append(MORE_TOKENS)
        if not is_whole:
            result.notes.append(
                "Only the start of the text was scored. A larger --tokens scores more."
            )
        assert result.score
        scored_text = tokenizer.decode([token for window in cut for token in window.scored])
        passage = PassageScore("text", result.score, text.usual_bits_per_byte(scored_text))
        result.guesses = statistics.summarize_guesses(tokenizer, predictions)
        is_enough = result.score.tokens >= windows.PASSAGE_TOKENS
        is_good = passage.excess < CLEAR_EXCESS and result.guesses.share < COLLAPSED_SHARE
        if not np.isnan(passage.excess) and not (is_enough and is_good):
            # Hard text and a damaged model score alike. Known text tells them apart.
            self._scorer.base = None
            self._score_own_text(windows.FEWEST_DEFAULT_TOKENS)
            result.notes.append("The text left quality in doubt, so the probe's own was added.")
        if is_enough:
            result.passages.insert(0, passage)

    def _score(self, cut: Sequence[Window], extra: Sequence[Window] = ()) -> list[Predictions]:
        """`extra` shares the pass, but is no part of the text."""
        highest = max(max(window.ids) for window in (*cut, *extra))
        for runtime in self._runtimes:
            if highest >= runtime.vocabulary:
                raise CheckpointError(
                    f"the tokenizer gives token {highest:,}, and {runtime.model.label} has "
                    f"embeddings for only {runtime.vocabulary:,}"
                )
        models = [runtime.model for runtime in self._runtimes]
        seconds = STARTING_SECONDS + sum(map(_stored_bytes, models)) / READ_BYTES_PER_SECOND
        seconds += sum(len(window.ids) for window in cut) * self._seconds_per_token
        amount = wording.count(sum(len(window.scored) for window in cut), "token")
        place = "GPU" if self._result.device == "cuda" else "CPU"
        self._announce(f"Probing {amount} on the {place}, in about {_duration(seconds)}.")
        return self._scorer.score([*cut, *extra])

    def _passage(self, name: str, window: Window, losses: np.ndarray) -> PassageScore:
        score = statistics.score_windows(self._tokenizer, [window], [losses])
        return PassageScore(name, score, text.USUAL_BITS_PER_BYTE[name])

    def _summarize(
        self, cut: Sequence[Window], predictions: Sequence[Predictions], lengths: Sequence[int]
    ) -> None:
        result, losses = self._result, [each.losses for each in predictions]
        result.score = statistics.score_windows(self._tokenizer, cut, losses)
        if base := self._scorer.base:
            if not all(np.isfinite(np.asarray(each.base_losses)).all() for each in predictions):
                result.notes.append(f"Not compared: {base.model.label} gives non-finite logits.")
                return
            result.divergence = self._scorer.divergence
            layers = dict(zip(self._runtime.layers, result.divergence, strict=False))
            result.comparison = statistics.compare(predictions, lengths, layers)

    def _has_same_tokens(self, base: Runtime) -> bool:
        if not base.model.side_files.has_vocabulary:
            return True
        own, other = self._tokenizer, Tokenizer(base.model, base.config)
        passage = text.read_passage(text.LONG_PASSAGE)
        return own.encode(passage) == other.encode(passage)

    def _generate(self) -> list[Completion]:
        runtime, tokenizer = self._runtime, self._tokenizer
        if not runtime.keeps_weights:
            raise UnsupportedError("each token would take another pass over the weights")
        prompts = [text.SHOWN_PROMPT, *text.SAMPLED_PROMPTS]
        inputs = [self._encode_prompt(prompt) for prompt in prompts]
        tokens = min(text.SAMPLE_TOKENS, self._length - max(map(len, inputs)))
        if tokens < 1 or not all(inputs) or max(map(max, inputs)) >= runtime.vocabulary:
            raise UnsupportedError("the prompts do not fit the model")
        temperatures = [0.0] + [text.TEMPERATURE] * len(text.SAMPLED_PROMPTS)
        outputs = generate(runtime, inputs, temperatures, tokens)
        samples, end = [], tokenizer.library.eos_token_id
        for prompt, ids in zip(prompts, outputs, strict=True):
            has_ended = end in ids and self._result.first_non_finite is None
            kept = ids[: ids.index(end) + 1] if has_ended else ids
            samples.append(Completion(prompt.text, tokenizer.decode(kept), has_ended))
        return samples

    def _encode_prompt(self, prompt: text.Prompt) -> list[int]:
        tokenizer, notes = self._tokenizer, self._result.notes
        chat = windows.chat_context(tokenizer, prompt.text, notes) if prompt.is_chat else None
        return chat or tokenizer.prefix + tokenizer.encode(prompt.text)


def _stored_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.checkpoint.tensors.values())


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{round(seconds / 60):,} minutes"
