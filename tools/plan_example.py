"""Plans for a tiny Qwen3.5 MoE, quantizes it with llm-compressor, checks it, and asks real vLLM.

    python -m tools.plan_example COMPRESSOR_PYTHON VLLM_PYTHON

It does so for two targets, whose best schemes differ. It exits 1 if any step fails.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import CHECKPOINTS

TARGETS = (("--tp", "2", "--gpu", "h100"), ("--tp", "2", "--gpu", "a100"))
TEXT = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "eos_token_id": 188,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 512,
    "layer_types": ["linear_attention", "full_attention"],
}
TOWER = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "out_hidden_size": 256,
}


def make_base(folder: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3_5MoeConfig(text_config=TEXT, vision_config=TOWER)
    transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16().save_pretrained(folder)


def quantize(base: str, recipe: str, out: str) -> None:
    import transformers
    from llmcompressor import oneshot

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS / "ct-w4a16-g128-sym")
    model = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(base, dtype="auto")
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def run(*words: object) -> None:
    print("$", *words, flush=True)
    subprocess.run(list(map(str, words)), check=True)


def main(compressor: str, vllm: str) -> None:
    step, repack = (compressor, "-m", "tools.plan_example"), (sys.executable, "-m", "repack")
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        run(*step, "make_base", base)
        for target in TARGETS:
            out, recipe = Path(scratch, target[-1]), Path(scratch, f"{target[-1]}.yaml")
            run(*repack, "plan", base, *target, "--recipe", recipe)
            run(*step, "quantize", base, recipe, out)
            run(*repack, "check", out, *target, "--depth", "weights", "--engine-python", vllm)


if __name__ == "__main__":
    steps = {"make_base": make_base, "quantize": quantize}
    if sys.argv[1] in steps:
        steps[sys.argv[1]](*sys.argv[2:])
    else:
        main(*sys.argv[1:])
