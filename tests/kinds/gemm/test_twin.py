"""The emulation against the slow model, over drawn problems and recipes."""

import itertools
import random

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.arrays import codes_of
from reference import gemm

FLOAT_SCALES = ("none", "tensor", "row", "block")
# A target, the formats of A and B, and the kinds of scales to draw from.
OPERANDS = [
    ("sm90", "e4m3fn", "e5m2", FLOAT_SCALES),
    ("sm90", "bf16", "bf16", FLOAT_SCALES),
    ("sm90-mma", "e4m3fn", "e4m3fn", FLOAT_SCALES),
    ("sm80", "fp16", "fp16", ("none",)),
    ("gfx942", "e4m3fnuz", "e5m2fnuz", FLOAT_SCALES),
    ("gfx1201", "fp16", "fp16", ("none", "row")),
    ("gfx1250", "e2m3", "e2m1", ("none", "mx")),
    ("gfx1250", "e2m1", "e2m1", ("nvfp4",)),
    ("gfx950", "e5m2", "e3m2", ("mx",)),
    ("sm100", "e4m3fn", "e2m1", ("mx",)),
    ("sm120", "e2m1", "e2m1", ("mx", "nvfp4")),
]


def drawn(seed, target, format, b_format, kinds):
    pick = random.Random(seed).choice
    scales = pick(kinds)
    problem = lp.random_gemm(
        seed,
        m=pick([1, 3, 70]),
        n=pick([1, 2, 70]),
        k=pick([7, 64, 100, 200, 333]),
        batch=pick([None, 2]),
        format=format,
        b_format=b_format,
        out_format=pick(["fp32", "fp32", "bf16", "fp16", "e5m2"]),
        layout="".join(pick("rc") for _ in range(3)),
        scales=scales,
        block=64 if scales == "block" else None,
    )
    free = scales in ("none", "tensor", "row")
    sums = ["fp32", "fp32", "fp32", "bf16", "fp16"]
    recipe = lp.GemmRecipe(
        target=target,
        accumulator=pick(["fp32", "fp16"]) if target == "sm80" else "fp32",
        k_tile=pick([32, 64, 128] if free else [64, 128]),
        tile_order=pick(["ascending", "descending"]),
        short_tile=pick(["last", "first"]) if free else "last",
        k_order=pick([(), tuple(np.argsort(np.arange(32) // 4 % 2, stable=True).tolist())]) if free else (),
        instruction_k=pick([None, 8]) if (target, format) == ("sm90", "bf16") else None,
        promote_every=pick([0, 64, 32, 128] if free else [0, 64]),
        total_format=pick(sums),
        splits=pick([1, 2, 3, 9]),
        split_by=pick(["runs", "turns"]),
        split_multiple=pick([None, 8]) if free else None,
        split_format=pick(sums),
        merge_format=pick(sums),
        descale_order=pick(["product", "a_then_b", "b_then_a"]),
        fuse_descale=pick([True, False]),
        out_rounding=pick(["nearest_even", "nearest_away", "toward_zero"]),
    )
    return problem, recipe.resolved(problem)


@pytest.mark.parametrize("operands", OPERANDS, ids=lambda operands: "-".join(operands[:3]))
def test_the_emulation_has_the_slow_models_bits(operands):
    for seed in range(25):
        problem, recipe = drawn(seed, *operands)
        out = problem.rows_first(lp.emulate(problem, recipe).out)
        entry = tuple(extent - 1 for extent in problem.batch)
        for row, column in itertools.product({0, problem.m - 1}, {0, problem.n - 1}):
            code, place = gemm.output(problem, recipe, entry, row, column), (*entry, row, column)
            # A sum that overflows fp16 can become NaN, whose bits the slow model does not follow.
            both_nan = np.isnan(out[place]) and np.isnan(lp.decode(code, problem.out_format))
            assert both_nan or codes_of(out)[place] == code, (seed, problem)


@pytest.mark.parametrize(
    "change",
    [
        {"tile_order": "descending"},
        {"short_tile": "first"},
        {"k_order": tuple(range(63, -1, -1))},
        {"instruction_k": 8},
        {"accumulator": "fp16"},
        {"promote_every": 64},
        {"total_format": "bf16"},
        {"splits": 3},
        {"split_by": "turns"},
        {"split_multiple": 8},
        {"split_format": "fp16"},
        {"merge_format": "fp16"},
        {"descale_order": "a_then_b"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_field_changes_the_bits(change):
    problem = lp.random_gemm(m=8, n=16, k=530, format="fp16", scales="row")
    recipe = lp.GemmRecipe(target="sm90", k_tile=64, splits=2)
    assert (lp.emulate(problem, recipe).out != lp.emulate(problem, recipe.replace(**change)).out).any()


def test_a_targets_name_is_one_chain():
    problem = lp.random_gemm(format="e4m3fn", batch=2)
    result = lp.emulate(problem, "sm90")
    assert np.array_equal(result.out, lp.matmul(problem.a, problem.b, target="sm90"))
    assert result.evidence == "assumed"


def test_many_short_chains_are_cut_into_batches_without_a_change():
    problem = lp.random_gemm(m=300, n=300, k=1000, scales="block")
    recipe = lp.GemmRecipe(target="sm90", promote_every=32, splits=3, k_tile=128)
    corner = problem.part(np.arange(290, 300), np.arange(280, 300))
    assert np.array_equal(lp.emulate(problem, recipe).out[290:, 280:], lp.emulate(corner, recipe).out)


def test_a_nan_keeps_the_targets_bits_through_promotion():
    a = lp.cast(np.full((1, 256), np.nan), "e4m3fn")
    assert codes_of(lp.emulate(lp.Gemm(a, a.T, a_descale=2), "cublas-sm90").out) == 0x7FFFFFFF


def test_gfx1250_takes_exactly_its_43_combinations_of_formats_and_scales():
    choices = list(itertools.product(("e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1"), ("e8m0", "ue4m3", "ue5m3")))
    for block in (32, 16):
        legal = set()
        for (a, a_scale), (b, b_scale) in itertools.product(choices, choices):
            left = lp.quantize(np.ones((1, 32)), a, block, 1, a_scale)
            problem = lp.Gemm(left, lp.quantize(np.ones((32, 1)), b, block, 0, b_scale))
            try:
                assert lp.emulate(problem, "gfx1250").out == pytest.approx(lp.truth(problem).out)
                legal.add((a, a_scale, b, b_scale))
            except ValueError as error:
                assert "gfx1250" in str(error)
        assert len(legal) == 43
        assert ("e2m1", "ue5m3", "e5m2", "e8m0") in legal and ("e2m1", "ue5m3", "e2m1", "e8m0") not in legal


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"scales": "block"}, {"promote_every": 256}, "across two descale blocks"),
        ({"scales": "mx"}, {"short_tile": "first", "k_tile": 64}, "across two scale blocks"),
        ({"scales": "mx"}, {"promote_every": 16}, "no multiple of the scale block"),
        ({"format": "e4m3fnuz"}, {}, "cannot multiply e4m3fnuz"),
    ],
)
def test_a_recipe_that_cannot_compute_the_problem_says_why(options, fields, message):
    with pytest.raises(ValueError, match=message):
        lp.emulate(lp.random_gemm(m=2, n=2, **options), lp.GemmRecipe(target="gfx1250", **fields))
