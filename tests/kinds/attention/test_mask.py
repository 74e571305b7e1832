"""Masks, tile ranges and ALiBi against Composable Kernel's host code."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lpemu as lp
from lpemu.kinds.attention.alibi import alibi_slopes
from lpemu.kinds.attention.emulate.walk import tile_range, walk
from lpemu.kinds.attention.mask import parse_mask, visible
from reference import attention as slow

masks = st.builds(
    lp.Mask, st.sampled_from(["top_left", "bottom_right"]), *[st.integers(-1, 70)] * 2, st.integers(0, 40)
)


@pytest.fixture(scope="module")
def ck_cases(shared):
    vectors = np.load(shared("ck/vectors/masks.npz"))
    return vectors, list(enumerate(json.loads(str(vectors["meta"]))))


def test_masks_equal_cks(ck_cases):
    vectors, cases = ck_cases
    assert len(cases) == 44
    for n, case in cases:
        mask, queries, keys = parse_mask(case["mask"]), case["sq"], case["sk"]
        expected = np.unpackbits(vectors[f"allow{n}"], axis=1, count=keys)
        np.testing.assert_array_equal(
            visible(mask, queries, keys).allows(np.arange(keys)), expected, str(case)
        )
        for i in range(0, queries, 1 + queries // 20):
            assert [slow.allowed(mask, queries, keys, i, j) for j in range(keys)] == expected[i].tolist(), (
                case
            )


@pytest.mark.parametrize("model", [tile_range, slow.tile_range])
def test_tile_ranges_equal_cks(ck_cases, model):
    vectors, cases = ck_cases
    names = [name for name in vectors if name.startswith("range")]
    assert len(names) >= 4 * len(cases)
    for name in names:
        n, tile = name.removeprefix("range").split("_")
        case, (rows, keys) = cases[int(n)][1], map(int, tile.split("x"))
        mask = parse_mask(case["mask"])
        ranges = [
            list(model(mask, case["sq"], case["sk"], row, rows, keys)) for row in range(0, case["sq"], rows)
        ]
        assert ranges == vectors[name].tolist(), (case, tile)


@given(masks, st.integers(1, 90), st.integers(1, 130))
def test_any_mask_and_its_walk_equal_the_slow_model(mask, queries, keys):
    assert parse_mask(str(mask)) == mask
    allowed = [[slow.allowed(mask, queries, keys, i, j) for j in range(keys)] for i in range(queries)]
    assert visible(mask, queries, keys).allows(np.arange(keys)).tolist() == allowed
    recipe = lp.AttentionRecipe(target="gfx1250", row_tile=8, key_tile=16)
    for row in range(0, queries, 8):
        runs = walk(recipe, mask, queries, keys, row, 0)
        starts = [run.start + n * run.step for run in runs for n in range(run.tiles)]
        assert starts == slow.tile_starts(*slow.tile_range(mask, queries, keys, row, 8, 16), 16)


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 6, 8, 12, 16, 32])
def test_alibi_slopes_equal_cks(shared, heads):
    expected = np.load(shared("ck/vectors/fills.npz"))[f"alibi_slopes_{heads}"]
    assert alibi_slopes(heads).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "text", ["", "causal", "b:", "b:1", "b:1,2,3,4", "t:1.5,0", "xb:", "g:1,2", "b:1,0,-4"]
)
def test_a_bad_mask_is_refused(text):
    with pytest.raises(ValueError, match="mask"):
        parse_mask(text)
