"""The package and its slow twin against every array that Tenstorrent's simulator produced."""

import numpy as np
import pytest

import lpemu as lp
from lpemu import tensix
from reference import tensix as slow
from reference.tensix import Core
from tests.tensix.patterns import MODES, assert_same, bits, target_of, values

# The slow twin takes every n-th value.
SAMPLE = 7
CHIPS = {"wh": True, "bh": False}


@pytest.fixture
def vectors(shared):
    """Opens a file whose every array the test must then take."""
    opened = []

    def vectors(name):
        opened.append(dict(np.load(shared(f"tensix/vectors/{name}.npz"))))
        return opened[-1].pop

    yield vectors
    assert not any(opened), f"not compared: {[list(arrays) for arrays in opened]}"


def assert_twin(function, expected, *operands):
    columns = [bits(array)[::SAMPLE].tolist() for array in operands]
    assert_same(expected[::SAMPLE], list(map(function, *columns)))


def test_multiply(vectors):
    take = vectors("elwmul")
    a, b = values(take("a")), values(take("b"))
    for fidelity, dst_bits in MODES:
        expected = values(take(f"dst{dst_bits}_f{fidelity}"))
        for wormhole in CHIPS.values():
            core = Core(wormhole, fidelity, dst_bits)
            assert_same(tensix.multiply(a, b, target=target_of(core)), expected)
        assert_twin(lambda x, y, core=core: slow.multiply(core, x, y), expected, a, b)
        if dst_bits == 32:
            assert_same(tensix.pack(expected), values(take(f"packed32_f{fidelity}")))


def test_add_and_subtract(vectors):
    take = vectors("elwadd")
    a, b = values(take("a")), values(take("b"))
    for name, operation, flip in (("add", tensix.add, 0), ("sub", tensix.subtract, slow.SIGN)):
        for dst_bits in (16, 32):
            expected = values(take(f"{name}_dst{dst_bits}"))
            for wormhole in CHIPS.values():
                core = Core(wormhole, 0, dst_bits)
                assert_same(operation(a, b, target=target_of(core)), expected)
            assert_twin(lambda x, y, core=core, flip=flip: slow.add(core, x, y ^ flip), expected, a, b)
        assert_same(tensix.pack(operation(a, b)), values(take(f"{name}_packed32")))


def test_accumulation(vectors):
    take = vectors("accumulate")
    a, b = values(take("a")), values(take("b"))
    for dst_bits in (32, 16):
        dst = values(take(f"dst{dst_bits}_in"))
        for phase in (0, 1, 2, 3, None):
            name = f"{'add' if phase is None else f'mul_p{phase}'}_dst{dst_bits}"
            outputs = [take(f"{name}_{chip}") for chip in CHIPS] if dst_bits == 32 else [take(name)] * 2
            for wormhole, expected in zip(CHIPS.values(), map(values, outputs), strict=True):
                core = Core(wormhole, 4, dst_bits)
                if phase is None:
                    assert_same(tensix.add(a, b, dst, target_of(core)), expected)
                    assert_twin(lambda *row, core=core: slow.add(core, *row), expected, a, b, dst)
                else:
                    assert_same(tensix.multiply(a, b, dst, target_of(core), phase=phase), expected)
                    assert_twin(
                        lambda *row, c=core, p=phase: slow.multiply(c, *row, [p]), expected, a, b, dst
                    )


def test_packer(vectors):
    take = vectors("pack")
    for dst_bits in (32, 16):
        dst, expected = values(take(f"dst{dst_bits}")), values(take(f"from{dst_bits}"))
        assert_same(tensix.pack(dst), expected)
        assert_twin(slow.pack, expected, dst)


def test_block_formats(vectors):
    take = vectors("bfp")
    dsts = {dst_bits: values(take(f"dst{dst_bits}")) for dst_bits in (32, 16)}
    routes = [
        (32, "e8m6", "packer"),
        (16, "e8m6", "packer"),
        (32, "trunc", "precise"),
        (16, "bf16", "precise"),
    ]
    for width in (8, 4, 2):
        format = f"Bfp{width}_b"
        # The simulator has no e8m6 route to Bfp2_b.
        for dst_bits, name, route in routes[2:] if width == 2 else routes:
            expected = take(f"bfp{width}_dst{dst_bits}_{name}")
            np.testing.assert_array_equal(tensix.encode_bfp(dsts[dst_bits], format, route), expected)
        assert_same(tensix.decode_bfp(take(f"unpack{width}_in"), format), values(take(f"unpack{width}_out")))


def test_matmul(vectors):
    take = vectors("matmul")
    for case in ("normal", "wide"):
        left, right = values(take(f"{case}_lhs")), values(take(f"{case}_rhs"))
        for fidelity, dst_bits in MODES:
            name = f"{case}_f{fidelity}_dst{dst_bits}"
            outputs = [take(f"{name}_{chip}") for chip in CHIPS] if dst_bits == 32 else [take(name)] * 2
            for wormhole, expected in zip(CHIPS.values(), map(values, outputs), strict=True):
                core = Core(wormhole, fidelity, dst_bits)
                assert_same(lp.matmul(left, right, target=target_of(core)), expected)
                assert_same(lp.emulate(lp.Gemm(left, right), target_of(core)).out, expected)
                diagonal = [
                    slow.dot(core, bits(left)[n].tolist(), bits(right)[:, n].tolist()) for n in range(32)
                ]
                assert_same(expected.diagonal(), diagonal)


def test_rope(vectors, tmp_path):
    take = vectors("rope")
    buffers = dict.fromkeys((0, 1, 2, 3, 4, 5, 16), "Float16_b")
    for case in ("full", "partial"):
        x, cos, sin = (values(take(f"{case}_{name}")) for name in ("x", "cos", "sin"))
        rotated, dim = cos.shape[1], int(take(f"{case}_head_dim"))
        sin.view(np.uint16)[:, : rotated // 2] ^= 0x8000
        positions = int(take(f"{case}_first_position")) + np.arange(len(x))
        own_cos, own_sin = lp.rope_tables(positions, rotated, float(take(f"{case}_theta")))
        assert_same(own_cos, cos)
        assert_same(own_sin, sin)
        for fidelity, dst_bits in MODES:
            expected, table = values(take(f"{case}_out_f{fidelity}_dst{dst_bits}")), tmp_path / "rope.cbtable"
            settings = f"math_fidelity {fidelity}\ndst_accum_mode {int(dst_bits == 32)}\n"
            table.write_text(
                settings + "".join(f"cb {index} {format}\n" for index, format in buffers.items())
            )
            for chip in ("wormhole", "blackhole"):
                result = lp.emulate(lp.Rope(x, cos, sin, head_dim=dim), lp.read_cbtable(table, chip))
                assert_same(result.out, expected)
                assert result.evidence == "simulator"
            for token in range(0, len(x), SAMPLE):
                rows = (bits(row).tolist() for row in (x[token, :dim], cos[token], sin[token]))
                assert_same(
                    expected[token, :dim], slow.rope_head(Core(False, fidelity, dst_bits), *rows, buffers)
                )
