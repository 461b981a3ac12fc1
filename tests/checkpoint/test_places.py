import itertools
import os

import numpy as np
import pytest

from repack.checkpoint import places
from repack.checkpoint.places import Place, fill_places


@pytest.mark.parametrize("seed", range(20))
def test_places_get_their_bytes_and_nothing_else_changes(tmp_path, monkeypatch, seed):
    random, pwrite = np.random.default_rng(seed), os.pwrite
    monkeypatch.setattr(places, "BLOCK_BYTES", 64)
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:50], offset))
    expected, fillings = {}, []
    for path in (tmp_path / "a", tmp_path / "b"):
        content = expected[path] = random.integers(256, size=1500, dtype=np.uint8)
        content.tofile(path)
        edges = np.sort(random.choice([*range(0, 1500, 32), *range(0, 1500, 77)], 30)).tolist()
        for start, stop in itertools.pairwise(edges):
            if random.random() < 0.8:
                content[start:stop] ^= 0xFF
                pieces = np.array_split(content[start:stop], random.integers(1, 4))
                fillings.append((Place(path, start, stop - start), pieces))
    if seed % 2:
        random.shuffle(fillings)
    fill_places(fillings)
    for path, content in expected.items():
        assert path.read_bytes() == content.tobytes()


def test_neighbours_share_a_write(tmp_path, monkeypatch):
    path, sizes = tmp_path / "shard", []
    path.touch()
    monkeypatch.setattr(os, "pwrite", lambda _, data, offset: sizes.append(len(data)) or len(data))
    starts = (start for expert in range(100) for start in (8 * expert, 1000 + 8 * expert))
    fill_places((Place(path, start, 8), [np.zeros(8, np.uint8)]) for start in starts)
    assert sizes == [800, 800]
