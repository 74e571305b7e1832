import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpemu as lp
from lpemu.formats.blocks import RULES
from lpemu.formats.codec import ROUNDINGS
from reference import blocks as slow


def awkward(generator, shape, dtype):
    """Ties and values beside powers of two, in a band of exponents that may lie at the type's limits."""
    limits = ml_dtypes.finfo(dtype)
    centre = generator.choice([0, 0, -9, 11, limits.minexp - 2, limits.minexp + 9, limits.maxexp - 2])
    significands = generator.choice([0, 1, 1.0625, 1.25, 1.5, 1.75, 1.9375, 1.3579], shape)
    nudged = significands * (1 + generator.integers(-1, 2, shape) * float(limits.eps))
    spread = generator.choice([2, 20, 300])
    x = np.ldexp(nudged, centre - generator.integers(0, spread, shape)) * generator.choice([-1, 1], shape)
    if generator.random() < 0.2:
        x.flat[generator.integers(x.size)] = generator.choice([np.nan, np.inf, -np.inf])
    return x.astype(dtype)


def rows_of(array, axis):
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]).tolist()


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_equals_the_reference(seed):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    format = lp.FORMATS[pick("e4m3fn", "e4m3fnuz", "e5m2", "e2m3", "e3m2", "e2m1", "bf16")]
    scale_format = lp.FORMATS[pick("e8m0", "e8m0", "e8m0", "ue4m3", "ue5m3", "e4m3fn", "fp32")]
    shape = pick((70,), (3, 33), (35, 2), (2, 5, 19), (1, 1))
    axis, block = int(generator.integers(-len(shape), len(shape))), pick(1, 3, 16, 32, 128)
    rule, rounding = pick(*RULES), pick("nearest_even", pick(*ROUNDINGS))
    tensor_scale = None if format.name == "bf16" else pick(None, None, 0.37, "auto")
    x = awkward(generator, shape, pick(np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16))
    words = generator.integers(0, 2**32, shape)
    options = {"random_words": words} if rounding == "stochastic" else {}

    mx = lp.quantize(
        x, format, block, axis, scale_format, rule, tensor_scale=tensor_scale, rounding=rounding, **options
    )

    outer = mx.tensor_scale or 1
    expected = [
        slow.quantize_row(row, block, format, scale_format, rule, outer, rounding, row_words)
        for row, row_words in zip(rows_of(x.astype(np.float64), axis), rows_of(words, axis), strict=True)
    ]
    assert list(zip(rows_of(mx.codes, axis), rows_of(mx.scales, axis), strict=True)) == expected
    exact = np.array(
        [slow.dequantize_row(*row, block, format, scale_format, outer) for row in expected], float
    )
    np.testing.assert_array_equal(rows_of(mx.dequantize(np.float64), axis), exact)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(rows_of(mx.dequantize(), axis), exact.astype(np.float32))


@pytest.mark.parametrize(
    ("scale_format", "least", "nan"), [("e8m0", 0, 0xFF), ("ue4m3", 1, 0x7F), ("ue5m3", 1, 0xFF)]
)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e2m1"])
def test_zero_tiny_and_non_finite_blocks(name, rule, scale_format, least, nan):
    x = np.float32([0, 0, 1e-45, 0, np.inf, 1, 1, np.nan, 4, -2])
    mx = lp.quantize(x, name, 2, scale_format=scale_format, rule=rule)
    assert mx.scales[:4].tolist() == [least, least, nan, nan]
    assert not mx.codes[:8].any()
    np.testing.assert_allclose(mx.dequantize(), [0] * 4 + [np.nan] * 4 + [4, -2], rtol=0.25)
    assert np.isinf(x[4]), "the input must not be changed"


def test_default_rule_follows_the_scale_format():
    assert lp.quantize([7.0], "e2m1").dequantize() == 6
    assert lp.decode(lp.quantize([6.6], "e2m1", scale_format="ue4m3").scales, "ue4m3") == 1.125


def test_two_levels_reach_values_that_one_cannot():
    x = np.random.default_rng(0).standard_normal((8, 64), np.float32) * 1e6
    nvfp4 = lp.quantize(x, "e2m1", 16, scale_format="ue4m3", tensor_scale="auto")
    assert nvfp4.tensor_scale == abs(x).max() / np.float32(6 * 448)
    assert nvfp4.scales.max() == 0x7E
    assert np.linalg.norm(nvfp4.dequantize() - x) < 0.12 * np.linalg.norm(x)
    assert abs(lp.quantize(x, "e2m1", 16, scale_format="ue4m3").dequantize()).max() == 6 * 448


@pytest.mark.parametrize("axis", [0, 1])
def test_threads_change_no_bit(axis):
    x = np.random.default_rng(0).standard_normal((1801, 1703), np.float32)
    with lp.threads(1):
        one = lp.quantize(x, "e4m3fn", axis=axis)
    with lp.threads(3):
        several = lp.quantize(x, "e4m3fn", axis=axis)
    np.testing.assert_array_equal(one.codes, several.codes)
    np.testing.assert_array_equal(one.scales, several.scales)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "scales"), [((0,), (0,)), ((0, 40), (0, 2)), ((3, 0), (3, 0))])
def test_empty_arrays(shape, scales, dtype):
    mx = lp.quantize(np.zeros(shape, dtype), "e2m1", scale_format="ue4m3", tensor_scale="auto")
    assert (mx.shape, mx.scales.shape, mx.dequantize().shape) == (shape, scales, shape)


def test_built_from_a_users_own_codes():
    mx = lp.Quantized(lp.cast([[1, 2, -3]], "e4m3fn"), [[128, 126]], "e4m3", "e8m0", 2, -1, 0.5)
    assert (mx.axis, mx.format, mx.codes.dtype, mx.scales.dtype) == (1, lp.FORMATS["e4m3fn"], "u1", "u1")
    assert mx.dequantize().tolist() == [[1, 2, -0.75]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.quantize(1.0, "e2m1"), "at least one axis"),
        (lambda: lp.quantize([1], "e2m1", block=0), "block must be from 1"),
        (lambda: lp.quantize([1], "e2m1", axis=1), "axis must be from -1 to 0"),
        (lambda: lp.quantize([1], "e2m1", rule="round"), "rule 'round'.*floor, ceil"),
        (lambda: lp.quantize([1], "e2m1", scale_format="e8"), "unknown scale_format"),
        (lambda: lp.quantize([1], "e2m1", tensor_scale=0), "tensor_scale must be a positive"),
        (lambda: lp.quantize([1], "e2m1", tensor_scale="amax"), "'auto'"),
        (lambda: lp.quantize([1], "fp16", scale_format="fp32", tensor_scale=2), "mantissa bits between"),
        (lambda: lp.quantize([math.inf], "e2m1", scale_format="e3m2"), "scale_format with a NaN"),
        (lambda: lp.quantize([1.0], "e2m1", reciprocal=True), "not float64"),
        (lambda: lp.quantize([1], "e2m1").dequantize(np.int8), "float32 or float64"),
        (lambda: lp.Quantized([1, 2, 3], [127], "e2m1", "e8m0", 2, 0), r"shape \(1,\).*need \(2,\)"),
        (lambda: lp.Quantized([0x21], [127], "e2m1", "e8m0", 2, 0), "lp.unpack"),
        (lambda: lp.Quantized([1], [0x80], "e2m1", "ue4m3", 2, 0), "scales holds 128"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
