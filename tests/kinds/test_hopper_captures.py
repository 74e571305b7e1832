"""Replays what an H200 gave for cuBLAS, attention kernels and the special functions."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.core.outputs import differing
from lpemu.formats.arrays import codes_of, dtype_of
from lpemu.formats.convert import to_float32
from lpemu.kinds.attention.emulate import cuda_math
from lpemu.targets.exp2 import elementary
from lpemu.targets.exp2_tables import hopper_table
from reference.captures import library_cases, special_functions
from reference.captures.library_cases import ATTENTION, RECIPES, SAMPLE

FOLDER = Path(library_cases.__file__).parent
CAPTURES = np.load(FOLDER / "hopper_libraries.npz")
NOTES = json.loads(str(CAPTURES["notes"]))["cases"]
# cuBLAS split K, or took an older kernel.
OTHER_ALGORITHM = [
    name
    for name, case in SAMPLE.items()
    if case["family"] not in ATTENTION
    and ["nvjet" in kernel for kernel, _ in NOTES[name]["kernels"]] != [True]
]


@functools.cache
def captured(name):
    problem = library_cases.problem_of(SAMPLE[name])
    assert library_cases.digest_of_inputs(problem) == NOTES[name]["inputs"]
    return problem, CAPTURES[name].view(dtype_of(problem.out_format))


@pytest.mark.parametrize("name", [name for name in SAMPLE if name not in (*OTHER_ALGORITHM, "cudnn-decode")])
def test_the_recipe_gives_the_librarys_bits(name):
    problem, out = captured(name)
    result = lp.emulate(problem, RECIPES[SAMPLE[name]["family"]])
    assert result.evidence == "measured"
    assert not differing(to_float32(result.out[: len(out)]), to_float32(out)).any()
    if SAMPLE[name]["family"] == "triton":
        assert lp.check(problem, out, RECIPES["triton"], CAPTURES[f"{name}.lse"]).ok
    elif result.lse is not None:
        assert np.array_equal(codes_of(result.lse[:1]), codes_of(CAPTURES[f"{name}.lse"]))
    if SAMPLE[name]["family"] == "flash":
        (_, grid), *merge = NOTES[name]["kernels"]
        merged = any("combine" in kernel for kernel, _ in merge)
        assert lp.get_recipe("torch-flash-sm90").resolved(problem).splits == (grid[1] if merged else 1)


def test_a_kernel_that_visits_hidden_tiles_turns_minus_zero_into_zero():
    problem = library_cases.problem_of(library_cases.random_case("triton", 432))
    recipe = lp.get_recipe(RECIPES["triton"])
    from_the_h200 = "cb58b29df203a88f43c28b75b05f6695"
    for skips in (False, True):
        out = lp.emulate(problem, recipe.replace(skips_hidden_tiles=skips)).out
        assert (hashlib.sha256(out.tobytes()).hexdigest()[:32] == from_the_h200) != skips


@pytest.mark.parametrize("name", OTHER_ALGORITHM)
def test_another_algorithm_is_not_claimed_not_failed_and_identified(name):
    problem, out = captured(name)
    recipe = RECIPES[SAMPLE[name]["family"]]
    verdict = lp.check(problem, out, recipe)
    assert (verdict.evidence, verdict.exact) == ("assumed", False)
    allow = ["coarse-accumulator"] * (problem.formats[0].bits == 8)
    assert "fail" not in (verdict.status, lp.check(problem, out, allow=allow).status)
    found = lp.identify(problem, out, "sm90")
    assert found.found and np.array_equal(codes_of(lp.emulate(problem, found.recipe).out), codes_of(out))
    kernel, grid = NOTES[name]["kernels"][0]
    if "cutlass" in kernel:
        assert found.recipe.splits == grid[2]


def test_the_sample_holds_other_algorithms():
    assert len(OTHER_ALGORITHM) == 5


def test_cudnns_decode_is_not_claimed_and_its_splits_take_turns():
    problem, out = captured("cudnn-decode")
    assert lp.emulate(problem, "cudnn-sm90").evidence == "assumed"
    splits = NOTES["cudnn-decode"]["kernels"][0][1][0]
    by_turns, by_runs = (
        lp.check(problem, out, lp.get_recipe("cudnn-sm90").replace(splits=splits, split_by=how))
        for how in ("turns", "tiles")
    )
    # The last bits of its merge are not modelled.
    assert by_turns.ok and by_turns.differing < out.size / 100 and by_runs.differing > out.size / 10


@pytest.mark.parametrize(("name", "interval"), [("promoted", 128), ("promoted-rows", 128), ("fast", 0)])
def test_identify_finds_the_promotion_interval_from_the_capture_alone(name, interval):
    found = lp.identify(*captured(name), start=lp.GemmRecipe(target="sm90"))
    assert (found.found, found.recipe.promote_every) == (True, interval)
    assert "promote_every" not in found.alternatives


@pytest.mark.parametrize(("name", "tile"), [("flash-64", 128), ("flash-128", 64), ("flash-256-causal", 64)])
def test_identify_finds_the_tile_and_its_order_from_the_capture_alone(name, tile):
    whole, out = captured(name)
    problem = dataclasses.replace(whole, q=whole.q[:1], k=whole.k[:1], v=whole.v[:1])
    found = lp.identify(problem, out, start=lp.AttentionRecipe(target="sm90"))
    assert (found.found, found.recipe.key_tile, found.recipe.key_order) == (True, tile, "descending")
    assert not found.alternatives.keys() & {"key_tile", "key_order"}


@pytest.mark.parametrize(
    "change",
    [{"fuse_row_sum": False}, {"p_exponent": "fused"}, {"lse_formula": "rounded"}, {"sum_lanes": 2}],
)
def test_the_captures_tell_the_flash_recipe_from_its_neighbours(change):
    recipe = lp.get_recipe("torch-flash-sm90").replace(**change)
    names = ("flash-64-split", "flash-128-peaked", "flash-64", "flash-128")
    assert any(
        (lp.emulate(captured(name)[0], recipe).lse[:1] != CAPTURES[f"{name}.lse"]).any() for name in names
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "b:16,0"},
        {"mask": "t"},
        {"sink": True},
        {"queries": [9, 20]},
        {"v_dim": 32},
        {"out_format": "fp32"},
    ],
)
def test_flash_is_not_measured_for_what_sdpa_was_not_asked(options):
    sizes = {"format": "bf16", "queries": 20, "keys": 40, "dim": 64}
    assert lp.emulate(lp.random_attention(**sizes | options), "torch-flash-sm90").evidence == "assumed"


def test_the_fitted_coefficients_give_all_captured_results():
    digests = json.loads(str(np.load(FOLDER / "special_functions.npz")["digests"]))
    assert hashlib.sha256(hopper_table().tobytes()).hexdigest() == digests["ex2"]
    logs = cuda_math.log2((special_functions.FRACTIONS + (127 << 23)).view(np.float32))
    assert hashlib.sha256(logs.tobytes()).hexdigest() == digests["lg2"]
    inverses = elementary("hopper_reciprocal", (special_functions.FRACTIONS + (127 << 23)).view(np.float32))
    assert hashlib.sha256(inverses.tobytes()).hexdigest() == digests["rcp"]


@pytest.mark.parametrize("name", special_functions.FUNCTIONS)
def test_special_functions_over_the_whole_range(name):
    results = np.load(FOLDER / "special_functions.npz")[name]
    with np.errstate(all="ignore"):
        modelled = special_functions.FUNCTIONS[name][1](special_functions.scattered(len(results)))
    assert not differing(modelled, results).any()
