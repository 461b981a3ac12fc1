"""The compiled loops against NumPy's and ml_dtypes' own arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from repack.checkpoint.tensor import numpy_dtype
from repack.formats import kernels
from repack.formats.bits import in_rows, pack
from repack.formats.coded import E2M1, E4M3, F32, FLOATS, Coded, frozen


def coded_floats(values, number=F32):
    return Coded(frozen(values[None]).view(np.uint8), number, 8 * values.itemsize, 0, len(values))


def decoded(coded, dtype):
    out = np.empty((1, coded.width), numpy_dtype(dtype))
    kernels.decode(coded, FLOATS[dtype], out.view(np.uint8))
    return out[0]


def assert_same_bits(found, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), is_nan)
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize(
    ("number", "bits", "dtype"),
    [
        (E2M1, 4, ml_dtypes.float4_e2m1fn),
        (E4M3, 8, ml_dtypes.float8_e4m3fn),
        (FLOATS["F16"], 16, np.float16),
        (FLOATS["BF16"], 16, ml_dtypes.bfloat16),
    ],
)
def test_every_code_stands_for_its_number(number, bits, dtype):
    codes = np.arange(1 << bits).astype(f"u{np.dtype(dtype).itemsize}")
    coded = Coded(frozen(pack(codes[None], bits)).view(np.uint8), number, bits, 0, len(codes))
    with np.errstate(invalid="ignore"):
        assert_same_bits(decoded(coded, "F32"), codes.view(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_rounding_at_and_beside_every_tie(dtype):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_bits(decoded(coded_floats(values), dtype), values.astype(numpy_dtype(dtype)))


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
@pytest.mark.parametrize("position", [0, 517, 1000])
def test_one_value_that_is_not_the_nearest_is_seen(dtype, position):
    values = np.random.default_rng(0).normal(0, 0.02, 1001).astype(np.float32)
    rounded = values.astype(numpy_dtype(dtype))
    errors = values.astype(np.float64) - rounded.astype(np.float64)
    *sums, is_rounding = kernels.measure(coded_floats(values), coded_floats(rounded, FLOATS[dtype]))
    assert is_rounding
    assert sums == pytest.approx([errors @ errors, values @ values, abs(errors).max()], rel=1e-5)
    rounded.view(np.uint16)[position] ^= 1
    assert not kernels.measure(coded_floats(values), coded_floats(rounded, FLOATS[dtype]))[3]


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("most", [2, 3, 4])
def test_counting_agrees_with_unpacked_fields(bits, most):
    random, zero = np.random.default_rng(bits), 1 << bits - 1
    is_live = random.permuted(np.arange(4) < random.integers(3, size=(256, 1)), axis=1)
    is_live[random.integers(256)] = random.permutation(4) < most
    others = zero ^ random.integers(1, 1 << bits, is_live.shape)
    fields = np.where(is_live, others, zero).astype(f"u{max(bits // 8, 1)}").reshape(1, -1)
    data = frozen(pack(fields, bits).view(np.uint8)[0])
    zeros = sum(zero << shift for shift in range(0, 64, bits))
    found = kernels.count_nonzero(data, bits, np.uint64(zeros), ~np.uint64(0))
    assert found == (is_live.sum(), most > 2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("shape", [(2, 2), (15, 40), (16, 16), (40, 15), (33, 49), (128, 96)])
def test_any_part_of_a_matrix_is_transposed(shape, dtype):
    whole = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(200, 150), dtype=dtype)
    part = whole[3 : 3 + shape[0], 5 : 5 + shape[1]]
    for turned in (part.T, part[::-1].T, part[:, ::2].T):
        rows = in_rows(turned)
        assert rows.flags.c_contiguous
        np.testing.assert_array_equal(rows, turned)
