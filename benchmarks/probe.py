"""Times `repack check` on the CPU beside `lm_eval --model hf`, on the probe's own passages.

Run it from the repository's root: python -m benchmarks.probe [SIZE ...]
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.probe_setup import (
    SIZES,
    find_tokenizer,
    passages,
    run_probe,
    write_model,
)
from benchmarks.process import run_python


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "3B"], help=", ".join(SIZES))
    parser.add_argument("--scheme", default="w4a16-g64")
    parser.add_argument("--alone", action="store_true", help="for a model that lm-eval cannot hold")
    arguments = parser.parse_args()
    tokenizer = find_tokenizer(None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        tasks = write_task(Path(name, "tasks"))
        for size in arguments.sizes:
            model = write_model(Path(name, size), size, arguments.scheme, tokenizer)
            ours, probe = run_probe(model, "cpu")
            print(f"{size} {arguments.scheme}, {probe['tokens']:,} tokens in {probe['dtype']}")
            print(f"  repack   {ours}", flush=True)
            if not arguments.alone:
                peer = run_python(
                    *("-m", "lm_eval", "--model", "hf", "--model_args", f"pretrained={model}"),
                    *("--tasks", "passages", "--include_path", tasks, "--device", "cpu"),
                )
                print(f"  lm_eval  {peer}")
                print(
                    f"  {peer.seconds / ours.seconds:.1f}x as fast (target 2x), in "
                    f"{ours.anonymous / peer.anonymous:.0%} of its memory (target 25% from 3B up)",
                    flush=True,
                )
            shutil.rmtree(model)


if __name__ == "__main__":
    main()
