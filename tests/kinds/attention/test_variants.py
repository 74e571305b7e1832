"""One kernel in several revisions, builds and GPUs."""

import dataclasses
import math

import numpy as np
import pytest

import lpemu as lp
from reference.captures.library_cases import problem_of, random_case


@pytest.mark.parametrize("sink", [0.5, 4, 6])
def test_cks_regression_test_holds_only_for_todays_kernel(sink):
    zeros, ones = (lp.cast(np.full((1, 1, 128, 128), x), "e4m3fn") for x in (0.0, 1.0))
    problem = lp.Attention(zeros, zeros, ones, sink=sink, q_descale=1, k_descale=1, v_descale=1)
    today, earlier = (
        np.abs(lp.emulate(problem, recipe).out.astype(float) * (128 + math.exp(sink)) / 128 - 1).max()
        for recipe in ("ck-gfx1250", "ck-gfx1250-seeded-sink")
    )
    assert today < 0.005 and earlier > 0.01


@pytest.mark.parametrize("given", [None, "ck-gfx1250"])
def test_explain_tells_the_revisions_apart(given):
    problem = lp.random_attention(descales="pt", sink=True, batch=1, queries=64, keys=300, dim=64)
    earlier = lp.emulate(problem, lp.get_recipe("ck-gfx1250-seeded-sink").replace(sum_lanes=4)).out
    assert "follows the recipe ck-gfx1250-seeded-sink" in repr(lp.explain(problem, earlier, given))
    today = lp.emulate(problem, "ck-gfx1250").out
    assert "follows the recipe ck-gfx1250 bit" in repr(
        lp.explain(problem, today, given and f"{given}-seeded-sink")
    )


@pytest.mark.parametrize(
    ("dim", "softcap", "lazy"), [(64, None, 8), (80, None, None), (128, 30, 8), (256, None, 8)]
)
def test_gfx1250_runs_qr_where_it_has_no_other_pipeline(dim, softcap, lazy):
    problem = lp.random_attention(format="bf16", dim=dim, softcap=softcap, queries=8)
    assert lp.get_recipe("ck-gfx1250").resolved(problem).lazy_rescale == lazy


@pytest.mark.parametrize("lazy", [8, None])
def test_check_names_the_build_that_rounds_to_nearest(lazy):
    problem = lp.random_attention(format="bf16", batch=1, queries=64, keys=300, dim=128)
    built = lp.get_recipe("ck-gfx942").replace(
        p_rounding="nearest_even", out_rounding="nearest_even", lazy_rescale=lazy
    )
    out = lp.emulate(problem, built).unrounded
    verdict = lp.check(problem, lp.cast(out, "bf16"), "ck-gfx942")
    assert verdict.exact and "built to round to nearest even" in verdict.against
    assert lp.check(problem, lp.cast(out * np.float32(1.01), "bf16"), "ck-gfx942").status == "fail"


def test_flash_attention_passes_with_another_hoppers_splits(tmp_path):
    problem = lp.random_attention(format="bf16", batch=1, heads=8, kv_heads=8, queries=1, keys=8000, dim=128)
    recipe = lp.get_recipe("torch-flash-sm90")
    verdicts = {
        count: lp.check(
            problem, lp.emulate(problem, dataclasses.replace(recipe, processors=count)).out, recipe
        )
        for count in (132, 78, 20)
    }
    assert verdicts[132].ok and "SMs" not in verdicts[132].against
    assert verdicts[78].ok and verdicts[78].exact and "with 78 SMs" in verdicts[78].against
    assert verdicts[20].status == "fail"


@pytest.mark.parametrize(("seed", "tile"), [(93, 32), (329, 64)])
def test_rows_that_only_underflowing_weights_reach_are_no_alarm(seed, tile):
    problem = problem_of(random_case("cudnn", seed))
    out = lp.emulate(problem, lp.get_recipe("cudnn-sm90").replace(key_tile=tile)).out
    assert lp.check(problem, out).status != "fail"


@pytest.mark.parametrize(
    "change", [{"prescale_q": "scale_log2e"}, {"score_format": "bf16"}, {"sum_of": "rounded"}]
)
def test_identify_finds_a_shortcut(change):
    problem = lp.random_attention(format="bf16", batch=1, heads=2, queries=40, keys=300, dim=64)
    found = lp.identify(
        problem, lp.emulate(problem, lp.get_recipe("cudnn-sm90").replace(**change)).out, "sm90"
    )
    assert found.found and all(getattr(found.recipe, name) == value for name, value in change.items())


@pytest.mark.parametrize(
    ("pasted", "plain"),
    [
        ("./fwd.exe -s=16 -d=16, -d_v=32", "-s=16 -d=16 -d_v=32"),
        ("run_exe -prec=fp8 -init=3 -s=16 -squant=1", "-prec=fp8 -init=3 -s=16 -qscale=pt"),
        ("-prec=fp16 -s=16 -squant=auto", "-s=16"),
    ],
)
def test_cks_smoke_tests_are_understood(pasted, plain):
    found, expected = lp.ck_attention(pasted), lp.ck_attention(plain)
    assert found.describe() == expected.describe() and found.v.tobytes() == expected.v.tobytes()


@pytest.mark.parametrize("mode", [0, 1])
def test_a_case_without_keys_gives_zeros(mode):
    problem = lp.ck_attention(f"-mode={mode} -b=1 -h=2 -h_k=1 -s=33 -s_k=0 -mask=2 -init=uf")
    result = lp.emulate(problem, "ck-gfx1250")
    assert result.out.shape == (1, 2, 33, 128) and not result.out.any() and (result.lse == -np.inf).all()
