"""`identify` on emulated kernels. tests/pipelines/test_hopper_captures.py gives it real ones."""

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.blocks import RULES
from lpemu.kinds.gemm.ck.names import dealt_order
from reference.captures.library_cases import problem_of, random_case

SMALL = {"batch": 2, "heads": 2, "kv_heads": 1, "queries": 24, "keys": 300, "dim": 32}


def recovered(problem, recipe, *fields, with_lse=False, **options):
    result = lp.emulate(problem, recipe)
    found = lp.identify(problem, result.out, recipe.target, result.lse if with_lse else None, **options)
    assert found.found, found
    assert lp.check(found.problem, result.out, found.recipe).exact
    return [getattr(found.recipe, field) for field in fields]


@pytest.mark.parametrize(
    ("options", "target", "fields"),
    [
        ({"scales": "row"}, "sm90", {"promote_every": 64, "descale_order": "a_then_b"}),
        ({"scales": "block", "batch": 2, "layout": "ccc"}, "sm90", {"fuse_descale": False}),
        ({"format": "bf16"}, "gfx942", {"k_order": dealt_order(2, 8, 4)}),
        ({"format": "fp16"}, "sm80", {"tile_order": "descending", "k_tile": 32}),
        ({"format": "fp16"}, "sm90", {"accumulator": "fp16"}),
        ({"format": "bf16", "out_format": "bf16"}, "sm90", {"out_rounding": "toward_zero"}),
        ({"k": 4096}, "sm90", {"promote_every": 512, "splits": 5, "k_tile": 128}),
        ({"scales": "mx"}, "gfx1250", {"splits": 3}),
    ],
    ids=str,
)
def test_gemm_fields_are_recovered(options, target, fields):
    problem = lp.random_gemm(m=24, n=32, **options)
    assert recovered(problem, lp.GemmRecipe(target=target, **fields), *fields) == list(fields.values())


def test_a_split_is_found_where_another_descale_order_looks_better_at_first():
    problem = problem_of(random_case("scaled_mm", 29))
    recipe = lp.get_recipe("cublas-sm90")
    assert recovered(problem, recipe.replace(splits=3), "splits", start=recipe) == [3]


def test_the_gpu_is_recovered_too():
    problem = lp.random_gemm(m=8, n=16, k=200)
    found = lp.identify(problem, lp.emulate(problem, "sm89").out)
    assert (found.found, found.recipe.target.name, found.recipe.evidence) == (True, "sm89", "assumed")


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"format": "bf16"}, {"key_tile": 96, "key_order": "descending", "p_rounding": "toward_zero"}),
        (
            {"format": "fp16", "mode": "group", "mask": "b:100,0", "layout": "bshd", "sink": True},
            {"key_tile": 32},
        ),
        ({"format": "bf16", "bias": "full"}, {"key_tile": 128, "splits": 3}),
        ({"format": "e4m3fn", "descales": "ph", "bias": "alibi"}, {"p_scaling": "fixed", "key_tile": 128}),
        ({"format": "e4m3fn", "descales": "bs"}, {"p_scaling": "group", "key_tile": 64}),
    ],
    ids=str,
)
def test_attention_fields_are_recovered(options, fields):
    problem, plain = lp.random_attention(**SMALL | options), lp.AttentionRecipe(target="gfx1250")
    recipe = plain.replace(split_by="tiles", **fields)
    assert recovered(problem, recipe, *fields, start=plain) == list(fields.values())


def test_an_fp32_output_and_lse_settle_the_fusions():
    problem = lp.random_attention(**SMALL, format="bf16", out_format="fp32")
    fields = {
        "p_exponent": "separate",
        "sum_lanes": 4,
        "sum_run": 2,
        "sum_carry": "running",
        "fuse_row_sum": False,
    }
    plain = lp.AttentionRecipe(target="gfx1250")
    assert recovered(problem, plain.replace(**fields), *fields, with_lse=True, start=plain) == list(
        fields.values()
    )


def test_a_named_recipe_is_named():
    problem = lp.random_attention(**SMALL, format="bf16")
    assert (
        lp.identify(problem, lp.emulate(problem, "torch-flash-sm90").out, "sm90").same_as
        == "torch-flash-sm90"
    )


@pytest.mark.parametrize("rule", RULES)
def test_the_scale_rule_is_recovered(rule):
    real = lp.random_gemm(m=16, n=16, k=256, format="bf16")
    quantized = lp.quantize_gemm(real.a, real.b, "mx", format="e2m1", rule=rule)
    found = lp.identify(real, lp.emulate(quantized, "gfx1250").out, "gfx1250", quantized_to="e2m1")
    assert (found.found, found.scale_rules) == (True, (rule,))


def test_the_scale_rule_of_mx_attention_is_recovered():
    real = lp.random_attention(**SMALL, format="bf16")
    tensors = [
        lp.quantize(x, "e4m3fn", 32, axis, rule="rceil")
        for x, axis in zip(real.inputs, (3, 3, 2), strict=True)
    ]
    out = lp.emulate(lp.Attention(*tensors), "ck-gfx950").out
    found = lp.identify(real, out, "gfx950", quantized_to="e4m3fn")
    assert found.same_as == "ck-gfx950" and "rceil" in found.scale_rules and "floor" not in found.scale_rules


def test_one_wrong_element_outside_the_first_sample_is_not_found():
    problem = lp.random_gemm(m=200, n=200, k=48)
    out = lp.emulate(problem, "sm90").out
    out[101, 57] += 1
    found = lp.identify(problem, out, "sm90")
    assert (found.found, found.differing, found.elements) == (False, 1, 40000)
    assert repr(found).startswith("NOT FOUND") and not found.recipe.confirmed


def test_refusals():
    problem = lp.random_gemm(m=2, n=2)
    with pytest.raises(ValueError, match="cannot multiply e4m3fn"):
        lp.identify(problem, np.zeros((2, 2)), "sm80")
    with pytest.raises(ValueError, match="has shape"):
        lp.identify(problem, np.zeros((2, 3)))
    with pytest.raises(ValueError, match="has none"):
        lp.identify(problem, np.zeros((2, 2)), lse=np.zeros(2))
    with pytest.raises(ValueError, match="scales already"):
        lp.identify(lp.random_gemm(m=2, n=2, scales="row"), np.zeros((2, 2)), quantized_to="e2m1")
