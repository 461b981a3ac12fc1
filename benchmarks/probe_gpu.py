"""Times `repack check` on a GPU, and for 8B beside transformers with compressed-tensors.

Run it from the repository's root: python -m benchmarks.probe_gpu [SIZE:SCHEME ...]
It needs nvidia-ml-py, and room for a 40 GB checkpoint in the temporary folder.
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path

import pynvml

from benchmarks.probe_setup import find_tokenizer, passages, run_probe, write_model
from benchmarks.process import compile_repack, run_python

WITH_PEER = "8B:w4a16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[WITH_PEER, "70B:w4a16"])
    parser.add_argument("--tokenizer", type=Path, help="a folder, in place of a download")
    arguments = parser.parse_args()
    tokenizer = find_tokenizer(arguments.tokenizer)
    compile_repack()
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    print(pynvml.nvmlDeviceGetName(gpu))

    def gpu_bytes() -> int:
        return pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle

    with tempfile.TemporaryDirectory() as name:
        for case in arguments.cases:
            model = write_model(Path(name, "model"), *case.split(":"), tokenizer)
            ours, probe = run_probe(model, "cuda", gpu_bytes=gpu_bytes)
            print(f"{case}, {probe['tokens']:,} tokens, {len(probe['samples'])} samples")
            print(f"  repack        {ours}", flush=True)
            if case == WITH_PEER:
                job = "-m", "benchmarks.probe_peer", model, json.dumps(passages()), "cuda"
                peer = run_python(*job, gpu_bytes=gpu_bytes)
                found = json.loads(peer.output.splitlines()[-1])
                print(f"  transformers  {peer}, {found['seconds']:.1f} s after its imports")
                print(f"  {peer.seconds / ours.seconds:.1f}x as fast (target 3x)")
                ratio = probe["passages"]["english"]["perplexity"] / math.exp(found["losses"][0])
                print(f"  perplexity {ratio:.4f} times the peer's", flush=True)
            shutil.rmtree(model)


if __name__ == "__main__":
    main()
