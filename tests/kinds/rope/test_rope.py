import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lpemu as lp
from lpemu.core.recipes import recipe_for
from lpemu.core.strategies import tensors
from lpemu.kinds.rope.emulate import staged_products
from lpemu.kinds.rope.generate import random_rope
from lpemu.tensix import Buffer, add, pack
from reference import rounding
from reference import tensix as slow
from tests.tensix.patterns import aimed, assert_same, bits, cores, from_bits, generators, ranges, target_of

INDICES = (0, 1, 2, 3, 4, 5, 16)
TENSIX = lp.get_recipe("rope-blackhole")


def with_buffers(formats):
    return TENSIX.replace(buffers=[Buffer(*item) for item in formats.items()])


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_the_truth_turns_each_pair_as_a_complex_number(pairing):
    x, positions = np.random.default_rng(0).standard_normal((5, 3, 12)), np.array([0, 1, 7, 100, 4000])
    out = lp.truth(lp.Rope(x, *lp.rope_tables(positions, 8, 500, "fp32", pairing), pairing=pairing)).out
    real, imaginary = (
        (np.s_[..., :4], np.s_[..., 4:8]) if pairing == "half" else (np.s_[..., :8:2], np.s_[..., 1:8:2])
    )
    turn = np.exp(1j * positions[:, None, None] * 500 ** (-np.arange(4) / 4))
    assert_allclose(out[real] + 1j * out[imaginary], (x[real] + 1j * x[imaginary]) * turn, atol=1e-6)
    assert_array_equal(out[..., 8:], x[..., 8:])


@settings(max_examples=150)
@given(cores, generators, ranges, ranges, st.data())
def test_tensix_equals_the_slow_twin_with_any_buffers(core, rng, x_range, table_range, data):
    kinds = st.sampled_from(["Float16_b", "Float32", "Bfp8_b", "Bfp4_b", "Bfp2_b"])
    uniform = st.sampled_from(["Float16_b", "Float32"]).map(lambda format: [format] * 7)
    formats = dict(zip(INDICES, data.draw(uniform | st.lists(kinds, min_size=7, max_size=7)), strict=True))
    dim, rotated = data.draw(st.sampled_from([(64, 64), (96, 64), (128, 128)]))
    x = aimed(rng, (2, 2, dim), x_range, 16 if "Float16_b" in (formats[0], formats[1]) else 32)
    cos, sin = (
        aimed(rng, (2, rotated), table_range, 16 if formats[n] == "Float16_b" else 32) for n in (2, 3)
    )
    problem = lp.Rope(x, cos, sin, out_format="fp32" if formats[16] == "Float32" else "bf16")
    result = lp.emulate(problem, with_buffers(formats).replace(target=target_of(core)))
    rows = (bits(row).tolist() for row in (x[1, 1], cos[1], sin[1]))
    assert_same(result.out[1, 1], slow.rope_head(core, *rows, formats))


def test_a_float32_table_beside_bf16_activations_is_truncated():
    problem = random_rope(table_format="fp32", first_position=4096)
    truncated = (from_bits(bits(table), 16) for table in (problem.cos, problem.sin))
    expected = lp.emulate(lp.Rope(problem.x, *truncated, 128), TENSIX)
    declared = with_buffers(dict.fromkeys(INDICES, "Float16_b") | {2: "Float32", 3: "Float32"})
    for recipe in (TENSIX, declared):
        result = lp.emulate(problem, recipe)
        assert_same(result.out, expected.out)
        assert (result.evidence, expected.evidence) == ("assumed", "simulator")
    # For a Float16_b buffer the host rounds the table first.
    rounded = lp.emulate(random_rope(first_position=4096), TENSIX).out
    assert_same(lp.emulate(problem, with_buffers(dict.fromkeys(INDICES, "Float16_b"))).out, rounded)
    assert (rounded != expected.out).mean() > 0.2


def test_a_buffer_outside_the_kernel_keeps_float32_from_being_unpacked_as_tf32():
    problem, wide = random_rope(format="fp32"), dict.fromkeys(INDICES, "Float32")
    errors = [
        abs(lp.emulate(problem, with_buffers(formats)).out - lp.truth(problem).out).mean()
        for formats in (wide, wide | {7: "Float16_b"})
    ]
    assert errors[1] > 4 * errors[0]


def test_passing_through_tensix_is_no_bit_copy():
    words = np.arange(1 << 16, dtype=np.uint32).reshape(-1, 32) << 16
    x = from_bits(np.pad(words, ((0, 0), (64, 0))), 16)
    out = lp.emulate(lp.Rope(x, *lp.rope_tables(len(x), 64), 96), TENSIX).out[:, 64:]
    field = words >> 23 & 255
    assert_array_equal(
        bits(out), np.select([field == 0, field == 255], [words * 0, words & 0xFF800000], words)
    )


@settings(max_examples=100)
@given(
    st.data(), st.sampled_from(["half", "interleaved"]), st.integers(1, 40), st.integers(0, 20), st.booleans()
)
def test_gpu_forms_equal_numpy(data, pairing, pairs, unrotated, stepwise):
    x = data.draw(
        tensors(
            data.draw(st.sampled_from(["bf16", "fp16", "fp32", "e4m3fn"])),
            (3, 2, 2 * pairs + unrotated),
            specials=True,
        )
    )
    cos, sin = (
        data.draw(tensors(data.draw(st.sampled_from(["bf16", "fp32"])), (3, 2 * pairs))) for _ in range(2)
    )
    problem = lp.Rope(x, cos, sin, pairing=pairing)
    out = lp.emulate(problem, "rope-stepwise" if stepwise else "rope-float32").out

    def step(value):
        return value.astype(out.dtype).astype(np.float32) if stepwise else value

    expected, (c, s) = x.astype(np.float32), (table.astype(np.float32)[:, None] for table in (cos, sin))
    part, turned = expected[..., : 2 * pairs], np.empty((3, 2, 2 * pairs), np.float32)
    first, second = (
        (np.s_[..., :pairs], np.s_[..., pairs:]) if pairing == "half" else (np.s_[..., ::2], np.s_[..., 1::2])
    )
    turned[first], turned[second] = -part[second], part[first]
    with np.errstate(all="ignore"):
        part[...] = step(part * c) + step(turned * s)
        expected = expected.astype(out.dtype)
    numbers = ~np.isnan(expected.astype(np.float32))
    assert_array_equal(np.isnan(out.astype(np.float32)), ~numbers)
    assert_same(out[numbers], expected[numbers])


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_the_stepwise_form_is_eager_pytorch(format):
    torch = pytest.importorskip("torch")
    problem, dtype = (
        random_rope(format=format, heads=1),
        {"bf16": torch.bfloat16, "fp16": torch.float16}[format],
    )
    x, cos, sin = (torch.from_numpy(array.astype(np.float32)).to(dtype) for array in problem.inputs)
    expected = (x * cos + torch.cat((-x[:, 64:], x[:, :64]), -1) * sin).float().numpy()
    assert_array_equal(lp.emulate(problem, "rope-stepwise").out.astype(np.float32), expected)
    assert (lp.emulate(problem, "rope-float32").out.astype(np.float32) != expected).any()


@pytest.mark.parametrize("fuse", ["cos", "sin", "first"])
def test_a_fused_product_is_not_rounded(fuse):
    problem = random_rope(tokens=8, heads=1, head_dim=8, format="fp32", first_position=99)
    out = lp.emulate(problem, lp.get_recipe("rope-float32").replace(fuse=fuse)).out
    x, cos, sin = (array.tolist() for array in problem.inputs)
    fp32 = lp.get_format("fp32")
    for token, j in itertools.product(range(8), repeat=2):
        own = Fraction(x[token][j]) * Fraction(cos[token][j])
        other = Fraction(x[token][j ^ 4]) * Fraction(sin[token][j]) * (-1 if j < 4 else 1)
        exact, plain = (own, other) if fuse == "cos" or (fuse == "first" and j < 4) else (other, own)
        assert float(out[token, j]) == rounding.rounded(exact + rounding.rounded(plain, fp32), fp32)


@pytest.mark.parametrize(
    "recipe",
    [
        "rope-float32",
        "rope-stepwise",
        lp.get_recipe("rope-float32").replace(fuse="first"),
        TENSIX,
        with_buffers(dict.fromkeys(INDICES, "Float16_b") | {1: "Bfp8_b", 4: "Float32", 5: "Bfp8_b"}).replace(
            fidelity=2
        ),
    ],
    ids=str,
)
def test_the_staged_products_add_up_to_the_result(recipe):
    problem = random_rope(table_format="fp32", head_dim=96, rotated=64)
    recipe = recipe_for(problem, recipe)
    own, other = staged_products(problem, recipe)
    result = lp.emulate(problem, recipe)
    if recipe.arithmetic == "tensix":
        total = add(own.astype(np.float32), other.astype(np.float32))
        assert_same(pack(result.unrounded), result.out)
    else:
        total = (own + other).astype(np.float32)
    assert_array_equal(problem.by_head(result.unrounded)[..., :64], total)


def test_threads_change_no_bit():
    problem = random_rope(tokens=1024, heads=8)
    with lp.threads(1):
        alone = lp.emulate(problem, TENSIX).out
    with lp.threads(3):
        assert_same(lp.emulate(problem, TENSIX).out, alone)


def test_a_recipe_file_sets_the_fidelity(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "rope-wormhole"\nfidelity = 2\ndst_bits = 16\n')
    expected = lp.emulate(random_rope(), TENSIX.replace(target="wormhole-hifi2-dst16")).out
    assert_same(lp.emulate(random_rope(), tmp_path / "mine.toml").out, expected)
    assert (expected != lp.emulate(random_rope(), TENSIX).out).any()


X, TABLE = np.ones((2, 8), np.float32), np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.Rope(X, TABLE, TABLE), "give head_dim"),
        (lambda: lp.Rope(X, TABLE, TABLE, 6), "not whole heads"),
        (lambda: lp.Rope(X, TABLE, TABLE, 2), "up to head_dim 2"),
        (lambda: lp.Rope(X, TABLE[:1], TABLE[:1], 4), "x's 2 tokens"),
        (lambda: lp.Rope(X, TABLE[:, :3], TABLE[:, :3], 4), "even number"),
        (lambda: lp.Rope(X.astype(np.uint16), TABLE, TABLE, 4), "names no format"),
        (lambda: lp.Rope(X, TABLE, TABLE, 4, "neox"), "unknown pairing"),
        (lambda: lp.emulate(lp.Rope(X.astype(float), TABLE, TABLE, 4), "rope-float32"), "float64"),
        (lambda: lp.emulate(random_rope(pairing="interleaved"), TENSIX), "needs pairing 'half'"),
        (lambda: lp.emulate(random_rope(head_dim=96), TENSIX), "multiple of 64"),
        (lambda: lp.emulate(random_rope(head_dim=80, rotated=64), TENSIX), "multiple of 32"),
        (lambda: lp.emulate(random_rope(format="fp16"), TENSIX), "takes bf16 or fp32"),
        (
            lambda: lp.emulate(random_rope(), with_buffers(dict.fromkeys(INDICES, "Float32"))),
            "out_format fp32",
        ),
        (lambda: TENSIX.replace(target="sm90"), "does not run on target sm90"),
        (lambda: TENSIX.replace(fuse="cos"), "no use for fuse"),
        (lambda: lp.get_recipe("rope-float32").replace(fidelity=2), "no use for fidelity"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
