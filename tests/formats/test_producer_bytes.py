import json

import numpy as np
import pytest

import repack
from tests.support.files import weight_hash
from tests.support.paths import ROOT

FOLDERS = sorted(path.parent for path in (ROOT / "fixtures").glob("*/*/expected.json"))
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def expected_modules(folder):
    modules = json.loads((folder / "expected.json").read_bytes())["modules"]
    assert modules
    return modules


@each_folder
def test_every_weight_decodes_to_the_hash_that_its_producer_gave(folder):
    model = repack.load(folder)
    for name, expected in expected_modules(folder).items():
        weight = model.dequantize(name)
        assert (weight.dtype, list(weight.shape)) == (np.float32, expected["shape"])
        assert weight_hash(weight) == expected["sha256"], name


@each_folder
def test_any_range_decodes_as_it_does_in_the_whole(folder):
    model, random = repack.load(folder), np.random.default_rng(0)
    weight = model.weight(next(iter(expected_modules(folder))))
    whole = weight.dequantize()
    for _ in range(8):
        rows, columns = (
            slice(*sorted(random.choice(length + 1, 2, replace=False).tolist()))
            for length in whole.shape
        )
        np.testing.assert_array_equal(weight.values(rows, columns), whole[rows, columns])
