import math

import numpy as np
import pytest

import lpemu as lp


@pytest.mark.parametrize("changes", [{}, {"sum_carry": "running", "key_tile": 64, "row_tile": 32}])
def test_a_rows_trace_adds_up_to_its_output(changes):
    problem = lp.random_attention(
        4, descales="pt", queries=150, keys=700, mask="b:100,0,4", sink=True, out_format="fp32"
    )
    recipe = lp.get_recipe("ck-gfx1250-seeded-sink").replace(**changes)
    trace = lp.trace(problem, recipe, row=140, head=3, batch=1)
    q, k, v = (x[1, head].astype(np.float64) for x, head in zip(problem.inputs, (3, 1, 1), strict=True))
    k, v = (np.pad(x, ((0, 128), (0, 0))) for x in (k, v))
    multiplier = problem.softmax_scale * problem.q_descale * problem.k_descale
    peak, total, out, seen = problem.sink[3] / multiplier, 1.0, 0, []
    for tile in trace.tiles:
        keys = tile.start + np.arange(len(tile.p))
        live = np.isfinite(tile.scores)
        seen += keys[live].tolist()
        np.testing.assert_allclose(tile.scores[live], k[keys[live]] @ q[140], atol=0.1)
        peak = max(peak, tile.scores.max())
        total = total * tile.rescale + tile.p.sum(dtype=np.float64)
        assert (tile.max, tile.sum) == pytest.approx((peak, total), rel=1e-5)
        np.testing.assert_allclose(tile.p, np.exp((tile.scores - peak) * multiplier), rtol=1e-5)
        out = (
            out * tile.rescale
            + lp.decode(tile.p_codes, "e4m3fn") * 2.0 ** (tile.p_scales.repeat(32) - 127.0) @ v[keys]
        )
    assert seen == [0, 1, 2, 3, *range(590, 691)]
    np.testing.assert_allclose(trace.out, out / total * problem.v_descale, atol=1e-6)
    assert trace.lse == pytest.approx(peak * multiplier + math.log(total))
    assert trace.out.tobytes() == lp.emulate(problem, recipe).out[1, 3, 140].tobytes()


def test_a_trace_holds_what_follows_the_last_tile():
    problem = lp.random_attention(4, descales="pt", queries=20, keys=300, sink=True, out_format="fp32")
    trace, v = (
        lp.trace(problem, "ck-gfx1250", row=7),
        np.pad(problem.v[0, 0].astype(np.float64), ((0, 128), (0, 0))),
    )
    out = rounded_sum = 0
    for tile in trace.tiles:
        p = lp.decode(tile.p_codes, "e4m3fn") * 2.0 ** (tile.p_scales.repeat(32) - 127.0)
        out = out * tile.rescale + p @ v[tile.start : tile.start + 128]
        rounded_sum = rounded_sum * tile.rescale + p.sum()
        assert tile.rounded_sum == pytest.approx(rounded_sum, rel=1e-5)
    sink = math.exp(
        problem.sink[0] - tile.max * problem.softmax_scale * problem.q_descale * problem.k_descale
    )
    expected = out / rounded_sum * tile.sum / (tile.sum + sink) * problem.v_descale
    np.testing.assert_allclose(trace.out, expected, atol=1e-6)
    assert "rounded sum" in repr(trace)


def test_a_row_out_of_range_is_named():
    with pytest.raises(ValueError, match="row must be from 0 to 15, not 16"):
        lp.trace(lp.random_attention(queries=16), "ck-gfx1250", 16)
