import numpy as np
import pytest

import lpemu as lp

FORMATS = ["e2m1", "e2m3", "e3m2", "ue4m3", "e5m2", lp.Format("e2m0", 2, 0, 1, "none")]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 16, 33])
def test_rows_are_little_endian_bit_strings(format, count):
    bits = lp.get_format(format).bits
    codes = np.random.default_rng(count).integers(0, 2**bits, (3, count), np.uint8)
    numbers = [sum(code << (bits * n) for n, code in enumerate(row)) for row in codes.tolist()]
    expected = [list(number.to_bytes(-(-count * bits // 8), "little")) for number in numbers]
    packed = lp.pack(codes, format)
    assert packed.tolist() == expected
    assert lp.pack(codes.T, format, axis=0).T.tolist() == expected
    np.testing.assert_array_equal(lp.unpack(packed, format, count=count), codes, strict=True)
    np.testing.assert_array_equal(lp.unpack(packed.T, format, axis=0, count=count), codes.T)


def test_the_first_fp4_element_is_the_low_nibble():
    for packed in (b"\x21", [0x21], np.uint8([0x21])):
        assert lp.decode(lp.unpack(packed, "e2m1"), "e2m1").tolist() == [0.5, 1]
    assert lp.pack(lp.cast([0.5, 1], "e2m1"), "e2m1").tolist() == [0x21]


def test_sixteen_fp6_elements_fill_three_words():
    words = lp.pack(np.arange(48, 64), "e2m3").view(np.uint32)
    assert words.shape == (3,)
    assert lp.unpack(words, "e2m3").tolist() == list(range(48, 64))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lp.pack([1], "bf16"), ValueError, "at most 8 bits"),
        (lambda: lp.pack([16], "e2m1"), ValueError, "codes 0 to 15"),
        (lambda: lp.pack([0.5], "e2m1"), TypeError, "whole numbers"),
        (lambda: lp.unpack(b"a", "e2m1", count=3), ValueError, "count must be from 0 to 2"),
        (lambda: lp.unpack([256], "e2m1"), ValueError, "bytes from 0 to 255"),
        (lambda: lp.unpack(np.array([0x21]), "e2m1"), TypeError, "not int64"),
        (lambda: lp.unpack(np.zeros(2), "e2m1"), TypeError, "not float64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
