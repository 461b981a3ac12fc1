import json

import pytest
import safetensors

from repack import limits
from repack.checkpoint.header import read_header
from repack.checkpoint.store import FolderStore, MemoryStore
from repack.errors import CheckpointError
from tests.support.paths import CHECKPOINTS


def entry(begin=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def file(header, data=4):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def parse(content):
    return read_header(MemoryStore("test", {"w.safetensors": content}), "w.safetensors")


def test_reads_what_the_safetensors_library_reads():
    folder = CHECKPOINTS / "ct-nvfp4"
    theirs = dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
    ours = read_header(FolderStore(folder), "model.safetensors")
    assert {
        name: {"dtype": t.dtype, "shape": list(t.shape), "data": t.raw().tobytes()}
        for name, t in ours.items()
    } == theirs


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "only 0 bytes"),
        (file({"a": entry()}, 3), "truncated"),
        (file({"a": entry()})[:20], "truncated inside its header"),
        (file({"a": entry()}, 9), "5 stray bytes"),
        (file({"a": entry(), "b": entry(8, 12)}, 12), "b leaves a gap"),
        (file({"a": entry(), "b": entry(2, 6)}, 6), "b overlaps"),
        (file({"a": entry(shape=[2])}), "does not fit"),
        (file({"a": entry(dtype="I4")}), "unknown dtype I4"),
        (file({"a": entry(shape=[-1])}), "entry of a is not valid"),
        (file({"a": entry(), "__metadata__": {"k": 1}}), "not valid"),
        (file([]), "not valid"),
        (file(b'{"a": 1, "a": %s}' % json.dumps(entry()).encode()), "has a twice"),
        (file(b'{"a":' + b"[" * 100_000), "w.safetensors"),
        ((limits.HEADER_BYTES + 1).to_bytes(8, "little"), "over the limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_with_its_file(content, cause):
    with pytest.raises(CheckpointError, match=cause) as error:
        parse(content)
    assert str(error.value).startswith("w.safetensors: ")


def test_scalars_and_empty_tensors_are_legal():
    tensors = parse(file({"scalar": entry(shape=[]), "empty": entry(4, 4, shape=[0, 3])}))
    assert [tensor.shape for tensor in tensors.values()] == [(), (0, 3)]
