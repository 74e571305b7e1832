"""Inputs on which other libraries have gone wrong, each with its right answer."""

import math

import numpy as np
import pytest

import lpemu as lp
from reference import rounding as slow

INF, NAN = math.inf, math.nan
f32 = np.float32


def under(x, dtype=np.float64):
    return np.nextafter(dtype(x), dtype(0))


def over(x, dtype=np.float64):
    return np.nextafter(dtype(x), dtype(INF))


SATURATE = {"saturate": True}
# Where it went wrong: input, format, options, right value.
CASTS = {
    "ml_dtypes#401 rounds float64 twice": (1.1875 - 2**-40, "e4m3fn", {}, 1.125),
    "triton#5925 ties away": (np.float16(4.5), "e5m2", {}, 4),
    "pytorch#178817 saturating": (500, "e4m3fn", SATURATE, 448),
    "pytorch#178817 not saturating": (500, "e4m3fn", {}, NAN),
    "aiter#5151 truncates": (1 + 3 * 2**-9, "bf16", {}, 1.0078125),
    "vllm#46944 subnormal tie": (7 * 2**-10, "e4m3fn", {}, 4 * 2**-9),
    "torch rounds twice to e4m3fn": (1.0625 + 2**-40, "e4m3fn", {}, 1.125),
    "torch rounds twice to bf16": (1 + 2**-8 + 2**-40, "bf16", {}, 1.0078125),
    "torch rounds twice into NaN": (under(248), "e4m3fnuz", {}, 240),
    "torch rounds twice into Inf": (under(65520), "fp16", {}, 65504),
    "torch subnormal to e8m0": (f32(1.25 * 2**-127), "e8m0", {}, 2**-127),
    "onnxruntime saturates at 480": (f32(480), "e4m3fn", {}, NAN),
    "onnxruntime saturates under 496": (under(496, f32), "e4m3fn", {}, NAN),
    "onnxruntime NaN at 61440": (f32(61440), "e5m2", {}, INF),
    "onnxruntime NaN under 65536": (under(65536, f32), "e5m2", {}, INF),
    "onnx Inf to e8m0": (INF, "e8m0", {"rounding": "up", **SATURATE}, 2.0**127),
    "onnx zero to e8m0": (0.0, "e8m0", {}, NAN),
    "gfloat underflows e8m0": (2**-128, "e8m0", {}, 2**-127),
    "gfloat negative to ue5m3": (-1.0, "ue5m3", {}, NAN),
    "gfloat negative to e8m0": (-2.0, "e8m0", {}, NAN),
    "gfloat encodes unrounded": (1.24, "e4m3fn", {}, 1.25),
    "apytypes carry to normal e5m2": (7 * 2**-17, "e5m2", {}, 2**-14),
    "apytypes carry to normal fp16": (2**-14 - 2**-25, "fp16", {}, 2**-14),
    "apytypes carry to normal bf16": (2**-126 - 2**-134, "bf16", {}, 2**-126),
    "pychop overflows to zero": (70000, "e5m2", {}, INF),
    "pychop overflows to 65536": (62000, "e5m2", {}, INF),
    "pychop flushes": (over(2**-17), "e5m2", {}, 2**-16),
    "pychop loses -0": (-0.0, "e5m2", {}, -0.0),
    "pychop negative tie": (-1.125, "e5m2", {"rounding": "nearest_away"}, -1.25),
    "microxcaling log2 rounds up": (f32(15.999999), "bf16", {"rounding": "toward_zero"}, 15.9375),
    "microxcaling under half a step": (under(2**-10, f32), "e4m3fn", {}, 0.0),
    "microxcaling loses -0": (-0.0, "e4m3fn", {}, -0.0),
    "microxcaling invents Inf": (465, "e4m3fn", {}, NAN),
    "microxcaling saturates to NaN": (np.finfo(f32).max, "e4m3fn", SATURATE, 448),
    "convention: the tie above 448": (464, "e4m3fn", {}, 448),
    "convention: Inf to e4m3fn": (INF, "e4m3fn", {}, NAN),
    "convention: Inf saturates": (-INF, "e5m2", SATURATE, -57344),
    "convention: e4m3 is not IEEE-like": (300, "e4m3", {}, 288),
    "convention: e8m0 tie below one": (0.75, "e8m0", {}, 1),
    "convention: e8m0 tie above one": (3, "e8m0", {}, 4),
    "convention: zero saturates in e8m0": (0.0, "e8m0", SATURATE, 2**-127),
    "convention: -0 to ue5m3": (-0.0, "e5m3", {}, 0.0),
    "convention: -0 to fnuz": (-1e-9, "e4m3fnuz", {}, 0.0),
}


@pytest.mark.parametrize("case", CASTS)
def test_casts(case):
    x, name, options, right = CASTS[case]
    np.testing.assert_equal(float(lp.cast(x, name, **options)), float(right))
    np.testing.assert_equal(float(slow.rounded(float(x), lp.get_format(name), **options)), float(right))


def test_big_endian_input():
    assert lp.cast(np.array([1.1, -2.3], ">f4"), "e5m2").tolist() == [1, -2.5]


def test_nan_codes():
    names = ("e4m3fn", "e5m2", "bf16", "e4m3fnuz", "ue5m3")
    assert [lp.encode(NAN, name) for name in names] == [0x7F, 0x7E, 0x7FC0, 0x80, 0xFF]


@pytest.mark.parametrize(
    ("codes", "name", "right"),
    [
        pytest.param([0x80, 0x38], "e4m3fnuz", [NAN, 0.5], id="triton#10745 fnuz"),
        pytest.param([0x80, 0x38], "e4m3fn", [-0.0, 1], id="triton#10745 fn"),
        pytest.param([0x01, 0xF8, 0xFE, 0xFF], "ue5m3", [2**-17, 65536, 114688, NAN], id="cutlass#3617"),
    ],
)
def test_decoding(codes, name, right):
    np.testing.assert_equal(lp.decode(codes, name).tolist(), [float(value) for value in right])


def test_end_codes_of_e8m0_scales():
    """TransformerEngine#3262."""
    mx = lp.Quantized(lp.encode([2, 2], "e4m3fn"), [0x00, 0xFF], "e4m3fn", "e8m0", 1, 0)
    np.testing.assert_array_equal(mx.dequantize(), [2**-126, NAN])


FP4 = {"format": "e2m1"}
NVFP4 = {"format": "e2m1", "block": 16, "scale_format": "ue4m3"}
TIES = [11.25, 2.34375, 4.6875, 9.375]
OCP_RULES = ("floor", "ceil", "rceil", "even")
# Where it went wrong: block, options, right scale code, right values.
BLOCKS = {
    "aiter#3992 ties away": ([6, 0.25, 1.25, 2.5, 5], FP4, 127, [6, 0, 1, 2, 4]),
    "compressed-tensors#595 zeros": ([0] * 16, {**NVFP4, "tensor_scale": "auto"}, 1, [0] * 16),
    "gfloat log2 rounds up": ([255.99998, 1], {}, 126, [224, 1]),
    **{
        f"torchao tiny {rule}": ([2**-120, 2**-125], {"rule": rule}, 0, [2**-120, 2**-125])
        for rule in OCP_RULES
    },
    "torchao rceil": ([7168.0005, 1], {"rule": "rceil"}, 132, [7168, 1]),
    "microxcaling ties away": ([256, 17], {}, 127, [256, 16]),
    "pychop loses -0": ([0.0, -0.0], {}, 0, [0.0, -0.0]),
    "exact division": (TIES, NVFP4, 0x3F, [11.25, 1.875, 3.75, 7.5]),
    "torchao's reciprocal": (TIES, {**NVFP4, "reciprocal": True}, 0x3F, [11.25, 2.8125, 5.625, 11.25]),
    "subnormal scale": ([0.01, 0.005], NVFP4, 1, [6 * 2**-9, 3 * 2**-9]),
    "torchao's least scale": ([0.01, 0.005], {**NVFP4, "subnormal_scales": False}, 8, [2**-7, 2**-7]),
    "floor saturates": ([500, 1], {}, 127, [448, 1]),
    **{f"{rule} does not": ([500, 1], {"rule": rule}, 128, [512, 1]) for rule in OCP_RULES[1:]},
    "Inf": ([INF, 1], {}, 0xFF, [NAN, NAN]),
    "NaN": ([NAN, 1], {}, 0xFF, [NAN, NAN]),
    "NaN in fp4": ([NAN, 1], FP4, 0xFF, [NAN, NAN]),
    "beyond float32": ([3.4e38], {"rule": "ceil"}, 247, [INF]),
    "a float32 subnormal": ([2**-130], {}, 0, [2**-130]),
}


@pytest.mark.parametrize("case", BLOCKS)
def test_blocks(case):
    block, options, scale, right = BLOCKS[case]
    mx = lp.quantize(f32(block), **{"format": "e4m3fn", **options})
    assert mx.scales.tolist() == [scale]
    np.testing.assert_equal(mx.dequantize().tolist(), [float(value) for value in right])


def test_a_ragged_block_does_not_reach_into_the_next_row():
    x = np.ones((2, 33), f32)
    x[0, 32] = 1e6
    assert (lp.quantize(x, "e4m3fn").dequantize()[1] == 1).all()
