import json

import numpy as np
from safetensors.numpy import load_file

from repack.checkpoint.places import fill_places
from repack.checkpoint.writer import Entry, create_shards


def test_the_safetensors_library_reads_shards_written_out_of_order(tmp_path):
    arrays = {
        "a.codes": np.arange(7, dtype=np.uint8),
        "a.scale": np.float32([[1, 2], [3, 4]]).T,
        "b": np.arange(100, dtype=np.int64),
    }
    dtypes = {"a.codes": "U8", "a.scale": "F32", "b": "I64"}
    entries = {name: Entry(dtypes[name], array.shape) for name, array in arrays.items()}
    groups = [{name: entries[name] for name in names} for names in (["a.codes", "a.scale"], ["b"])]
    places = create_shards(tmp_path, groups, shard_bytes=10)
    fill_places((places[name], np.array_split(arrays[name], 2)) for name in reversed(arrays))

    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert files["a.codes"] == files["a.scale"] != files["b"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(load_file(tmp_path / files[name])[name], array)
