"""Operands aimed at the edges of a matrix unit, and the comparison of lp.matmul with a slow model."""

import math

import numpy as np
from hypothesis import strategies as st

import lpemu as lp
from lpemu.formats.arrays import codes_of, dtype_of
from reference import exact, matrix_units

STYLES = ("normal", "wide", "tiny", "huge", "codes", "specials", "cancelling", "sparse", "zeros")
# Most cases are small. The others cross the edges of the compiled tiles.
SHAPES = [(3, 5), (1, 1), (4, 17), (9, 33), (131, 2), (2, 259)]
cases = st.tuples(
    st.integers(0, 2**32 - 1),
    st.sampled_from(STYLES),
    st.sampled_from(SHAPES),
    st.integers(1, 70) | st.sampled_from([16, 32, 64, 127, 129, 161]),
)


def draw_values(rng, format, shape, style):
    """An array of the format's type."""
    if style in ("codes", "specials") or (style == "wide" and format.bits <= 8):
        width = format.bits + format.padding_bits
        values = rng.integers(0, 2**width, shape).astype(f"u{format.code_bytes}").view(dtype_of(format))
        with np.errstate(invalid="ignore"):
            values[~np.isfinite(values.astype(np.float32))] = 0
        if style == "specials" and format.specials != "none":
            specials = lp.cast(rng.choice([np.inf, -np.inf, np.nan, 0], shape), format)
            values = np.where(rng.random(shape) < 1 / max(shape[-1], 3), specials, values)
        return values
    lowest, highest = math.log2(format.min_positive), format.max_exponent
    low, high = {
        "wide": (max(lowest, -20), min(highest, 20)),
        "tiny": (lowest - 1, format.min_exponent + 2)
        if rng.random() < 0.6
        else (lowest / 2 - 4, lowest / 2 + 9),
        "huge": (highest - 2, highest) if highest < 64 or rng.random() < 0.3 else (60, 65),
    }.get(style, (0, 0))
    x = rng.normal(size=shape) * 2.0 ** rng.uniform(low, high, shape)
    x *= rng.random(shape) < {"sparse": 0.2, "zeros": 0.02}.get(style, 1)
    return lp.cast(x, format, saturate=True)


def draw_product(rng, style, shape, depth, a_format, b_format, accumulator):
    """a, b and c. In the cancelling style neighbouring products, and c, undo the others."""
    a = draw_values(rng, a_format, (shape[0], depth), style)
    b = draw_values(rng, b_format, (shape[1], depth), style if rng.random() < 0.8 else "normal").T.copy()
    if style == "cancelling":
        pairs = rng.permutation(depth)[: depth // 3 * 2].reshape(2, -1)
        a[:, pairs[0]], b[pairs[0]] = -a[:, pairs[1]], b[pairs[1]]
    with np.errstate(all="ignore"):
        size = a.astype(np.float64) @ b.astype(np.float64)
        near = -size if style == "cancelling" else size * 2.0 ** rng.uniform(-30, 30, shape)
        near = lp.cast(near * rng.choice([1, 1, -1, 0], shape), accumulator)
    return a, b, np.where(rng.random(shape) < 0.6, near, draw_values(rng, accumulator, shape, style))


def draw_scales(rng, format, shape, style):
    one, last = int(lp.encode(1.0, format)), 2**format.bits - 1
    reach = last if style in ("codes", "tiny", "huge", "specials") else 12
    codes = rng.integers(max(one - reach, 0), min(one + reach, last), shape)
    return np.where((style == "specials") & (rng.random(shape) < 0.1), last, codes).astype(np.uint8)


def numbers(codes, format):
    return [matrix_units.number(code, format) for code in codes_of(np.ascontiguousarray(codes)).tolist()]


def scales_along_k(scales, format, block, depth):
    return numbers(np.repeat(scales, block)[:depth], format)


def hold_against(instruction, target, unit, case, formats, scale_formats=None):
    """Run lp.matmul on a case, and a sample of its outputs through the slow model."""
    seed, style, shape, depth = case
    rng, accumulator, block = np.random.default_rng(seed), lp.get_format(unit.accumulator), unit.scale_block
    a, b, c = draw_product(rng, style, shape, depth, *formats, accumulator)
    left, right = a, b
    if block:
        blocks = -(-depth // block)
        a_scales = draw_scales(rng, scale_formats[0], (shape[0], blocks), style)
        b_scales = draw_scales(rng, scale_formats[1], (blocks, shape[1]), style)
        left = lp.Quantized(codes_of(a), a_scales, formats[0], scale_formats[0], block, 1)
        right = lp.Quantized(codes_of(b), b_scales, formats[1], scale_formats[1], block, 0)
    d = lp.matmul(left, right, c, target, accumulator)
    places = {(shape[0] - 1, shape[1] - 1), *zip(*(rng.integers(0, n, 12) for n in shape), strict=True)}
    for i, j in places:
        scales = block and (
            scales_along_k(a_scales[i], scale_formats[0], block, depth),
            scales_along_k(b_scales[:, j], scale_formats[1], block, depth),
        )
        start = exact.from_bits(int(codes_of(c)[i, j])) if c.dtype == np.float32 else float(c[i, j])
        row, column = numbers(a[i], formats[0]), numbers(b[:, j], formats[1])
        expected = matrix_units.dot(instruction, row, column, start, scales)
        if math.isnan(expected) and not instruction.nan_is_known:
            assert np.isnan(d[i, j])
        else:
            code = codes_of(np.array(expected).astype(d.dtype))
            assert hex(codes_of(d)[i, j]) == hex(code), (i, j, a[i], b[:, j], c[i, j])
