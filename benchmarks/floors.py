"""Times the least that Python and its libraries need for a job, with none of repack's own work.

Run it from the repository's root: python -m benchmarks.floors
"""

import tempfile
from pathlib import Path

from benchmarks.jobs import Source
from benchmarks.process import compile_repack, run_python

RUNS = 5
PARSE_HEADERS = """
import click, msgspec, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with path.open("rb") as file:
        msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
msgspec.json.decode(pathlib.Path(sys.argv[1], "model.safetensors.index.json").read_bytes())
"""
AS_THE_CLI = """
import os, sys
from repack.cli import NEEDLESS_PACKAGES
sys.modules.update(dict.fromkeys(NEEDLESS_PACKAGES))
{}
os._exit(0)
"""
START_NUMBA = AS_THE_CLI.format("from repack.formats import kernels; kernels.warm_up()")
START_TORCH = AS_THE_CLI.format("""
import torch
from transformers import LlamaForCausalLM
ones = torch.ones(8, 8, device="cuda" if torch.cuda.is_available() else "cpu")
(ones @ ones).sum().item()
""")


def show(work: str, *arguments: object) -> None:
    seconds = min(run_python("-c", *arguments, watches_memory=False).seconds for _ in range(RUNS))
    print(f"| {work} | {seconds:.3f} s |", flush=True)


def main() -> None:
    compile_repack()
    print("\n## Floors\n\n| Work | Time |\n|---|---|")
    for name, layers in (("70B", 80), ("MoE", 94), ("narrow-MoE", 90)):
        with tempfile.TemporaryDirectory() as scratch:
            _, folder = Source(name, "w4a16", layers, values=False).write(Path(scratch))
            show(f"Import click and msgspec, and parse the JSON of {name}", PARSE_HEADERS, folder)
    show("Import NumPy and Numba, and load one compiled loop", START_NUMBA)
    show("Import torch and one class of transformers, and start the device", START_TORCH)


if __name__ == "__main__":
    main()
