"""Generates short samples, the same ones on every run."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, LogitsProcessorList

from repack.runtime.runtime import Runtime

SEED = 0


def generate(
    runtime: Runtime, prompts: Sequence[Sequence[int]], temperatures: Sequence[float], tokens: int
) -> list[list[int]]:
    """Exactly `tokens` tokens after each prompt. A temperature of 0 is greedy."""
    device, width = runtime.compute.device, max(map(len, prompts))
    ids = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    heat = torch.tensor(temperatures, device=device)[:, None]
    random = torch.Generator(device).manual_seed(SEED)

    def add_noise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Sampling as a greedy choice under Gumbel noise. As in vLLM, NaN then gives token 0."""
        uniform = torch.rand(scores.shape, generator=random, device=device).clamp_(min=1e-20)
        return scores - heat * uniform.log_().neg_().log_()

    with runtime.running():
        plain = GenerationConfig()  # type: ignore[no-untyped-call]
        runtime.network.generation_config = plain  # no end token, penalty or beam
        output = runtime.network.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            logits_processor=LogitsProcessorList([add_noise]),
            max_new_tokens=tokens,
        )
    generated: list[list[int]] = output[:, width:].tolist()
    return generated
