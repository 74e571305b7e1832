"""Attention and tolerance bugs from public trackers, each with the right and the faulty value worked by hand."""

import math

import numpy as np
import pytest

import lpemu as lp

CK, SEEDED = lp.get_recipe("ck-gfx1250"), lp.get_recipe("ck-gfx1250-seeded-sink")


def one_query(logits, values, **options):
    """One query, softmax scale 1, and logits that come from the bias, so that they need not be fp8."""
    zeros = lp.cast(np.zeros((1, 1, len(logits), 1)), "e4m3fn")
    v = lp.cast(np.reshape(values, zeros.shape), "e4m3fn")
    options = {"bias": np.array(logits, float) if any(logits) else None, "v_descale": 1.0} | options
    return lp.Attention(zeros[:, :, :1], zeros, v, scale=1.0, out_format="fp32", **options)


def assert_answer(result, out, lse):
    assert result.out.item() == pytest.approx(out, abs=1e-6)
    assert result.lse.item() == pytest.approx(lse, abs=1e-6)


def assert_caught(problem, recipe, fault, value, form=None):
    wrong = lp.inject(problem, recipe, fault, form)
    assert wrong.out.item() == pytest.approx(value, abs=1e-6)
    assert lp.check(problem, wrong.out, recipe, wrong.lse).status == "fail"
    assert lp.check(problem, wrong.out).status == "fail"
    first = lp.explain(problem, wrong.out, recipe, wrong.lse)[0]
    assert fault in (first.name, *first.ties)


@pytest.mark.parametrize("splits", [1, 2])
def test_the_sink_counts_once_when_the_first_split_is_empty(splits):
    """ROCm/rocm-libraries issue 12227."""
    problem, recipe = one_query([-math.inf, 0], [5, 1], sink=0.0), CK.replace(splits=splits)
    assert_answer(lp.emulate(problem, recipe), 1 / 2, math.log(2))
    assert_caught(problem, recipe, "sink-counted-twice", 1 / 3)
    assert_answer(lp.emulate(one_query([-math.inf] * 2, [5, 1], sink=0.25), recipe), 0, 0.25)


def test_a_descale_does_not_scale_the_sink():
    """ROCm/rocm-libraries pull request 11526."""
    problem = one_query([0], [1], sink=1.0, q_descale=2.0)
    assert_answer(lp.truth(problem), 1 / (1 + math.e), math.log(1 + math.e))
    assert_answer(lp.emulate(problem, CK), 1 / (1 + math.e), math.log(1 + math.e))
    assert_caught(problem, CK, "sink-descale-unfolded", 1 / (1 + math.e**2))
    # With the sink first, P is 1/e, which rounds to 0.375 in e4m3.
    assert_answer(lp.emulate(problem, SEEDED), 0.375 / (1 + 1 / math.e), math.log(1 + math.e))
    assert_caught(problem, SEEDED, "sink-descale-unfolded", 0.140625 / (1 + math.e**-2))
    for hiding in ({"sink": 1.0, "q_descale": 1.0}, {"sink": 0.0, "q_descale": 2.0}):
        outcomes = {row.fault: row.outcome for row in lp.coverage(one_query([0], [1], **hiding), CK)}
        assert outcomes["sink-descale-unfolded"] == "no effect"


def test_a_stale_maximum_must_not_clip_p():
    """Dao-AILab/flash-attention issue 2716."""
    problem = one_query([0, *[-math.inf] * 127, 3 * math.log(2)], [0] * 128 + [1])
    assert_answer(lp.emulate(problem, CK), 8 / 9, math.log(9))
    assert_caught(problem, SEEDED, "p-clipped", 448 / 2304)
    assert_caught(problem, CK, "p-clipped", 448 / (448 + 256))
    assert lp.inject(problem, CK, "p-clipped").lse.item() == pytest.approx(math.log(9))


@pytest.mark.parametrize("recipe", [CK, None])
def test_a_row_without_keys_has_an_lse_of_minus_infinity(recipe):
    """Dao-AILab/flash-attention pull request 978."""
    problem = lp.random_attention(0, queries=40, keys=30, mask="b")
    result = lp.emulate(problem, CK)
    assert not result.out[:, :, :10].any()
    assert (result.lse[:, :, :10] == -np.inf).all()
    assert lp.check(problem, result.out, recipe, result.lse).ok
    assert (
        lp.check(problem, result.out, recipe, np.where(np.isinf(result.lse), np.inf, result.lse)).status
        == "fail"
    )


def test_splits_merge_by_the_natural_logarithm():
    """vllm-project/vllm pull request 47079."""
    problem, recipe = one_query([0, -math.inf, -math.inf, 0, 0, 0], [1, 0, 0, 0, 0, 0]), CK.replace(splits=2)
    result = lp.emulate(problem, recipe)
    assert_answer(result, 1 / 4, math.log(4))
    assert lp.check(problem, np.full((1, 1, 1, 1), 0.170094), recipe).status == "fail"
    assert (
        lp.explain(problem, result.out, recipe, result.lse / np.float32(math.log(2)))[0].name == "lse-base2"
    )


@pytest.mark.parametrize("recipe", [CK, None])
def test_zeros_never_pass_for_small_outputs(recipe):
    """ROCm/rocm-libraries pull request 11003."""
    zeros, v = lp.cast(np.zeros((1, 1, 1, 1)), "e4m3fn"), lp.cast([[[[1, -2, 3]]]], "e4m3fn")
    problem = lp.Attention(zeros, zeros, v, out_format="e4m3fn")
    # Without a recipe, P's rounding and the output's together could hide a tenth in three values.
    assert lp.check(problem, v, recipe).status == ("pass" if recipe else "blind")
    verdict = lp.check(problem, np.zeros(v.shape), recipe)
    assert verdict.status == "fail"
    assert "0.00000" in next(finding.detail for finding in verdict.findings if finding.name == "gain")


@pytest.mark.parametrize(("descale", "accepted"), [(2.0**-10, {3, 4}), (2.0**-10 * 1.1, {4})])
def test_a_neighbouring_code_passes_only_where_an_error_can_cross_the_tie(descale, accepted):
    """vllm-project/vllm pull request 46944."""
    zeros = lp.cast(np.zeros((1, 1, 1, 1)), "e4m3fn")
    problem = lp.Attention(zeros, zeros, lp.cast([[[[7]]]], "e4m3fn"), v_descale=descale, out_format="e4m3fn")
    assert lp.emulate(problem, CK).out.view(np.uint8).item() == 4
    verdicts = [lp.check(problem, np.full((1, 1, 1, 1), code, np.uint8), CK) for code in range(8)]
    assert {code for code, verdict in enumerate(verdicts) if verdict.status != "fail"} == accepted
