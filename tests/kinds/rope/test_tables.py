import hashlib
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lpemu as lp
from lpemu.kinds.rope.tables import LARGEST_ANGLE, cos_and_sin, standard_frequencies


def test_the_series_agree_with_the_c_library():
    rng = np.random.default_rng(0)
    anywhere = rng.uniform(-1, 1, 20000) * 2.0 ** rng.integers(-40, 32, 20000)
    near_zeros = rng.integers(0, LARGEST_ANGLE / 2, 5000) * (math.pi / 2)
    angles = np.concatenate([anywhere, near_zeros, [0, LARGEST_ANGLE]])
    for found, function in zip(cos_and_sin(angles), (math.cos, math.sin), strict=True):
        assert_allclose(found, list(map(function, angles)), rtol=2.0**-50, atol=0)


@pytest.mark.parametrize(("rotated", "theta"), [(128, 1e4), (96, 5e5), (80, 1e6)])
def test_the_frequencies_are_powers_of_theta(rotated, theta):
    expected = [theta ** (-2 * pair / rotated) for pair in range(rotated // 2)]
    assert_allclose(standard_frequencies(rotated, theta), expected, rtol=2.0**-52, atol=0)


def test_the_bits_are_frozen():
    """The digest is of tables from glibc's pow, cos and sin."""
    cos, sin = lp.rope_tables(np.arange(0, 1 << 20, 997), 128, 500000, "fp32")
    assert hashlib.sha256(cos.tobytes() + sin.tobytes()).hexdigest()[:16] == "3cd338dee7603929"


def test_given_frequencies_and_fractional_positions():
    cos, sin = lp.rope_tables([0.5, -3], 4, format="fp32", pairing="interleaved", frequencies=[1, 0.25])
    angles = np.array([[0.5, 0.5, 0.125, 0.125], [-3, -3, -0.75, -0.75]])
    assert_array_equal(cos, np.cos(angles).astype(np.float32), strict=True)
    assert_array_equal(sin, np.sin(angles).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rotated": 7}, "even"),
        ({"positions": 0}, "count of positions"),
        ({"positions": [[1]]}, "one position for each token"),
        ({"positions": [2**40]}, "must stay within"),
        ({"positions": [math.nan]}, "must stay within"),
        ({"theta": 0}, "theta"),
        ({"theta": 10, "frequencies": [1] * 4}, "both given"),
        ({"frequencies": [1] * 8}, "each of 4 pairs"),
        ({"format": "e8m0"}, "no negative values"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        lp.rope_tables(**({"positions": 4, "rotated": 8} | arguments))
