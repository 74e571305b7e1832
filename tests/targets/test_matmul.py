"""The interface of lp.matmul and lp.dot, and what they refuse."""

import itertools

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.targets.record import Unit
from lpemu.targets.rules import AlignedSum, FmaChain

rng = np.random.default_rng(0)
A, B = lp.cast(rng.normal(size=(5, 64)), "e4m3fn"), lp.cast(rng.normal(size=(64, 5)), "e4m3fn")


def test_gfx1250_takes_exactly_the_43_legal_scale_combinations():
    sides = list(itertools.product(["e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1"], ["e8m0", "ue4m3", "ue5m3"]))

    def ones(format, scale_format, block):
        return lp.Quantized(
            lp.encode(np.ones((1, 32)), format),
            lp.encode(np.full((1, 32 // block), 2), scale_format),
            format,
            scale_format,
            block,
            1,
        )

    for block in (16, 32):
        accepted = 0
        for a, b in itertools.product(sides, repeat=2):
            legal = all(format == "e2m1" or scale == "e8m0" for format, scale in (a, b))
            if legal and (a[0] != b[0] or a[1] == b[1]):
                assert lp.dot(ones(*a, block), ones(*b, block), target="gfx1250") == 128
                accepted += 1
            else:
                with pytest.raises(ValueError, match=r"needs e8m0 scales|one scale format"):
                    lp.dot(ones(*a, block), ones(*b, block), target="gfx1250")
        assert accepted == 43


def test_dot_is_the_diagonal_of_matmul_and_leading_axes_broadcast():
    c = rng.normal(size=5).astype(np.float32)
    whole = lp.matmul(A, B, c)
    np.testing.assert_array_equal(lp.dot(A, B.T, c), whole.diagonal())
    np.testing.assert_array_equal(lp.matmul(np.stack([A, A[::-1]]), B, c), [whole, whole[::-1]])


def test_empty_products():
    assert lp.matmul(A[:0], B).shape == (0, 5)
    np.testing.assert_array_equal(lp.matmul(A[:, :0], B[:0], 2.5), np.full((5, 5), 2.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "sm80"}, "sm80 cannot multiply e4m3fn by e4m3fn; it multiplies within fp16"),
        ({"target": "gfx942"}, "e4m3fnuz"),
        ({"target": "sm9"}, "did you mean 'sm90'"),
        ({"target": 90}, "target must be a name"),
        ({"target": "gfx1250", "accumulator": "fp16"}, "no fp16 accumulator"),
        ({"b": B.astype(np.float16)}, "cannot multiply e4m3fn by fp16"),
        ({"a": A.astype(np.float64)}, "a has dtype float64"),
        ({"b": B[1:]}, r"a has shape \(5, 64\) and b \(63, 5\)"),
        ({"c": np.zeros(4)}, r"c has shape \(4,\)"),
        ({"a": lp.quantize(A, "e4m3fn")}, "offers no block scales"),
        ({"b": lp.quantize(B, "e4m3fn"), "target": "gfx1250"}, "must run along K"),
        ({"a": lp.quantize(A, "e4m3fn"), "b": lp.quantize(B, "e4m3fn", 16, 0)}, "per 32 and b per 16"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lp.matmul(**{"a": A, "b": B} | arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AlignedSum(8, 41), "bits must be from 2 to 40"),
        (lambda: AlignedSum(8, 24, groups=2), "needs late_c"),
        (lambda: Unit(("fp16",), AlignedSum(8, 24), partial_k=12), "multiple of the step"),
        (lambda: Unit(("fp16",), FmaChain(), nan=0x7F800000), "bits of a float32 NaN"),
        (lambda: Unit(("fp16",), AlignedSum(8, 24), order=(0, 0)), "order must hold each"),
    ],
)
def test_an_impossible_record_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_command_lists_every_target(capsys):
    assert main(["targets"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert set(lp.TARGETS) <= set(lines)
    assert "assumed" in lines["gfx1250"] and "measured" in lines["gfx942"] and "e4m3fnuz" in lines["gfx942"]


def test_the_command_shows_a_targets_parameters(capsys):
    for name in lp.TARGETS:
        assert main(["targets", name]) == 0
    assert "steps of 32, terms cut toward zero to 13 bits" in capsys.readouterr().out
    assert main(["targets", "sm91"]) == 2
