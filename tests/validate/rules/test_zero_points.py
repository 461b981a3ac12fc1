import numpy as np
import pytest

import repack
from tests.support.editing import edit_quantization, edit_tensors, raw
from tests.support.faults import MLP
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.paths import CHECKPOINTS

DOWN = f"{MLP}.down_proj"


def relabel(folder, **changes):
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with edit_quantization(folder) as quantization:
        quantization |= changes
    return folder


@pytest.mark.parametrize(
    ("source", "changes", "code", "severity"),
    [
        ("gptq-v1-w4-g128", {"checkpoint_format": "gptq_v2"}, "zero-point-version", "warning"),
        ("gptq-v1-w4-g128", {"desc_act": True}, "act-order-label", "warning"),
        ("gptq-v1-w4-asym", {"sym": True}, "zero-points-not-symmetric", "error"),
        ("awq-gemm-w4-g128", {"zero_point": False}, "zero-points-not-symmetric", "error"),
    ],
)
def test_a_flipped_flag_is_found_and_flipped_back(source, changes, code, severity, copy):
    folder = relabel(copy(source), **changes)
    sole_fault(folder, code, severity)
    fixed, original = repack.load(assert_repaired(folder)), repack.load(CHECKPOINTS / source)
    np.testing.assert_array_equal(fixed.dequantize(DOWN), original.dequantize(DOWN))


def test_act_order_that_was_switched_off_in_the_config_is_an_error(copy):
    folder = relabel(copy("gptq-v1-w4-desc-act"), desc_act=False)
    [edit] = sole_fault(folder, "act-order-label", "error", "g_idx").needs
    assert (edit.path[-1], edit.value) == ("desc_act", True)


def test_one_module_of_the_other_version_is_not_cured_by_a_label(copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_tensors(folder) as tensors:
        raw(tensors[f"{DOWN}.qzeros"])[:] = 0x88
    assert sole_fault(folder, "zero-point-version", "warning", DOWN).needs == ()


def test_a_wrapped_zero_point_from_an_unknown_writer_is_not_guessed(copy):
    folder = relabel(copy("gptq-v1-w4-zero-wrap"), meta=None)
    assert sole_fault(folder, "zero-point-wrap", "error", "does not say which").needs == ()


def test_version_2_may_hold_any_zero_point(copy):
    folder = copy("gptq-v2-w4-asym")
    with edit_tensors(folder) as tensors:
        tensors[f"{DOWN}.qzeros"][0, 0] = 0x7F0F0778
    assert faults(folder) == []
