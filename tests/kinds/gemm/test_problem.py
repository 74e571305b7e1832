"""The GEMM problem, its truth and its generators."""

import itertools

import numpy as np
import pytest

import lpemu as lp
from lpemu.core.ck_fills import scale_fill

RANDOM = np.random.default_rng(1)
A, B = RANDOM.normal(size=(2, 5, 300)), RANDOM.normal(size=(300, 130))


@pytest.mark.parametrize("layout", ["".join(letters) for letters in itertools.product("rc", repeat=3)])
def test_every_layout_means_the_same_product(layout):
    a_descale, b_descale = RANDOM.random((2, 5, 3), np.float32), RANDOM.random((3, 2), np.float32)
    expected = (A * a_descale.repeat(128, 2)[..., :300]) @ (
        B * b_descale.repeat(128, 0).repeat(128, 1)[:300, :130]
    )

    def laid(index, *arrays):
        return [array if layout[index] == "r" else array.mT for array in arrays]

    (a, a_descale), (b, b_descale) = laid(0, A, a_descale), laid(1, B, b_descale)
    problem = lp.Gemm(a, b, a_descale=a_descale, b_descale=b_descale, layout=layout)
    assert np.allclose(lp.truth(problem).out, laid(2, expected)[0], rtol=0, atol=1e-11)
    assert (problem.m, problem.n, problem.k, problem.descales) == (5, 130, 300, "block")


def test_a_vector_descales_the_rows_of_a_and_the_columns_of_b():
    rows, columns = np.arange(5.0), np.arange(130.0)
    problem = lp.Gemm(A, B.T, a_descale=rows, b_descale=columns, layout="rcr")
    assert np.allclose(lp.truth(problem).out, rows[:, None] * (A @ B) * columns)


def test_the_truth_of_two_level_scales_is_that_of_the_dequantized_values():
    a, b = (lp.quantize(x, "e2m1", 16, axis, "ue4m3", tensor_scale="auto") for x, axis in ((A, -1), (B, 0)))
    assert np.allclose(lp.truth(lp.Gemm(a, b)).out, a.dequantize(np.float64) @ b.dequantize(np.float64))


def test_a_part_is_those_outputs():
    problem = lp.random_gemm(m=140, n=140, k=300, batch=3, scales="block", layout="crc")
    rows, columns = np.array([0, 139]), np.array([5, 130, 131])
    expected = problem.rows_first(lp.truth(problem).out)[2][np.ix_(rows, columns)]
    assert np.allclose(lp.truth(problem.part(rows, columns, (2,))).out, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": B.T}, r"must be \[..., M, K\] and \[..., K, N\]"),
        ({"b": np.ones((3, 300, 2))}, "leading axes that broadcast"),
        ({"a": A[0, 0]}, "two axes or more"),
        ({"a": A.astype(int)}, "names no format"),
        ({"layout": "rc"}, "three letters"),
        ({"out_format": "e8m0"}, "cannot hold zero"),
        ({"a_descale": np.ones(300)}, "a vector of 5"),
        ({"b_descale": np.ones((2, 130))}, r"\(1 or 3, 1 or 2 or 130\)"),
        ({"a_descale": -1}, "finite and not negative"),
        ({"b": lp.quantize(B, "e4m3fn")}, "axis=-2"),
        ({"a": lp.quantize(A, "e2m1", tensor_scale=2), "a_descale": 1}, "takes no a_descale"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lp.Gemm(**{"a": A, "b": B} | arguments)


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"format": "fp16"}, "sm70 sm80 sm90 gfx942 gfx1201 gfx1250"),
        ({"format": "bf16", "k": 20000}, "sm80 sm90 gfx942"),
        (
            {"format": "e4m3fn", "b_format": "e5m2", "scales": "row"},
            "sm89 sm90 sm90-mma sm100 gfx1201 gfx950",
        ),
        ({"format": "e4m3fn", "k": 20000, "scales": "block"}, "sm89 sm90 gfx1250"),
        ({"format": "e4m3fn", "k": 20000}, "sm89 sm90"),
        ({"format": "e4m3fnuz", "scales": "tensor"}, "gfx942"),
        ({"format": "e2m3", "b_format": "e2m1"}, "sm100 gfx950 gfx1250"),
        ({"format": "e2m1", "scales": "nvfp4"}, "sm120 gfx1250"),
    ],
    ids=str,
)
def test_exact_inputs_give_the_true_sum_on_every_unit_in_any_order(options, targets):
    problem = lp.random_gemm(m=9, n=16, fill="exact", **options)
    exact = lp.truth(problem).out
    assert len(np.unique(exact)) > exact.size / 2
    assert problem.real_values("a").any(axis=0).mean() > 0.9
    for target in targets.split():
        for fields in ({}, {"k_tile": 128, "tile_order": "descending", "splits": 3}):
            assert np.array_equal(lp.emulate(problem, lp.GemmRecipe(target=target, **fields)).out, exact), (
                target
            )


def test_exact_inputs_leave_room_for_the_worst_signs():
    problem = lp.random_gemm(m=4, n=4, k=9000, fill="exact")
    worst = lp.Gemm(abs(problem.a), abs(problem.b))
    assert np.array_equal(lp.emulate(worst, "sm90").out, lp.truth(worst).out)


def test_the_ck_fill_draws_scales_with_cks_seeds():
    problem = lp.random_gemm(fill="ck")
    assert np.array_equal(problem.a.scales, scale_fill((100, 17), seed=11941))
    assert np.array_equal(problem.b.scales, scale_fill((17, 144), seed=11943))


@pytest.mark.parametrize("scales", ["block", "mx", "nvfp4"])
def test_neighbouring_scales_differ(scales):
    scale = lp.random_gemm(scales=scales, format="e2m1").real_scales("a")[
        :, :: 128 if scales == "block" else 32
    ]
    assert (np.diff(scale, axis=0) != 0).all() and (np.diff(scale, axis=1) != 0).mean() > 0.7


@pytest.mark.parametrize(
    ("scales", "format", "error"),
    [("none", "bf16", 0.004), ("tensor", "e4m3fn", 0.05), ("row", "e4m3fn", 0.05), ("block", "e4m3fn", 0.05),
     ("mx", "e4m3fn", 0.06), ("nvfp4", "e2m1", 0.16)],
)  # fmt: skip
@pytest.mark.parametrize("layout", ["rrr", "ccr"])
def test_quantizing_keeps_the_product(scales, format, error, layout):
    a, b = (A * 1e4, B * 1e-3) if layout == "rrr" else (A.mT * 1e4, B.T * 1e-3)
    out = lp.truth(lp.quantize_gemm(a, b, scales, format=format, layout=layout)).out
    assert error / 4 < np.linalg.norm(out - 10 * A @ B) / np.linalg.norm(10 * A @ B) < error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": "rows"}, "did you mean 'row'"),
        ({"scales": "row", "block": 32}, "block=32 belongs"),
        ({"scales": "row", "fill": "ck"}, "codes of mx scales"),
        ({"format": "e8m0"}, "is for scales"),
        ({"m": 1 << 20, "n": 1 << 20, "k": 1}, "at most 2\\^31"),
    ],
)
def test_bad_generator_options(options, message):
    with pytest.raises(ValueError, match=message):
        lp.random_gemm(**options)


def test_a_batch_with_one_weight_is_labelled_as_the_one_product_that_torch_makes_of_it():
    x, w = (lp.cast(np.zeros(shape), "bf16") for shape in ((3, 8, 4096), (4096, 32)))
    problems = [lp.Gemm(x, b, out_format="bf16") for b in (w, np.stack([w] * 3))]
    evidence = [lp.get_recipe("cublas-sm90").resolved(problem).evidence for problem in problems]
    assert evidence == ["assumed", "measured"]
