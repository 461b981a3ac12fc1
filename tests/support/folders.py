"""Folders that hold more weight files than the model's own, or hold those in odd places."""

import json
import shutil

import numpy as np

from tests.support.editing import BF16, copy_checkpoint, edit_json, edit_tensors, save_tensors
from tests.support.paths import CHECKPOINTS

RECORDED = CHECKPOINTS.parent / "vllm" / "folders.json"
INDEX = "model.safetensors.index.json"
SINGLE, SHARDED, GPTQ = "ct-w4a16-g128-sym", "ct-w4a16-sharded", "gptq-v1-w4-g128"
LAST_SHARD = "model-00004-of-00004.safetensors"
HALVES = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        ".ljust(4096, b"\0")


def add_weights(folder, name, tensor):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / name, {tensor: np.ones((8, 128), BF16)})


def add_adapter(folder):
    tensor = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    add_weights(folder, "adapter_model.safetensors", tensor)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 8}')


def add_apple_double(folder):
    (folder / "._model.safetensors").write_bytes(APPLE_DOUBLE)


def add_consolidated(folder, name="consolidated.safetensors"):
    add_weights(folder, name, "tok_embeddings.weight")


def add_mistral_copy(folder):
    add_consolidated(folder)
    params = {"dim": 128, "n_layers": 1, "head_dim": 32, "hidden_dim": 256, "n_heads": 4}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 256, "max_seq_len": 512}
    (folder / "params.json").write_text(json.dumps(params))


def relist(folder, rename):
    with edit_json(folder / INDEX) as index:
        index["weight_map"] = {name: rename(file) for name, file in index["weight_map"].items()}


def move_shards(folder, pattern, rename):
    moved = {path.name for path in folder.glob(pattern)}
    for name in moved:
        (folder / rename(name)).parent.mkdir(exist_ok=True)
        shutil.move(folder / name, folder / rename(name))
    relist(folder, lambda name: rename(name) if name in moved else name)


def split(folder):
    """Make two shards and an index of a single file. The second has the MLPs."""
    with edit_tensors(folder) as tensors:
        shards = {name: HALVES[".mlp." in name] for name in tensors}
    (folder / "model.safetensors").unlink()
    for file in HALVES:
        save_tensors(folder / file, {n: t for n, t in tensors.items() if shards[n] == file})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def with_index_and_apple_double(folder):
    split(folder)
    add_apple_double(folder)


def with_mlp_below(folder):
    split(folder)
    move_shards(folder, HALVES[1], "tensors/{}".format)


def with_apple_double_alone(folder):
    (folder / INDEX).unlink()
    add_apple_double(folder)


def with_junk(folder):
    split(folder)
    (folder / "old.safetensors").write_text("version https://git-lfs.github.com/spec/v1")


CASES = {
    "adapter": (SINGLE, add_adapter),
    "adapter-and-index": (SHARDED, add_adapter),
    "apple-double": (SINGLE, add_apple_double),
    "apple-double-untied": (SHARDED, with_apple_double_alone),
    "apple-double-tied-and-index": (SINGLE, with_index_and_apple_double),
    "apple-double-gptq-and-index": (GPTQ, with_index_and_apple_double),
    "junk-tied-and-index": (SINGLE, with_junk),
    "gptq-shard-below": (GPTQ, with_mlp_below),
    "awq-shard-below": ("awq-gemm-w4-g128", with_mlp_below),
    "gptq-in-halves": (GPTQ, split),
    "apple-double-and-index": (SHARDED, add_apple_double),
    "consolidated": (SHARDED, add_consolidated),
    "consolidated-and-params": (SHARDED, add_mistral_copy),
    "consolidated-below": (
        SINGLE,
        lambda f: add_consolidated(f, "old/consolidated.00.safetensors"),
    ),
    "consolidated-hidden": (SINGLE, lambda f: add_consolidated(f, ".old/consolidated.safetensors")),
    "params-alone": (SINGLE, lambda f: (f / "params.json").write_text("{}")),
    "dense-head-below": (SINGLE, lambda f: add_weights(f, "2_Dense/model.safetensors", "w")),
    "pickle-beside": (SINGLE, lambda f: (f / "pytorch_model.bin").write_text("old")),
    "unlisted-draft": (SHARDED, lambda f: add_weights(f, "mtp.safetensors", "mtp.fc.weight")),
    "all-shards-below": (SHARDED, lambda f: move_shards(f, "*.safetensors", "tensors/{}".format)),
    "one-shard-below": (SHARDED, lambda f: move_shards(f, LAST_SHARD, "tensors/{}".format)),
    "hidden-shard": (SHARDED, lambda f: move_shards(f, LAST_SHARD, ".{}".format)),
    "shard-named-adapter": (SHARDED, lambda f: move_shards(f, LAST_SHARD, "adapter_{}".format)),
    "shard-of-another-suffix": (SHARDED, lambda f: move_shards(f, LAST_SHARD, "{}.part".format)),
    "dotted-index": (SHARDED, lambda f: relist(f, "./{}".format)),
}


def make_folder(case, parent):
    fixture, change = CASES[case]
    folder = copy_checkpoint(fixture, parent / case)
    change(folder)
    return folder
