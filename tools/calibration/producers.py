"""Quantize a real model with ModelOpt or auto-round, and compare its perplexity with the probe's.

    python -m tools.calibration.producers OUT [RECIPE ...] [--text FILE] [--repack COMMAND]

Run it in an environment that has the producers. Their own figure is that of the model which they
hold in memory after quantizing it. The exit status is 1 if the probe's is over 0.5% away.
"""

import argparse
import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixtures.make_real_models import MODEL, calibration_batch, download

PASSAGES = Path(__file__).parents[2] / "repack" / "validate" / "probe" / "passages"
WINDOW_TOKENS = 2048
TOLERANCE = 0.005
TUNING_TOKENS = 128  # for each step; auto-round's 8 times 2,048 take hours on a CPU


def modelopt(preset: str, model, tokenizer, out: Path, score) -> float:
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    quantization.tensor_quant.dynamic_block_quantize_op = round_to_nvfp4
    batch = calibration_batch(tokenizer)
    quantization.quantize(model, getattr(quantization, preset), lambda m: m.base_model(batch))
    requantize_resmooth_fused_llm_layers(model)  # as exporting does: fused layers share a scale
    perplexity = score(model)
    export_hf_checkpoint(model, export_dir=out)
    tokenizer.save_pretrained(out)
    return perplexity


def round_to_nvfp4(values: torch.Tensor, block: int, amax: torch.Tensor, *_) -> torch.Tensor:
    """ModelOpt's kernel for this needs a GPU, so its exporter's rounding stands in."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    overall = amax.float() / (6 * 448)
    packed, scale, _ = NVFP4QTensor.quantize(values, block, weights_scaling_factor_2=overall)
    exact = packed.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: block}
    )
    return exact.to(values.dtype)


def auto_round(model, tokenizer, out: Path, score) -> float:
    from auto_round import AutoRound

    batch = calibration_batch(tokenizer).reshape(-1, TUNING_TOKENS)
    sizes = {"nsamples": len(batch), "seqlen": TUNING_TOKENS, "batch_size": 1}
    dataset = [{"input_ids": row[None]} for row in batch]
    tuner = AutoRound(model, tokenizer, dataset=dataset, **sizes)
    perplexity = score(tuner.quantize()[0])
    tuner.save_quantized(str(out))
    return perplexity


RECIPES = {
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-nvfp4a16": partial(modelopt, "W4A16_NVFP4_CFG"),
    "auto-round": auto_round,
}


@torch.no_grad()
def perplexity_of(ids: torch.Tensor, model) -> float:
    """On the windows that the probe cuts: consecutive, and scored from their second token."""
    windows = [window[None] for window in ids.split(WINDOW_TOKENS)]
    losses = [model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows]
    return math.exp(sum(losses) / (len(ids) - len(windows)))


def probed_perplexity(command: str, folder: Path, text: Path) -> float:
    arguments = [command, "check", folder, "--text", text, "--tokens", "100000", "--json"]
    report = subprocess.run(arguments, capture_output=True, text=True, check=False).stdout
    return json.loads(report)["probe"]["perplexity"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--repack", default="repack", help="the command, if not on the PATH")
    parser.add_argument("--text", type=Path, help="a file, in place of the probe's passages")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    source, text = download(MODEL), arguments.out / "text.txt"
    parts = [arguments.text] if arguments.text else sorted(PASSAGES.glob("*.txt"))
    text.write_text("\n".join(path.read_text() for path in parts))
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text.read_text(), return_tensors="pt").input_ids[0]

    gaps = []
    for name in arguments.recipes:
        model, folder = AutoModelForCausalLM.from_pretrained(source), arguments.out / name
        own = RECIPES[name](model, tokenizer, folder, partial(perplexity_of, ids))
        print(f"{name}: {own:.3f} by its producer, on {len(ids):,} tokens", flush=True)
        probed = probed_perplexity(arguments.repack, folder, text)
        gaps.append(probed / own - 1)
        print(f"{name}: {probed:.3f} by the probe, {gaps[-1]:+.2%}", flush=True)
    return int(max(map(abs, gaps)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
