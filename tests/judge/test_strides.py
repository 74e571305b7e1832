import dataclasses

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import lpemu as lp
from lpemu import tiles
from lpemu.kinds.rope.generate import random_rope
from lpemu.tiles import ByteStride, ElementStride, Indexed, Strided, Transfer

NAME = "stride-in-elements"


def normal(shape, format, seed=0):
    return lp.cast(np.random.default_rng(seed).standard_normal(shape), format)


def names(*arguments):
    return [suspect.name for suspect in lp.explain(*arguments)]


def misread(array, axis):
    strides = list(array.strides)
    strides[axis] //= array.itemsize
    return as_strided(array.view(f"u{array.itemsize}"), array.shape, strides).copy().view(array.dtype)


@pytest.mark.parametrize("stride", [None, ByteStride(128), ElementStride(64)])
def test_an_fp16_tile_read_with_a_stride_of_64_bytes(stride):
    matrix = normal((32, 64), "fp16")
    transfer = Transfer(matrix, Strided("fp16", (32, 64), stride))
    observed = tiles.load(matrix, Strided("fp16", (32, 64), ByteStride(64)))
    np.testing.assert_array_equal(observed, misread(matrix, 0))
    explanation = lp.explain(transfer, observed)
    assert [(suspect.name, suspect.form) for suspect in explanation] == [
        (NAME, "a stride of 64 bytes for 128")
    ]
    assert explanation.shape.rows == ((1, 31),)
    assert NAME in str(explanation) and NAME in explanation.to_html()
    assert (lp.check(transfer, observed).status, lp.check(transfer, matrix).status) == ("fail", "pass")
    assert names(transfer, matrix) == names(transfer, matrix[::-1]) == []


def test_a_store_whose_rows_then_overlap_in_any_order():
    tile, before = normal((4, 8), "fp32"), np.zeros(32, np.float32)
    after = before.copy()
    for row in (2, 0, 3, 1):
        after[2 * row : 2 * row + 8] = tile[row]
    assert names(Transfer(before, Strided("fp32", (4, 8)), tile), after) == [NAME]


def test_gathers():
    memory, rows = np.arange(256, dtype=np.uint16), [3, 0, 5]
    by_rows = Transfer(memory, Indexed("u16", tiles.RowIndices(rows, 4, ElementStride(16))))
    assert names(by_rows, np.array([8 * row + np.arange(4) for row in rows], np.uint16)) == [NAME]
    by_elements = Transfer(memory, Indexed("u16", tiles.ElementOffsets([2, 40, -4]), base=8))
    assert names(by_elements, np.array([5, 24, 2], np.uint16)) == [NAME]


def test_a_stride_that_would_fault_is_no_suspect():
    matrix = normal((4, 3), "fp16")
    assert names(Transfer(matrix, Strided("fp16", (4, 3), ElementStride(3))), -matrix) == []


def test_a_transfer_of_zeros_is_blind():
    zeros = np.zeros((2, 2), np.float16)
    for tile in (None, zeros):
        assert lp.check(Transfer(zeros, Strided("fp16", (2, 2)), tile), zeros).status == "blind"


@pytest.mark.parametrize("recipe", ["sm90", None])
def test_the_operands_of_a_gemm(recipe):
    a, b = normal((32, 64), "fp16"), normal((64, 48), "fp16", 1)
    in_tiles = [misread(x.reshape(-1, 16, x.shape[1]), 1).reshape(x.shape) for x in (a, b)]
    cases = {"a": (misread(a, 0), b), "b": (a, misread(b, 0)), "a, b, within tiles of 16 rows": in_tiles}
    for form, operands in cases.items():
        first = lp.explain(lp.Gemm(a, b), lp.matmul(*operands), recipe)[0]
        assert (first.name, first.form) == (NAME, form)


def test_packed_fp4_rows_lie_twice_too_far_apart():
    a, b = normal((8, 64), "e2m1"), normal((64, 8), "e4m3fn")
    wrong = np.concatenate([a[::2], np.zeros_like(a[::2])])
    assert names(lp.Gemm(a, b), lp.matmul(wrong, b, target="gfx1250"), "gfx1250")[0] == NAME


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_the_inputs_of_attention(layout):
    q, k, v = (
        normal((1, 2, 24, 64) if layout == "bhsd" else (1, 24, 2, 64), "bf16", seed) for seed in range(3)
    )
    problem = lp.Attention(q, k, v, layout=layout)
    out = lp.emulate(dataclasses.replace(problem, k=misread(k, layout.index("s"))), "ck-gfx1250").out
    first = lp.explain(problem, out, "ck-gfx1250")[0]
    assert (first.name, first.form) == (NAME, "k")


def test_the_activations_of_rope():
    problem = random_rope()
    out = lp.emulate(dataclasses.replace(problem, x=misread(problem.x, 0)), "rope-wormhole").out
    assert names(problem, out, "rope-wormhole") == [NAME]


def test_one_byte_elements_hide_it():
    with pytest.raises(ValueError, match="cannot occur"):
        lp.inject(lp.Gemm(normal((8, 32), "e4m3fn"), normal((32, 8), "e4m3fn")), "sm90", NAME)
