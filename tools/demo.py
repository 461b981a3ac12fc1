"""Finds and fixes a TP failure, and catches a model that prints `!!!!`.

It does so on a tiny Qwen3.5 with experts and then, if the Hub can be reached, on a real model.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import repack
from tests.support.synthetic import llama, write_checkpoint

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_QWEN = llama(
    architectures=["Qwen3_5MoeForCausalLM"],
    model_type="qwen3_5_moe_text",
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    head_dim=128,
    linear_num_key_heads=32,
    linear_num_value_heads=64,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=384,
    shared_expert_intermediate_size=384,
)
BFLOAT16_NAN = b"\xc0\x7f"


def show(story: str, arguments: str, status: int) -> None:
    print(f"\n{'=' * 80}\n{story}\n$ repack {arguments}\n", flush=True)
    outcome = subprocess.run([sys.executable, "-m", "repack", *shlex.split(arguments)], check=False)
    if outcome.returncode != status:
        raise SystemExit(f"Expected the exit status {status}, not {outcome.returncode}.")


def copy_with_nan_scale(source: str, copy: str, module: str) -> None:
    shutil.copytree(source, copy)
    scale = repack.load(copy).modules[module].parts["weight_scale"]
    with scale.file.path.open("r+b") as file:
        file.seek(scale.offset)
        file.write(BFLOAT16_NAN)


def tell(model: str, depth: str, module: str) -> None:
    target = "--tp 2 --gpu a100"
    show("Will it run on two A100s?", f"check {model} {target} --depth weights", 1)
    show("Repack it, exactly.", f"fix {model} {model}-tp2 {target}", 0)
    show("Now it will.", f"check {model}-tp2 {target} --depth {depth}", 0)
    copy_with_nan_scale(model, f"{model}-damaged", module)
    show("One scale of this copy is NaN. Loaders take it in silence.", f"check {model}-damaged", 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_checkpoint(Path("qwen3.5"), TINY_QWEN, "w4a16")
        # Its weights are random, so it cannot pass a probe.
        tell("qwen3.5", depth="weights", module="model.layers.1.mlp.experts.2.down_proj")
        try:
            repack.inspect(REAL_MODEL)
        except repack.HubError as error:
            print(f"\nThe demo ends here, without a real model: {error}")
            return
        print(f"\nQuantizing {REAL_MODEL} to 4 bits with compressed-tensors...", flush=True)
        subprocess.run([sys.executable, FIXTURES / "make_real_models.py", ".", "w4a16"], check=True)
        tell("w4a16", depth="probe", module="model.layers.15.mlp.down_proj")


if __name__ == "__main__":
    main()
