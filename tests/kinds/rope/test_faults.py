"""Each wrong output here is made by hand, the way a kernel would make it, and not by the fault's own replay."""

import dataclasses

import numpy as np
import pytest

import lpemu as lp
from lpemu.kinds.rope.generate import random_rope

TENSIX = "rope-blackhole"
RECIPES = ("rope-float32", "rope-stepwise", TENSIX)


def names(problem, out, recipe):
    return [suspect.name for suspect in lp.explain(problem, out, recipe)]


def rotate_half(problem, partner, sign):
    x = problem.by_head(problem.x).astype(np.float32)
    cos, sin = (table.astype(np.float32)[:, None] for table in (problem.cos, problem.sin))
    x[..., : problem.rotated] = x[..., : problem.rotated] * cos + x[..., partner] * sin * np.float32(sign)
    return lp.cast(x.reshape(problem.out_shape), "bf16")


@pytest.mark.parametrize("recipe", [*RECIPES, None])
def test_pairs_and_signs(recipe):
    problem, j = random_rope(rotated=64, first_position=300), np.arange(64)
    signs = np.where(j < 32, -1, 1)
    interleaved = lp.emulate(
        random_rope(rotated=64, first_position=300, pairing="interleaved"), "rope-float32"
    ).out
    for out in (interleaved, rotate_half(problem, j + 64, signs), rotate_half(problem, j ^ 1, signs)):
        assert names(problem, out, recipe) == ["wrong-partner"]
    for wrong in (1, -signs):
        assert names(problem, rotate_half(problem, j ^ 32, wrong), recipe) == ["unsigned-sine"]


@pytest.mark.parametrize("recipe", ["rope-float32", TENSIX, None])
@pytest.mark.parametrize(
    ("positions", "theta"),
    [(np.arange(40), 1e4), ([2000], 5e5), ([9, 30000, 411], 1e4), (np.arange(90000, 90040), 777.0)],
    ids=["prefill", "one token", "scattered", "unusual theta"],
)
def test_positions(recipe, positions, theta):
    x = random_rope(tokens=len(positions)).x
    right = lp.Rope(x, *lp.rope_tables(positions, 128, theta), 128)
    for step, form in ((1, "one ahead"), (-1, "one behind")):
        wrong = lp.Rope(x, *lp.rope_tables(np.add(positions, step), 128, theta), 128)
        first = lp.explain(right, lp.emulate(wrong, recipe or "rope-stepwise").out, recipe)[0]
        assert (first.name, first.form) == ("position-off-by-one", form)


SETTINGS = [
    ("lofi", "lower-fidelity"),
    ("hifi2", "lower-fidelity"),
    ("hifi3", "lower-fidelity"),
    ("dst16", "dst-16-bit"),
    ("hifi2-dst16", "dst-16-bit"),
]


@pytest.mark.parametrize(("setting", "name"), SETTINGS)
def test_coarser_tensix_settings(setting, name):
    problem = random_rope(first_position=4096)
    out = lp.emulate(problem, lp.get_recipe(TENSIX).replace(target=f"blackhole-{setting}")).out
    explanation = lp.explain(problem, out, TENSIX)
    assert (explanation.verdict.status, explanation[0].name, explanation[0].share) == ("fail", name, 1)
    assert names(problem, out, None)[0] == name
    gemm = lp.Gemm(problem.x, problem.x.T)
    assert names(gemm, lp.matmul(gemm.a, gemm.b, target=f"wormhole-{setting}"), "wormhole")[0] == name


@pytest.mark.parametrize("recipe", RECIPES)
def test_sound_outputs_and_noise_have_no_suspect(recipe):
    problem = random_rope(first_position=4096)
    result = lp.emulate(problem, recipe)
    assert names(problem, result.out, recipe) == names(problem, result.out, None) == []
    noisy = lp.cast(result.unrounded + np.random.default_rng(0).normal(0, 0.05, result.out.shape), "bf16")
    assert names(problem, noisy, recipe) == names(problem, noisy, None) == []


def test_the_default_case_catches_every_fault():
    missed = [row for row in lp.coverage(random_rope(), TENSIX) if not row.caught]
    assert missed == []


def test_position_zero_hides_the_partner():
    outcomes = {row.fault: row.outcome for row in lp.coverage(random_rope(tokens=1), "rope-float32")}
    assert outcomes["wrong-partner"] == outcomes["unsigned-sine"] == "no effect"
    assert outcomes["lower-fidelity"] == "cannot occur"


def test_tables_that_are_no_rotations_do_no_harm():
    problem = random_rope()
    odd = dataclasses.replace(problem, cos=problem.x[:, :128], sin=problem.x[:, 128:])
    assert names(odd, lp.inject(odd, TENSIX, "unsigned-sine").out, TENSIX) == ["unsigned-sine"]
    with pytest.raises(ValueError, match="cannot occur"):
        lp.inject(odd, TENSIX, "position-off-by-one")
