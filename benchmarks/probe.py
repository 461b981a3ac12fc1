"""Times `repack check` on the CPU beside `lm_eval --model hf`, on the probe's own passages.

Run it from the repository's root: python -m benchmarks.probe [SIZE ...]
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.probe_setup import SIZES, find_tokenizer, passages, run_probe, write_model
from benchmarks.process import compile_repack, run_python


def write_task(folder: Path) -> Path:
    folder.mkdir()
    data = folder / "passages.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages()))
    task = {
        "task": "passages",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (folder / "passages.yaml").write_text(json.dumps(task))
    return folder


def compare(model: Path, tasks: Path, repeat: int) -> list[str]:
    pairs = []
    for _ in range(repeat):
        ours, probe = run_probe(model, "cpu")
        peer = run_python(
            *("-m", "lm_eval", "--model", "hf", "--model_args", f"pretrained={model}"),
            *("--tasks", "passages", "--include_path", tasks, "--device", "cpu"),
        )
        pairs.append((ours, peer))
    ours, peer = (min(runs, key=lambda run: run.seconds) for runs in zip(*pairs, strict=True))
    gain, memory = peer.seconds / ours.seconds, ours.anonymous / peer.anonymous
    return [f"{probe['tokens']:,}", str(ours), str(peer), f"{gain:.1f}x", f"{memory:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "3B"], help=", ".join(SIZES))
    parser.add_argument("--scheme", default="w4a16-g64")
    parser.add_argument("--repeat", type=int, default=2, help="the best run counts")
    arguments = parser.parse_args()
    tokenizer = find_tokenizer(None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    compile_repack()
    print("\n## The probe on the CPU\n\n| Model | Tokens | repack | lm-eval | Gain | Memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        tasks = write_task(Path(name, "tasks"))
        for size in arguments.sizes:
            model = write_model(Path(name, size), size, arguments.scheme, tokenizer)
            os.sync()
            cells = compare(model, tasks, arguments.repeat)
            print(f"| {size} {arguments.scheme} | {' | '.join(cells)} |", flush=True)
            shutil.rmtree(model)


if __name__ == "__main__":
    main()
