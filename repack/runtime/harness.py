"""The runtime as an lm-eval model."""

from collections.abc import Sequence
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from repack.runtime.runtime import Runtime
from repack.runtime.scoring import Predictions, Scorer, Window
from repack.runtime.tokenizer import Tokenizer
from repack.workers import Progress

GENERATION_BATCH = 8


class StreamedLM(HFLM):  # type: ignore[misc]
    """lm-eval's `hf` model tokenizes and generates. Scoring is ours, to share passes and memory."""

    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, progress: Progress) -> None:
        super().__init__(
            runtime.network,
            backend="causal",
            tokenizer=tokenizer.library,
            batch_size=GENERATION_BATCH,
        )
        self._scorer = Scorer(runtime, progress=progress, label="Evaluating")

    def get_model_info(self) -> dict[str, str]:
        runtime = self._scorer.runtime
        return {"model_source": runtime.model.label, "model_dtype": runtime.compute.dtype_name}

    def loglikelihood(self, requests: Any, disable_tqdm: bool = False) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        documents = [self._rolling_windows(request.args[0]) for request in requests]
        scored = iter(self._scorer.score([window for each in documents for window in each]))
        return [sum(_likelihood(next(scored)) for _ in each) for each in documents]

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> Any:
        return super().generate_until(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Any, **options: Any) -> list[tuple[float, bool]]:
        windows = [self._window(context, continuation) for _, context, continuation in requests]
        return [
            (_likelihood(predictions), predictions.guesses.tolist() == list(window.scored))
            for window, predictions in zip(windows, self._scorer.score(windows), strict=True)
        ]

    def _rolling_windows(self, text: str) -> list[Window]:
        ids = self.tok_encode(text)
        pairs = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
        return [self._window(*make_disjoint_window(pair)) for pair in pairs]

    def _window(self, context: Sequence[int], continuation: Sequence[int]) -> Window:
        ids = [*context, *continuation][-(self.max_length + 1) :]
        return Window(ids, max(1, len(ids) - len(continuation)))


def _likelihood(predictions: Predictions) -> float:
    return -float(predictions.losses.sum(dtype=float))
