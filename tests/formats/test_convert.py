import math
from fractions import Fraction

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lpemu as lp
from lpemu.formats.codec import ROUNDINGS
from lpemu.formats.record import DTYPE_NAMES
from reference import rounding as slow
from reference import rounding_arrays as slow_arrays

MODES = [(rounding, saturate) for rounding in ROUNDINGS for saturate in (False, True)]
SMALL = [name for name, format in lp.FORMATS.items() if format.bits <= 8]


def around(indices, format, dtype):
    """Each value and the midpoint above it, with the floats on both sides of each, and special values."""
    points = [
        float(point)
        for index in indices
        for low, high in [(slow.magnitude_of(index, format), slow.magnitude_of(index + 1, format))]
        for point in (low, (low + high) / 2)
    ]
    limits = np.finfo(dtype)
    with np.errstate(over="ignore"):
        x = np.array(points).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype("inf"))])
    x = np.append(x, np.array([0, limits.smallest_subnormal, limits.max, np.inf, np.nan], dtype))
    x = np.concatenate([x, -x])
    if format.specials == "none":
        x = x[~np.isnan(x) & (format.signed | (x >= 0)) & (format.subnormals | (x != 0))]
    return x


def fast_codes(x, format, rounding, saturate, words):
    return lp.encode(x, format, rounding, saturate, random_words=words if rounding == "stochastic" else None)


def assert_same_codes(x, actual, expected, mode):
    wrong = np.flatnonzero(actual != np.asarray(expected))
    shown = [f"{float(x[n]).hex()} gave {actual[n]:#x}, not {expected[n]:#x}" for n in wrong[:5]]
    assert x.size and not shown, f"{mode}: {wrong.size} of {x.size} differ: {shown}"


def assert_matches_reference(x, format, modes=MODES):
    words = np.random.default_rng(0).integers(0, 2**32, x.size)
    for mode in modes:
        expected = [slow.encode(v, format, *mode, w) for v, w in zip(x.tolist(), words.tolist(), strict=True)]
        assert_same_codes(x, fast_codes(x, format, *mode, words), expected, mode)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SMALL)
def test_every_code_midpoint_and_neighbour_of_small_formats(name, dtype):
    format = lp.FORMATS[name]
    assert_matches_reference(around(range(slow.finite_count(format) + 1), format, dtype), format)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32"])
def test_every_code_midpoint_and_neighbour_of_wide_formats(name, dtype):
    format = lp.FORMATS[name]
    x = slow_arrays.boundaries(format, dtype)
    words = np.random.default_rng(0).integers(0, 2**32, x.size)
    for mode, expected in slow_arrays.encode_in_every_mode(x, format, words).items():
        assert_same_codes(x, fast_codes(x, format, *mode, words), expected, mode)


@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "fp32"])
def test_edges_of_wide_formats_in_fractions(name):
    format = lp.FORMATS[name]
    step, count = 2**format.mantissa_bits, slow.finite_count(format)
    indices = [start + n for start in (2, step, format.bias * step, count - 1) for n in (-2, -1, 0, 1)]
    for dtype in (np.float32, np.float64):
        assert_matches_reference(around(indices, format, dtype), format)


@pytest.mark.parametrize("name", [*SMALL, "fp16", "bf16"])
def test_every_code_decodes_as_the_reference_says(name):
    format = lp.FORMATS[name]
    expected = np.array([float(slow.decode(code, format)) for code in range(2**format.bits)], np.float32)
    # Long arrays go through a kernel, and short ones through numpy.
    for codes in (np.arange(min(expected.size, 300)), np.arange(1 << 16) % expected.size):
        values = lp.decode(codes, name)
        np.testing.assert_array_equal(values, expected[codes], strict=True)
        assert (np.signbit(values) == np.signbit(expected[codes]))[~np.isnan(values)].all()


@st.composite
def user_formats(draw):
    exponent_bits, mantissa_bits = draw(st.integers(1, 8)), draw(st.sampled_from([0, 1, 2, 3, 6, 11, 22, 23]))
    bias = 2 ** (exponent_bits - 1) + draw(st.sampled_from([-100, -3, -1, 0, 1, 9, 110, 125]))
    specials = draw(st.sampled_from(["ieee", "nan", "fnuz", "none"]))
    flags = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([0, 0, 2]))
    try:
        return lp.Format("mine", exponent_bits, mantissa_bits, bias, specials, *flags)
    except ValueError:
        assume(False)


@settings(max_examples=120)
@given(user_formats(), st.sampled_from([np.float32, np.float64]), st.data())
def test_formats_that_users_define(format, dtype, data):
    count = slow.finite_count(format)
    indices = {0, min(2**format.mantissa_bits, count) - 1, count - 1, data.draw(st.integers(0, count))}
    x = around(indices, format, dtype)
    assert_matches_reference(x, format)
    expected = [float(slow.rounded(value, format)) for value in x.tolist()]
    np.testing.assert_array_equal(lp.cast(x, format), np.array(expected, np.float32), strict=True)


@pytest.mark.parametrize("format", DTYPE_NAMES, ids=str)
def test_agrees_with_ml_dtypes(format):
    x = np.random.default_rng(1).integers(0, 2**32, 1 << 18, np.uint32).view(np.float32)
    x = x[~np.isnan(x)]
    dtype = np.dtype(getattr(ml_dtypes, DTYPE_NAMES[format], DTYPE_NAMES[format]))
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    assert lp.cast(x, format).dtype == dtype
    assert lp.cast(x, DTYPE_NAMES[format]).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("e4m3fn", "ocp_e4m3"), ("e5m2", "ocp_e5m2"), ("fp16", "binary16"), ("bf16", "bfloat16")],
)
def test_agrees_with_gfloat_in_every_deterministic_mode(name, theirs):
    format, info = lp.FORMATS[name], getattr(gfloat.formats, f"format_info_{theirs}")
    count = slow.finite_count(format)
    x = around([*range(130), *range(count - 9, count + 1)], format, np.float64)
    names = ["TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"]
    for rounding, their_name in zip(ROUNDINGS, names, strict=False):
        for saturate in (False, True):
            with np.errstate(all="ignore"):
                expected = gfloat.round_ndarray(info, x, gfloat.RoundMode[their_name], saturate)
            np.testing.assert_array_equal(lp.cast(x, name, rounding, saturate).astype(np.float64), expected)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("name", ["bf16", "fp32"])
def test_integers_beyond_float64_are_rounded_once(name, dtype):
    half_step = 2 ** (60 - lp.FORMATS[name].mantissa_bits)
    values = [2**61 + halves * half_step + nudge for halves in range(4) for nudge in (-1, 0, 1)]
    values += [np.iinfo(dtype).max, np.iinfo(dtype).min, 0, *(-v for v in values if dtype == np.int64)]
    assert_matches_reference(np.array(values, dtype), lp.FORMATS[name], MODES[:10])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="long double is float64 here")
def test_long_double_is_rounded_once():
    two = np.longdouble(2)
    x = np.array([1.0625 + two**-60, 1.1875 - two**-60, two**-2000, two**2000, np.inf])
    assert lp.cast(x[:2], "e4m3fn").tolist() == [1.125, 1.125]
    assert lp.encode(x[2:], "e5m2", "up").tolist() == [0x01, 0x7C, 0x7C]
    assert lp.encode(x[2:], "e5m2", "down").tolist() == [0x00, 0x7B, 0x7C]


@pytest.mark.parametrize("name", ["fp16", "bf16", "e4m3fnuz", "e8m0", "ue5m3", "e2m1"])
def test_narrow_inputs_are_read_exactly(name):
    format = lp.FORMATS[name]
    values = lp.decode(np.arange(2**format.bits), name)
    narrow = lp.cast(values, name)
    for target in ("e5m2", "e8m0", "fp32"):
        np.testing.assert_array_equal(lp.encode(narrow, target), lp.encode(values, target))


def test_layout_and_type_of_the_input_change_nothing():
    x = np.arange(-30, 30).reshape(3, 4, 5)
    expected = x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    for form in (x.tolist(), x.astype("i1"), x.astype(">i4"), x.astype(">f4"), np.asfortranarray(x, "f2")):
        np.testing.assert_array_equal(lp.encode(form, "e4m3"), expected, strict=True)
    np.testing.assert_array_equal(lp.encode(x.astype("f4")[::-1, :, ::2].T, "e4m3"), expected[::-1, :, ::2].T)
    assert lp.encode(True, "e4m3").shape == lp.decode(0x38, "e4m3").shape == lp.cast(1, "tf32").shape == ()
    assert lp.decode(lp.encode(np.zeros((0, 3)), "e2m1"), "e2m1").shape == (0, 3)


def test_results_share_no_memory_with_inputs():
    x = np.ones(4, np.float32)
    assert not np.shares_memory(lp.cast(x, "fp32"), x)
    assert not np.shares_memory(lp.decode(x.view(np.uint32), "fp32"), x)


def test_decode_takes_signed_views_and_the_format_itself():
    codes = np.array([0xBF80, 0x4000], np.uint16)
    for form in (codes, codes.view(np.int16), codes.view(ml_dtypes.bfloat16), codes.astype(">u2")):
        assert lp.decode(form, "bf16").tolist() == [-1, 2]


def test_threads_change_no_bit():
    x = np.random.default_rng(2).standard_normal(3_000_017, np.float32)
    results = []
    for count in (1, 3):
        with lp.threads(count):
            results.append(lp.decode(lp.encode(x, "e4m3fn", "stochastic", seed=5), "e4m3fn"))
            assert lp.cast(x, "e5m2").tobytes() == x.astype(ml_dtypes.float8_e5m2).tobytes()
    np.testing.assert_array_equal(*results)


class TestStochastic:
    @pytest.mark.parametrize("x", [1.03125, -300.0, 2.0**-9 * 0.3, 2.0**-30, 1 + 2.0**-35])
    def test_the_word_at_which_it_goes_up(self, x):
        low, high = (abs(float(lp.cast(abs(x), "e4m3fn", rounding))) for rounding in ("down", "up"))
        threshold = math.ceil((1 - (Fraction(abs(x)) - Fraction(low)) / Fraction(high - low)) * 2**32)
        result = lp.cast([x, x], "e4m3fn", "stochastic", random_words=[threshold - 1, threshold])
        assert abs(result).tolist() == [low, high]

    def test_a_seed_is_unbiased_and_repeats(self):
        x = np.full(100_000, 1.0375)
        first, again, other = (lp.cast(x, "e4m3fn", "stochastic", seed=seed) for seed in (1, 1, 2))
        assert first.tobytes() == again.tobytes() != other.tobytes()
        assert set(first.tolist()) == {1, 1.125}
        standard_error = 0.125 * math.sqrt(0.3 * 0.7 / x.size)
        assert abs(first.astype(np.float64).mean() - 1.0375) < 4 * standard_error

    def test_words_broadcast(self):
        result = lp.cast(np.full((2, 3), 1.06), "e4m3fn", "stochastic", random_words=[[0], [2**32 - 1]])
        assert result.tolist() == [[1] * 3, [1.125] * 3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lp.encode(1, "e4m3f"), ValueError, "did you mean 'e4m3fn'"),
        (lambda: lp.encode(1, "bf16", "nearest"), ValueError, "rounding 'nearest'.*nearest_even"),
        (lambda: lp.encode(1, "bf16", saturate="no"), TypeError, "saturate must be True or False"),
        (lambda: lp.encode(1j, "bf16"), TypeError, "real numbers"),
        (lambda: lp.encode(["1"], "bf16"), TypeError, "real numbers"),
        (lambda: lp.encode([1, math.nan], "e2m1"), ValueError, "NaN, for which e2m1 has no code"),
        (lambda: lp.encode(1, "bf16", "stochastic"), ValueError, "either a seed or random_words"),
        (lambda: lp.encode(1, "bf16", "stochastic", seed=1, random_words=1), ValueError, "not both"),
        (lambda: lp.encode(1, "bf16", seed=1), ValueError, "need rounding='stochastic'"),
        (lambda: lp.encode(1, "bf16", "stochastic", seed=-1), ValueError, "seed must be from 0"),
        (lambda: lp.encode(1, "bf16", "stochastic", random_words=0.5), TypeError, "whole numbers"),
        (lambda: lp.encode(1, "bf16", "stochastic", random_words=2**32), ValueError, "from 0 to 2"),
        (lambda: lp.encode([1, 2], "bf16", "stochastic", random_words=[1, 2, 3]), ValueError, "shape"),
        (lambda: lp.decode(np.uint8([0x21]), "e2m1"), ValueError, "codes 0 to 15; unpack"),
        (lambda: lp.decode([256], "e5m2"), ValueError, "holds 256"),
        (lambda: lp.decode([-1], "e5m2"), ValueError, "holds -1"),
        (lambda: lp.decode([0x3F800001], "tf32"), ValueError, "low 13 bits"),
        (lambda: lp.decode([1.0], "e5m2"), TypeError, "whole numbers"),
        (lambda: lp.decode(lp.cast([1], "e4m3fnuz"), "e4m3fn"), TypeError, "not float8_e4m3fnuz"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
