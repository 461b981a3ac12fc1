import numpy as np
import pytest

import repack
from repack.engines.target import Target
from repack.formats.bits import pack
from repack.validate.scan.run import scan_weights
from repack.validate.subject import Subject
from repack.workers import start_workers
from tests.support import synthetic
from tests.support.editing import edit_json, edit_quantization, edit_tensors
from tests.support.faults import MLP
from tests.support.findings import faults, sole_fault
from tests.support.paths import CHECKPOINT_NAMES, CHECKPOINTS

TWO_OF_FOUR = {"format": "dense", "sparsity_structure": "2:4", "targets": ["Linear"]}
SCHEMES = ["dense", "w4a16", "w4a16-asym", "w3a16", "w8a16", "w8a8", "ct-fp8", "nvfp4"]


def assert_true_sparsity(folder):
    model = repack.load(folder)
    with start_workers() as workers:
        statistics = scan_weights(Subject(model, Target()), workers).statistics
    found = {name: s.sparsity for name, s in statistics.items() if s.sparsity is not None}
    assert len(found) >= 7
    assert found == pytest.approx({name: (model.dequantize(name) == 0).mean() for name in found})


@pytest.mark.parametrize("name", [n for n in CHECKPOINT_NAMES if "sparse" in n or "marlin" in n])
def test_sparsity_is_the_share_of_weights_that_decode_to_zero(name):
    assert_true_sparsity(CHECKPOINTS / name)


def write_pruned(folder, scheme, monkeypatch, crowded):
    """Keeps two of each four, and three in up_proj at `crowded`, a row and a column."""

    class Pruned(synthetic.RandomWeight):
        def __init__(self, name, spec):
            self.name, self.whole = name, unpruned(name, spec)
            super().__init__(name, spec)

        def words(self, rows, columns):
            everything = slice(0, self.spec.shape[0])
            codes = self.whole.codes(everything)
            if self.name.endswith("proj"):
                zeros = self.zero_codes(everything) if self.spec.midpoint else None
                kept = (
                    self.random(3).random(codes.shape).reshape(-1, 4).argsort().reshape(codes.shape)
                )
                if zeros is None:
                    zeros = codes & 1 << self.bits - 1  # pruning by a mask leaves the sign
                codes = np.where(kept < 2, codes, zeros).astype(codes.dtype)
            if crowded and self.name.endswith("up_proj"):
                row, column = crowded
                block = row, slice(column, column + 4)
                codes[block] = (
                    np.broadcast_to(zeros, codes.shape)[block]
                    ^ np.array([1, 1, 0, 1], codes.dtype) << (self.bits == 16) * 13
                )
            return pack(np.ascontiguousarray(codes[rows, columns]), self.bits)

    unpruned = synthetic.RandomWeight
    monkeypatch.setattr(synthetic, "RandomWeight", Pruned)
    synthetic.write_checkpoint(folder, synthetic.llama(), scheme)
    with edit_json(folder / "config.json") as config:
        declared = config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
        declared["sparsity_config"] = TWO_OF_FOUR
    return folder


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_pruned_model_passes_in_every_scheme(scheme, tmp_path, monkeypatch):
    folder = write_pruned(tmp_path / "m", scheme, monkeypatch, crowded=None)
    assert faults(folder) == []
    assert_true_sparsity(folder)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_extra_non_zero_is_placed_by_module_row_and_column(scheme, tmp_path, monkeypatch):
    folder = write_pruned(tmp_path / "m", scheme, monkeypatch, crowded=(509, 252))
    place = f"{MLP}.up_proj, row 509, columns 252 to 255, has 3 non-zero weights."
    sole_fault(folder, "not-two-of-four", "error", place)
    assert_true_sparsity(folder)


def test_a_bitmask_that_is_declared_2_4_is_verified(copy):
    folder = copy("ct-sparse-bitmask")
    with edit_quantization(folder) as quantization:
        quantization["sparsity_config"]["sparsity_structure"] = "2:4"
    sole_fault(folder, "not-two-of-four", "error", "bitmask")


def test_the_place_of_bad_metadata_is_the_block_that_changes(copy):
    folder = copy("ct-marlin24-w4-g128")
    module = f"{MLP}.down_proj"
    before = repack.load(folder).dequantize(module)
    with edit_tensors(folder) as tensors:
        tensors[f"{module}.meta"][9, 301] &= ~0xF0
    row, column = np.argwhere(repack.load(folder).dequantize(module) != before)[0]
    sole_fault(folder, "marlin24-metadata", "error", f"row {row}, columns {column // 4 * 4} to")


def test_an_int8_bitmask_that_kept_its_largest_weights_is_clean(copy):
    folder = copy("ct-sparse24-bitmask-int8")
    with edit_tensors(folder) as tensors:
        for name in tensors:
            if name.endswith("compressed"):
                tensors[name][:, 0] = -127
    assert faults(folder) == []


def test_marlin24_scales_of_an_unknown_date_are_not_guessed(copy):
    folder = copy("ct2024-marlin24-w4-g128")
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = config.pop("compression_config")
    assert sole_fault(folder, "marlin24-scale-order", "warning", "two readings").needs == ()
