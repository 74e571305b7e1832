import json
import math

import ml_dtypes
import numpy as np
import pytest
from pytest import approx

import lpemu as lp

CK = lp.get_recipe("ck-gfx1250")


def attention(q, k, v, format="bf16", out_format="fp32", **options):
    """One query. With this scale a score is a logit in log2 units, and the kernel's multiplier is exactly 1."""
    tensors = [np.array(x, float)[None, None] for x in ([q], k, [[value] for value in v])]
    rounded = [lp.cast(x, format) for x in tensors] if format else tensors
    return lp.Attention(*rounded, scale=math.log(2), out_format=out_format, **options)


def gemm(a, b, format="bf16", out_format="fp32", **options):
    a, b = (lp.cast(x, format) if format else x for x in (np.array([a], float), np.array([b], float).T))
    return lp.Gemm(a, b, out_format, **options)


def rope(x, cos, sin, format="bf16", out_format="fp32"):
    tensors = [np.array([row], float) for row in (x, [cos] * 2, [sin] * 2)]
    return lp.Rope(*(lp.cast(x, format) if format else x for x in tensors), 2, out_format=out_format)


def spaced(first, second):
    """Two terms that fall into different chains of 128."""
    return [first, *[0] * 127, second]


FLAT = [0], [[0], [0]]
STEP = 2**-7
# The only stage that can err: problem, recipe, source, and the first output's error, worked out on paper.
ONE_STAGE = {
    "attention: input quantization": (
        attention(*FLAT, [17, 2], "e4m3"),
        CK,
        attention(*FLAT, [17, 2], None),
        -0.5,
    ),
    # The score 2^24 + 1 becomes 2^24, so weights of 2/3 and 1/3 become equal.
    "attention: first product": (attention([4096, 1], [[4096, 1], [4096, 0]], [1, 0]), CK, None, -1 / 6),
    # The instruction flushes 2^-130.
    "attention: exp2": (attention([1], [[0], [-130]], [0, 2.0**127]), CK, None, -1 / 8),
    # Without a scale, e4m3 cannot hold 2^-11.
    "attention: P quantization": (attention([1], [[0], [-11]], [0, 1], "e4m3"), CK, None, -1 / 2049),
    "attention: second product": (attention(*FLAT, [2**24, 1]), CK, None, -0.5),
    "attention: output rounding": (attention(*FLAT, [256, 1], out_format="bf16"), CK, None, -0.5),
    "gemm: input quantization": (gemm([17], [2], "e4m3"), "sm90", gemm([17], [2], None), -2),
    # Hopper keeps 13 bits below the largest fp8 product.
    "gemm: matrix unit": (gemm([256, 1], [256, 1], "e4m3"), "cublas-sm90", None, -1),
    "gemm: promotion and descales": (
        gemm(spaced(448, 1 / 32), spaced(448, 1 / 32), "e4m3"),
        "cublas-sm90",
        None,
        -(2**-10),
    ),
    "gemm, with a descale: promotion and descales": (
        gemm([3], [1], a_descale=1 + 2**-23),
        "sm90",
        None,
        2**-23,
    ),
    "gemm: output rounding": (gemm([256, 1], [1, 1], out_format="bf16"), "sm90", None, -1),
    "rope: input quantization": (rope([257, 0], 1, 0), "rope-float32", rope([257, 0], 1, 0, None), -1),
    "rope: table quantization": (rope([1, 0], 0.999, 0), "rope-float32", rope([1, 0], 0.999, 0, None), 0.001),
    "rope: products": (rope([1 + STEP, 0], 1 + STEP, 0), "rope-stepwise", None, -(STEP**2)),
    "rope: sum": (rope([2**25, 1], 1, 1), "rope-float32", None, 1),
    "rope: output rounding": (rope([1024, 1], 1, 1, out_format="bf16"), "rope-float32", None, 1),
}


@pytest.mark.parametrize("case", ONE_STAGE)
def test_the_only_stage_that_can_err_takes_all_the_blame(case):
    problem, recipe, source, error = ONE_STAGE[case]
    budget, name = lp.budget(problem, recipe, source=source), case.split(": ")[1]
    assert budget[name].error.flat[0] == approx(error, rel=1e-7) == budget.total.error.flat[0]
    assert (budget.dominant.name, budget[name].share) == (name, approx(1))
    assert all(stage.largest < 1e-12 * abs(error) for stage in budget if stage.name != name)


def test_figures():
    stage = lp.budget(
        lp.Gemm(lp.cast([[256, 1], [0, 3]], "bf16"), lp.cast([[1], [1]], "bf16"), "bf16"), "sm90"
    ).total
    energy = 257**2 + 3**2
    assert (stage.rms, stage.largest, stage.gain) == approx((energy**-0.5, 1, -257 / energy))


def test_a_scale_saves_the_p_that_e4m3_loses():
    budget = lp.budget(attention([1], [[0], [-11]], [0, 1], "e4m3"), CK.replace(p_scaling="group"))
    assert budget["P quantization"].rms == 0


def test_p_quantization_equals_a_direct_formula_on_one_tile():
    problem = lp.random_attention(1, descales="none", batch=1, heads=1, queries=40, keys=100, dim=32)
    q, k, v = (x.astype(np.float64) for x in problem.inputs)
    logits = q @ k.mT / math.sqrt(32)
    p = np.exp(logits - logits.max(axis=-1, keepdims=True))
    expected = (p.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) - p) @ v / p.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(lp.budget(problem, CK)["P quantization"].error, expected, atol=1e-6)


PROBLEMS = {
    "window, prefix and sink": {"mask": "b:40,0,4", "sink": True, "keys": 420},
    "empty rows": {"mask": "b", "keys": 20, "descales": "pt"},
    "empty rows and sink": {"mask": "b", "keys": 20, "sink": True, "descales": "ph"},
    "group": {"mode": "group", "queries": [70, 3], "keys": [33, 150], "layout": "bshd", "v_dim": 40},
    "ragged": {"queries": [70, 3], "keys": [33, 150], "bias": "elementwise", "sink": True},
    "alibi and cap": {"bias": "alibi", "softcap": 5.0, "descales": "pt"},
    "mx": {"descales": "mx"},
    "bf16": {"format": "bf16", "sink": True},
}
RECIPES = {
    "ck": CK,
    "splits": CK.replace(splits=3, key_order="descending"),
    "lazy": CK.replace(
        lazy_rescale=1, sum_carry="running", p_exponent="difference", rescale_exponent="difference"
    ),
    "gfx950": lp.get_recipe("ck-gfx950"),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("case", PROBLEMS)
def test_float32_stages_stay_small_under_every_option(case, recipe):
    """A scale, sink or split that the budget mishandled would show as a large error in one of them."""
    options = {"queries": 70, "keys": 150, "dim": 32, "kv_block": 128, "out_format": "fp32"} | PROBLEMS[case]
    problem = lp.random_attention(2, **options)
    budget = lp.budget(problem, RECIPES[recipe])
    # gfx950 keeps 13 bits of each product.
    most = 2.0**-12 if recipe == "gfx950" else 2e-6
    assert all(0 < budget[name].rms < most for name in ("first product", "second product"))
    assert 0 < budget["exp2"].rms < 2e-6
    assert (budget.dominant.name, budget["output rounding"].rms) == ("P quantization", 0)
    actual = lp.emulate(problem, RECIPES[recipe]).out - lp.truth(problem).out
    np.testing.assert_allclose(sum(stage.error for stage in budget), actual, atol=1e-14)
    assert sum(stage.share for stage in budget) == approx(1)


@pytest.mark.parametrize("scales", ["none", "tensor", "row", "block", "mx"])
def test_gemm_scales_and_layouts(scales):
    generator = np.random.default_rng(0)
    real = lp.Gemm(generator.normal(size=(2, 9, 300)), generator.normal(size=(5, 300)), layout="rcc")
    budget = lp.budget(real, lp.get_recipe("gfx1250").replace(splits=2), quantize=scales)
    assert 0.02 < budget["input quantization"].rms < 0.06
    assert budget["matrix unit"].rms + budget["promotion and descales"].rms < 1e-6


def test_each_recipe_gets_its_own_fp8():
    real = lp.Attention(*np.random.default_rng(0).normal(size=(3, 1, 2, 40, 32)), mask="b", out_format="bf16")
    budgets = lp.budget(real, ["ck-gfx1250", "ck-gfx942"], quantize="bs")
    assert [budget.problem.split()[0] for budget in budgets.values()] == ["e4m3fn", "e4m3fnuz"]
    by_hand = lp.quantize_attention(*real.inputs, "bs", mask="b")
    assert budgets["ck-gfx1250"].to_dict() == lp.budget(by_hand, CK, source=real).to_dict()


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("scales", ["none", "mx"])
def test_the_only_operand_that_e4m3_cannot_hold_takes_the_blame(name, scales):
    generator = np.random.default_rng(0)
    tensors = dict(zip("qkv", generator.integers(-3, 4, (3, 1, 40, 2, 32)) / 2, strict=True))
    tensors[name] = generator.normal(size=(1, 40, 2, 32))
    real = lp.Attention(**tensors, layout="bshd", kv_lengths=[35], out_format="bf16")
    budget = lp.budget(real, CK, quantize=scales)
    whole = budget["input quantization"]
    assert budget[f"{name.upper()} quantization"].rms == approx(whole.rms) and whole.rms > 0.01
    assert sorted(part.rms for part in whole.parts)[1] < 1e-14
    assert budget.to_dict()["stages"]["input quantization"]["parts"].keys() == {p.name for p in whole.parts}


def test_cache_formats_side_by_side():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 40, 32)).astype(np.float32)
    real = lp.Attention(q, k, v)
    budgets = lp.budget(real, cache=["e5m2/none", "int8/token", "mxfp4"])

    def attend(k, v):
        weights = np.exp(q.astype(float) @ k.astype(float).mT / math.sqrt(32))
        return weights @ v.astype(float) / weights.sum(-1, keepdims=True)

    k8, v8 = (x.astype(ml_dtypes.float8_e5m2) for x in (k, v))
    e5m2 = budgets["e5m2/none"]
    np.testing.assert_allclose(e5m2["K quantization"].error, attend(k8, v) - attend(k, v), atol=1e-12)
    np.testing.assert_allclose(e5m2["V quantization"].error, attend(k8, v8) - attend(k8, v), atol=1e-12)
    assert budgets["int8/token"].total.rms < e5m2.total.rms < budgets["mxfp4"].total.rms
    assert e5m2["Q quantization"].rms == 0 and "\n  K quantization" in repr(budgets)

    under_a_kernel = lp.budget(real, "flash3-sm90", cache="e5m2/none")
    assert under_a_kernel["K quantization"].rms == approx(e5m2["K quantization"].rms, rel=0.01)
    assert 1e-3 < under_a_kernel["Q quantization"].rms < 3e-3 and under_a_kernel.evidence == "assumed"
    assert list(lp.budget(real, [CK, "ck-gfx950"], cache="int8")) == ["int8, ck-gfx1250", "int8, ck-gfx950"]


def test_targets_side_by_side():
    budgets = lp.budget(gemm([256, 1], [256, 1], "e4m3"), "cublas-sm90", targets=["sm90", "gfx1250"])
    assert {label: budget.total.largest for label, budget in budgets.items()} == {"sm90": 1, "gfx1250": 0}
    assert budgets["gfx1250"].evidence == "assumed"


def test_recipes_of_one_name_are_all_kept():
    assert len(lp.budget(attention(*FLAT, [1, 2]), [CK.replace(key_tile=32), CK.replace(key_tile=64)])) == 2


def test_an_overflow_is_blamed_on_its_stage_alone():
    budget = lp.budget(gemm([2.0**100], [2.0**100], out_format="bf16"), "gfx1250")
    assert [stage.rms for stage in (*budget, budget.total)] == [math.inf, 0, 0, math.inf]
    assert json.loads(json.dumps(budget.to_dict(), allow_nan=False))["total"]["rms"] == "inf"


def test_outputs_without_a_finite_truth_are_left_out():
    problem = lp.Gemm(lp.cast([[256, 1], [math.nan, 0]], "bf16"), lp.cast([[1], [1]], "bf16"), "bf16")
    assert lp.budget(problem, "gfx1250").total.rms == approx(1 / 257)


def test_threads_change_nothing():
    problem = lp.random_attention(3, queries=300, keys=300)
    with lp.threads(1):
        one = lp.budget(problem, CK)
    with lp.threads(3):
        several = lp.budget(problem, CK)
    for left, right in zip(one, several, strict=True):
        np.testing.assert_array_equal(left.error, right.error)


def test_tables_keep_names_as_text_and_state_the_evidence():
    budgets = lp.budget(ONE_STAGE["attention: exp2"][0], {"<b>mine</b>": CK.replace(name="<i>")})
    for shown in (budgets, budgets["<b>mine</b>"], lp.Format("<i>", 4, 3, 7)):
        assert "&lt;" in shown._repr_html_()
        assert "<b>mine" not in shown._repr_html_() and "<i>" not in shown._repr_html_()
    assert "exp2 1.00e+00 1.25e-01 -1.00e+00 100.0%" in " ".join(repr(budgets["<b>mine</b>"]).split())
    assert "assumed" in repr(budgets) and "assumed" in repr(budgets["<b>mine</b>"])


@pytest.mark.parametrize(
    ("problem", "recipe", "options", "message"),
    [
        (gemm([1], [1]), CK, {}, "computes attention"),
        (gemm([1], [1]), CK, {"quantize": "tensor"}, "computes attention"),
        (gemm([1], [1]), [], {}, "at least one recipe"),
        (gemm([1], [1]), "sm90", {"source": rope([1, 0], 1, 0)}, "before its inputs were quantized"),
        (gemm([1], [1], a_descale=2), "sm90", {"quantize": "row"}, "a problem of real values"),
        (attention(*FLAT, [1, 2], v_descale=2), CK, {"quantize": "bs"}, "a problem of real values"),
        (attention(*FLAT, [1, 2]), CK, {"quantize": "column"}, "choose from none, tensor"),
        (gemm([1], [1]), "sm90", {"cache": "e4m3"}, "takes attention"),
        (attention(*FLAT, [1, 2]), CK, {"cache": "e4m3", "quantize": "head"}, "neither source nor quantize"),
        (attention(*FLAT, [1, 2], "e4m3"), None, {"cache": "int8"}, "a problem of real values"),
        (attention(*FLAT, [1, 2]), None, {"cache": "int8/row"}, "choose from tensor, head, token"),
        (attention(*FLAT, [1, 2]), None, {"cache": []}, "nothing to compare"),
        (rope([1, 0], 1, 0), "rope-float32", {"quantize": "pt"}, "takes attention or a GEMM"),
    ],
)
def test_bad_input(problem, recipe, options, message):
    with pytest.raises(ValueError, match=message):
        lp.budget(problem, recipe, **options)
