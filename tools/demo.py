"""Finds and fixes a TP failure, and catches a model that prints `!!!!`.

It does so on the fixtures and then, if the Hub can be reached, on a real model.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import repack

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BFLOAT16_NAN = b"\xc0\x7f"


def show(story: str, arguments: str, status: int) -> None:
    print(f"\n{'=' * 80}\n{story}\n$ repack {arguments}\n", flush=True)
    outcome = subprocess.run([sys.executable, "-m", "repack", *shlex.split(arguments)], check=False)
    if outcome.returncode != status:
        raise SystemExit(f"Expected the exit status {status}, not {outcome.returncode}.")


def copy_with_nan_scale(source: str, copy: str, layer: int) -> None:
    shutil.copytree(source, copy)
    scale = repack.load(copy).modules[f"model.layers.{layer}.mlp.down_proj"].parts["weight_scale"]
    with scale.file.path.open("r+b") as file:
        file.seek(scale.offset)
        file.write(BFLOAT16_NAN)


def tell(model: str, depth: str, layer: int) -> None:
    target = "--tp 2 --gpu a100"
    show("Will it run on two A100s?", f"check {model} {target} --depth weights", 1)
    show("Repack it, exactly.", f"fix {model} {model}-tp2 {target}", 0)
    show("Now it will.", f"check {model}-tp2 {target} --depth {depth}", 0)
    copy_with_nan_scale(model, f"{model}-damaged", layer)
    show("One scale of this copy is NaN. Loaders take it in silence.", f"check {model}-damaged", 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(FIXTURES / "checkpoints" / "ct-w4a16-g128-sym", "tiny")
        tell("tiny", depth="weights", layer=0)  # its weights are random, so it cannot pass a probe
        try:
            repack.inspect(REAL_MODEL)
        except repack.HubError as error:
            print(f"\nThe demo ends here, without a real model: {error}")
            return
        print(f"\nQuantizing {REAL_MODEL} to 4 bits with compressed-tensors...", flush=True)
        subprocess.run([sys.executable, FIXTURES / "make_real_models.py", ".", "w4a16"], check=True)
        tell("w4a16", depth="probe", layer=15)


if __name__ == "__main__":
    main()
