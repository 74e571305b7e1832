from dataclasses import replace

import numpy as np
import pytest

import lpemu as lp
from lpemu import tensix
from lpemu.base.records import from_plain, to_plain
from lpemu.targets.record import Exp2, Unit
from lpemu.targets.rules import FmaChain, TensixPhases
from tests.tensix.patterns import BF16, assert_same, from_bits

ONE = np.ones((1, 1), BF16)


@pytest.mark.parametrize(("chip", "expected"), [("blackhole", -(2.0**-23)), ("wormhole", -16)])
def test_only_wormhole_has_the_defect(chip, expected):
    dst = from_bits([[0xBF800001]], 32)
    assert tensix.multiply(ONE, ONE, dst, chip) == expected
    assert lp.matmul(ONE, ONE, dst, chip) == expected


def test_settings_in_a_name_may_come_in_any_order_and_case():
    target = lp.get_target("Wormhole-dst16-HiFi2")
    assert target.name == "wormhole-hifi2-dst16"
    assert target.units[0].rule == TensixPhases(2, 16, True)
    assert lp.get_target("blackhole-hifi4-dst32") == lp.TARGETS["blackhole"]
    assert target.evidence == "simulator"
    assert from_plain(lp.Target, to_plain(target), "target") == target


def test_a_bf16_accumulator_is_the_narrow_dst():
    a, b = lp.cast(np.random.default_rng(0).standard_normal((2, 40, 40)), "bf16")
    c = np.random.default_rng(1).standard_normal((40, 40), np.float32)
    narrow = lp.matmul(a, b, c, "wormhole-hifi2", accumulator="bf16")
    assert narrow.dtype == BF16
    assert_same(narrow, lp.matmul(a, b, c, "wormhole-hifi2-dst16"))
    assert (narrow != lp.matmul(a, b, c, "wormhole-hifi2").astype(BF16)).any()


def test_a_transposed_gemm_keeps_the_left_matrix_in_src_b():
    a, b = lp.cast(np.random.default_rng(0).standard_normal((2, 40, 40)), "bf16")
    result = lp.emulate(lp.Gemm(a.T, b.T, layout="ccc"), "blackhole-lofi")
    assert_same(result.out.T, lp.matmul(a, b, target="blackhole-lofi"))
    assert (result.out != lp.matmul(b.T, a.T, target="blackhole-lofi")).any()


def test_a_loop_that_holds_the_left_matrix_in_the_lanes_sends_it_to_src_b():
    """Attention does. With one key and a scale of 1, a row's LSE is its score."""
    q, k = lp.cast(np.random.default_rng(0).standard_normal((2, 1, 1, 70, 64)), "bf16")
    target = replace(lp.get_target("blackhole-lofi"), exp2=Exp2())
    problem = lp.Attention(q, k[:, :, :1], k[:, :, :1], scale=1)
    lse = lp.emulate(problem, lp.get_recipe("ck-gfx1250").replace(target=target)).lse
    np.testing.assert_allclose(lse, lp.matmul(q, problem.k.mT, target=target)[..., 0], atol=1e-5)


def test_a_gemm_packs_its_output():
    # Short sums often end on a tie.
    a = lp.cast(np.random.default_rng(0).standard_normal((64, 2)), "bf16")
    b = a.T
    dst, result = lp.matmul(a, b, target="wormhole"), lp.emulate(lp.Gemm(a, b, "bf16"), "wormhole")
    assert_same(result.out, tensix.pack(dst))
    assert (result.out != dst.astype(BF16)).any()
    assert (result.evidence, lp.emulate(lp.Gemm(a, b, "fp16"), "wormhole").evidence) == (
        "simulator",
        "assumed",
    )


def test_packing_to_float32_copies_a_wide_dst_and_packs_a_narrow_one():
    words = [0x7FC00000, 0x80000000, 0x00010000, 0x3F810000]
    assert_same(tensix.pack(from_bits(words, 32), "Float32"), words)
    assert_same(tensix.pack(from_bits(words, 16), "Float32"), [0x7F800000, 0, 0, 0x3F810000])


def test_tile_bytes():
    sizes = {"Float32": 4096, "Tf32": 4096, "Float16": 2048, "Float16_b": 2048}
    sizes |= {"Bfp8_b": 1088, "Bfp4_b": 576, "Bfp2_b": 320}
    assert {format: tensix.tile_bytes(format) for format in sizes} == sizes
    assert tensix.Buffer(0, "Bfp4_b", 1, 32, 1, 2).tile_bytes == 16 + 16


def test_scalars_and_empty_arrays():
    assert tensix.add(np.float32(1), np.float32(2)) == 3
    assert tensix.pack(np.float32(1 + 2**-8)) == 1 + 2**-7
    assert tensix.multiply(ONE[:0], ONE).shape == (0, 1)


def test_results_share_no_memory_with_their_inputs():
    matrix = np.ones((32, 32), BF16)
    dst = np.ones((1, 1), np.float32)
    tensix.add(ONE, ONE, dst)
    assert dst == 1
    assert not np.shares_memory(tensix.tilize(matrix), matrix)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.get_target("wormhole-hifi1"), "setting of target wormhole 'hifi1'"),
        (lambda: lp.get_target("wormhole-lofi-hifi2"), "one fidelity"),
        (lambda: lp.matmul(ONE.astype(np.float16), ONE, target="wormhole"), "cannot multiply fp16"),
        (lambda: tensix.add(ONE, ONE, target="sm90"), "not a Tensix core"),
        (lambda: tensix.add(ONE, 1.0), "b has dtype float64"),
        (lambda: tensix.add(ONE, ONE, ONE), "32-bit Dst holds float32"),
        (lambda: tensix.add(np.ones(2, BF16), np.ones(3, BF16)), "do not broadcast"),
        (lambda: tensix.multiply(ONE, ONE, phase=4), "phase must be from 0 to 3"),
        (lambda: tensix.pack(ONE, "Float16"), "choose from Float16_b"),
        (lambda: tensix.pack(ONE, "Bfp8_b"), "multiple"),
        (lambda: tensix.encode_bfp(np.ones((32, 32), BF16), "Bfp8_b", "host"), "as tilize gives"),
        (lambda: tensix.encode_bfp(np.ones(1024, BF16), "Bfp8_b", "e8m6"), "unknown route"),
        (lambda: tensix.decode_bfp(bytes(1024), "Bfp8_b"), "1088"),
        (lambda: tensix.untilize(np.ones((1, 2, 1024)), (64, 32)), r"has tiles \(2, 1, 1024\)"),
        (lambda: TensixPhases(fidelity=1), "fidelity"),
        (lambda: Unit(("fp16",), TensixPhases()), "bf16 and tf32"),
        (lambda: Unit(("bf16",), TensixPhases(), accumulator="bf16"), "32-bit Dst"),
        (lambda: Unit(("bf16",), FmaChain(), accumulator="bf16"), "FmaChain"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
