"""Prints the calibration tables of docs/accuracy.md, from real models, healthy and damaged.

Run it from the repository's root: python -m tools.calibration.probe FOLDER
FOLDER keeps the quantized models. Its `gptq` must be made first: see fixtures/make_real_models.py.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path

import repack
from fixtures.make_real_models import MODEL, download, make
from repack.engines.target import parse_target
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.run import run_probe
from repack.validate.probe.windows import FEWEST_DEFAULT_TOKENS
from repack.validate.subject import Subject
from tools.calibration.damage import DAMAGE

QUANTIZED = ("w4a16", "w4a16-asym", "gptq", "fp8", "w8a8")
OTHERS = (
    MODEL,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "EleutherAI/pythia-160m",
    "EleutherAI/pythia-70m",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
)
COLUMNS = ("Model", "Perplexity", "Excess", "Findings", "At 256 tokens", "KL", "`--base` adds")


def probe(folder, base=None, tokens=None, dtype="auto"):
    subject = Subject(repack.load(folder), parse_target(dtype=dtype), base and repack.load(base))
    return run_probe(subject, ProbeOptions(tokens=tokens))


def describe(findings) -> str:
    return ", ".join(f"{found.severity} `{found.code}`" for found in findings) or "none"


def excess(result) -> str:
    return figure(min(passage.excess for passage in result.passages), ".2f")


def figure(value: float, style: str) -> str:
    return format(value, style) if math.isfinite(value) else "NaN"


def print_row(label: str, folder, base=None, dtype="auto") -> None:
    result, findings = probe(folder, base, dtype=dtype)
    brief, brief_findings = probe(folder, tokens=FEWEST_DEFAULT_TOKENS, dtype=dtype)
    by_base = [found for found in findings if found.code == "far-from-base"]
    layers = [f", layer {name.rpartition('.')[2]}" for found in by_base for name in found.modules]
    cells = (
        label,
        figure(result.score.perplexity, ".3g"),
        excess(result),
        describe(found for found in findings if found not in by_base),
        f"{excess(brief)}, {min((found.severity for found in brief_findings), default='none')}",
        figure(result.comparison.kl_mean, ".2f") if base else "",
        "".join([*(found.severity for found in by_base), *layers]),
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, base = parser.parse_args().folder, download(MODEL)
    heading = f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"

    print(heading)
    for name in OTHERS:
        print_row(name.partition("/")[2], download(name))
    for name in QUANTIZED:
        print_row(f"`{name}`", make(name, folder / name), base)

    print(heading)
    for damage in DAMAGE:
        with tempfile.TemporaryDirectory() as scratch:
            source = make(damage.source, folder / damage.source)
            copy = shutil.copytree(source, Path(scratch, "model"))
            if damage.edit:
                damage.edit(copy)
            print_row(f"{damage.label} (`{damage.source}`)", copy, base, damage.dtype)


if __name__ == "__main__":
    main()
