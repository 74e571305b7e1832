import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings

import lpemu as lp
from lpemu.testing import block_scaled, lengths, number_arrays, numbers, tensors


def sample(strategy, count):
    drawn = []
    settings(max_examples=count, phases=[Phase.generate])(given(strategy)(lambda x: drawn.append(x)))()
    return drawn


def test_numbers_reach_ties_subnormals_the_overflow_edge_and_specials():
    drawn = np.array(sample(numbers("e4m3fn"), 1500))
    grid = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    sizes = np.abs(drawn)
    assert np.isin(sizes, (grid[:-1] + grid[1:]) / 2).mean() > 0.05
    assert ((sizes > 0) & (sizes < 2.0**-6)).mean() > 0.1
    assert {448, 464, float(np.nextafter(np.float32(464), np.float32(500))), 2.0**-10, math.inf} <= set(sizes)
    assert np.isnan(drawn).any() and (np.signbit(drawn) & (drawn == 0)).any()
    np.testing.assert_array_equal(drawn, drawn.astype(np.float32))


@pytest.mark.parametrize("format", [*lp.FORMATS.values(), lp.Format("e3m4", 3, 4, 3)], ids=str)
def test_arrays_of_every_format_hold_its_ends_and_its_ties(format):
    x = np.concatenate(sample(number_arrays(format, (2000,), specials=False, dtype=np.float64), 3))
    assert np.isfinite(x).all() and (x < 0).any() == format.signed
    assert {format.max, format.min_positive, format.min_normal, 1 + format.epsilon / 2} <= set(np.abs(x))
    for array in sample(tensors(format, (3, 50)), 12):
        values = array.astype(np.float32)
        assert array.shape == (3, 50) and np.isfinite(values).all()
        np.testing.assert_array_equal(lp.cast(values, format).astype(np.float32), values)


def test_tensors_hold_specials_only_when_asked():
    drawn = np.array(sample(tensors("e5m2", (20,), specials=True), 60)).astype(np.float32)
    assert np.isinf(drawn).any() and np.isnan(drawn).any()


def test_block_scaled_tensors_have_zero_blocks_wide_scales_and_a_ragged_end():
    drawn = sample(block_scaled("e2m1", (70, 6), axis=0), 60)
    assert all(x.scales.shape == (3, 6) and np.isfinite(x.dequantize()).all() for x in drawn)
    assert any((x.dequantize()[:32] == 0).all(axis=0).any() for x in drawn)
    assert any(np.ptp(x.scales[x.scales > 0]) > 30 for x in drawn)


def test_lengths_keep_their_bounds_and_favour_edges():
    drawn = np.array(sample(lengths(1000, [128]), 300))
    assert drawn.min() >= 1 and drawn.max() <= 1000
    assert all((drawn % 128 == remainder).mean() > 0.05 for remainder in (0, 1, 127))
    assert {length % 24 for length in sample(lengths(100, [32], multiple=24), 30)} == {0}
