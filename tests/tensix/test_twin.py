"""The fast path against the slow twin."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpemu as lp
from lpemu import tensix
from reference import tensix as slow
from tests.tensix.patterns import (
    MODES,
    aimed,
    assert_same,
    bits,
    cores,
    from_bits,
    generators,
    ranges,
    target_of,
    widths,
)


def each(function, *arrays):
    return list(map(function, *(bits(array).tolist() for array in arrays)))


@settings(max_examples=300)
@given(cores, generators, ranges, ranges, widths, st.integers(1, 70))
def test_elementwise(core, rng, a_range, b_range, width, count):
    a, b = aimed(rng, count, a_range, width), aimed(rng, count, b_range, width)
    target = target_of(core)
    for fast, twin in ((tensix.multiply, slow.multiply), (tensix.add, slow.add)):
        cleared = fast(a, b, target=target)
        assert_same(cleared, each(lambda x, y, twin=twin: twin(core, x, y), a, b))
        # A Dst within a few places of the negated result cancels it, which is where the chips differ.
        near = (bits(cleared) ^ slow.SIGN) + (rng.integers(0, 3, count, np.uint32) << (32 - core.dst_bits))
        for dst in (from_bits(near, core.dst_bits), aimed(rng, count, a_range, core.dst_bits)):
            assert_same(fast(a, b, dst, target), each(lambda *row, twin=twin: twin(core, *row), a, b, dst))


@pytest.mark.parametrize(("fidelity", "dst_bits"), MODES)
@pytest.mark.parametrize("fields", [(127, 127), (70, 70), (1, 139), (180, 180)])
def test_the_float_shortcut_equals_the_phases_on_every_pair_of_significands(fidelity, dst_bits, fields):
    """A Dst that is given, even as zeros, takes the phases one by one in integers."""
    a = from_bits(fields[0] << 23 | np.arange(512)[:, None] << 14, 32)
    b = from_bits(np.arange(2)[:, None, None] << 31 | fields[1] << 23 | np.arange(1024) << 13, 32)
    target = target_of(slow.Core(True, fidelity, dst_bits))
    assert_same(tensix.multiply(a, b, target=target), tensix.multiply(a, b, from_bits(0, dst_bits), target))


@settings(max_examples=120)
@given(
    cores,
    generators,
    ranges,
    ranges,
    widths,
    st.tuples(*(st.integers(1, n) for n in (140, 300, 40))),
    st.booleans(),
)
def test_matmul(core, rng, a_range, b_range, width, shape, has_c):
    rows, depth, columns = shape
    a, b = aimed(rng, (rows, depth), a_range, width), aimed(rng, (depth, columns), b_range, width)
    c = aimed(rng, (rows, columns), a_range, core.dst_bits) if has_c else None
    d = lp.matmul(a, b, c, target_of(core))
    for row, column in [(rows - 1, columns - 1), *rng.integers(0, (rows, columns), (5, 2))]:
        start = int(bits(c)[row, column]) if has_c else 0
        assert bits(d)[row, column] == slow.dot(
            core, bits(a)[row].tolist(), bits(b)[:, column].tolist(), start
        )


@settings(max_examples=60)
@given(generators, ranges, widths, st.sampled_from([8, 4, 2]), st.sampled_from(["packer", "precise", "host"]))
def test_block_formats(rng, exponents, dst_bits, width, route):
    tile, format = aimed(rng, 1024, exponents, dst_bits), f"Bfp{width}_b"
    rows = [slow.bfp_encode(row, width, route, dst_bits) for row in bits(tile).reshape(64, 16).tolist()]
    body = sum(code << width * n for n, code in enumerate(code for _, codes in rows for code in codes))
    expected = bytes(shared for shared, _ in rows) + body.to_bytes(128 * width, "little")
    assert tensix.encode_bfp(tile, format, route).tobytes() == expected
    decoded = [slow.bfp_decode(shared, code, width) for shared, codes in rows for code in codes]
    assert_same(tensix.decode_bfp(expected, format), decoded)
    if route == "packer":
        assert_same(tensix.pack(tile, format), decoded)


def test_every_bfp8_code_under_every_exponent():
    exponents = np.repeat(np.arange(256, dtype=np.uint8), 16).reshape(64, 64)
    codes = np.tile(np.arange(256, dtype=np.uint8), 256).reshape(64, 1024)
    decoded = tensix.decode_bfp(np.concatenate([exponents, codes], axis=1).ravel(), "Bfp8_b")
    assert_same(
        decoded.ravel(), [slow.bfp_decode(shared, code, 8) for shared in range(256) for code in range(256)]
    )


@given(generators, st.integers(1, 70), st.integers(1, 70))
def test_tile_order(rng, rows, columns):
    matrix = rng.integers(1, 1 << 16, (2, rows, columns), np.uint16)
    expected = np.zeros((2, -(-rows // 32), -(-columns // 32), 1024), np.uint16)
    row, column = np.indices((rows, columns))
    expected[:, row // 32, column // 32, slow.tile_index(row % 32, column % 32)] = matrix
    np.testing.assert_array_equal(tensix.tilize(matrix), expected, strict=True)
    for tiles in (expected, expected.ravel()):
        np.testing.assert_array_equal(tensix.untilize(tiles, matrix.shape), matrix, strict=True)
