"""Edits a copy of a checkpoint in place."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from repack.checkpoint.header import read_header
from repack.checkpoint.store import FolderStore
from repack.checkpoint.tensor import NUMPY_NAMES, numpy_dtype
from tests.support.paths import CHECKPOINTS, EXPORTS

BF16 = numpy_dtype("BF16")
DTYPE_NAMES = {numpy_dtype(name): name for name in NUMPY_NAMES}


def copy_checkpoint(name, folder):
    """A writable copy of a fixture, less the hashes that describe the original."""
    folder.mkdir(parents=True)
    source = EXPORTS / name if (EXPORTS / name).exists() else CHECKPOINTS / name
    for path in source.iterdir():
        if path.name != "expected.json":
            shutil.copyfile(path, folder / path.name)
    return folder


@contextmanager
def edit_json(path):
    value = json.loads(path.read_bytes())
    yield value
    path.write_text(json.dumps(value, indent=2))


def suit_transformers_4(folder):
    """Most fixtures name a tokenizer class that older releases of vLLM refuse."""
    with edit_json(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return folder


@contextmanager
def edit_quantization(folder):
    with edit_json(folder / "config.json") as config:
        yield config.get("quantization_config") or config["compression_config"]


@contextmanager
def edit_scheme(folder):
    """The weight scheme of a compressed-tensors config."""
    with edit_quantization(folder) as quantization:
        yield next(iter(quantization["config_groups"].values()))["weights"]


@contextmanager
def edit_tensors(folder, file=None):
    """The arrays of one weight file, by name. Without `file`, there must be only one."""
    [path] = [folder / file] if file else folder.glob("*.safetensors")
    header = read_header(FolderStore(folder), path.name)
    tensors = {name: tensor.array().copy() for name, tensor in header.items()}
    yield tensors
    save_tensors(path, tensors)


def save_tensors(path: Path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    for name, array in ordered:
        span = [end, end := end + array.nbytes]
        header[name] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(array.tobytes() for _, array in ordered)
    path.unlink(missing_ok=True)  # the old file may still be mapped
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def raw(array):
    return array.reshape(-1).view(np.uint8)


def drop_all(folder, suffix):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith(suffix)]:
            del tensors[name]


def make_float(folder, module):
    """Replace an 8-bit module, scaled per tensor or per channel, with a bfloat16 weight."""
    with edit_tensors(folder) as tensors:
        names = [name for name in tensors if name.startswith(f"{module}.")]
        parts = {name.rpartition(".")[2]: tensors.pop(name).astype(np.float32) for name in names}
        tensors[f"{module}.weight"] = (parts["weight"] * parts["weight_scale"]).astype(BF16)
