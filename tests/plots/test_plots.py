import io
import math

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import lpemu as lp

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def every_figure_renders():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(io.BytesIO(), dpi=30)
    pyplot.close("all")


@pytest.fixture(scope="module")
def problem():
    return lp.random_attention(0, batch=1, heads=2, queries=900, keys=40, dim=32)


def test_precision():
    values, edges, _ = lp.plots.precision("e2m1", "e8m0", lp.Format("$\\no$", 4, 3, 7)).patches[0].get_data()
    assert (values.tolist(), edges.tolist()) == ([1, 2, 2, 2], [-1, 0, 1, 2, math.log2(6)])


def test_rounding():
    _, down, stochastic = lp.plots.rounding("e2m1", 2.1, 3.9, ("down", "stochastic")).lines
    assert (set(down.get_ydata()), set(stochastic.get_ydata())) == ({2, 3}, {2, 3, 4})


def test_budget_bars_end_at_each_stages_error(problem):
    budget = lp.budget(problem, "ck-gfx1250")
    ax = lp.plots.budget({"_mine $\\no$": budget})
    ends = [bar.get_x() + bar.get_width() for bar in ax.patches]
    assert ends == pytest.approx(
        [budget[name].rms for name in ("P quantization", "output rounding", "total")]
    )
    assert (
        "first product, exp2, second product" in " ".join(ax.get_xlabel().split()) and ax.get_xlim()[0] > 1e-4
    )
    assert "assumed" in ax.get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize(("value", "label"), [(1, "0"), (2.0**100, "inf")])
def test_budgets_without_any_finite_error(value, label):
    x = lp.cast([[value]], "bf16")
    assert lp.plots.budget(lp.budget(lp.Gemm(x, x), "gfx1250")).texts[-1].get_text() == label


def test_one_wrong_row_shows_in_the_verdict_and_the_map(problem):
    out = lp.emulate(problem, "ck-gfx1250").out.astype(np.float32)
    out[0, 1, 700] *= 2
    out[0, 0, 5, 0] = np.nan
    explanation = lp.explain(problem, out, "ck-gfx1250")
    ax = lp.plots.verdict(explanation.verdict)
    crossing = [bar.get_x() + bar.get_width() > 1 for bar in ax.patches]
    assert any(crossing) and crossing == [not finding.ok for finding in explanation.verdict.findings]
    ax.figure.canvas.draw()
    assert min(text.get_window_extent().x0 for text in ax.texts) > ax.bbox.x1, "no line runs through a figure"
    cells = lp.plots.error_map(explanation).images[0].get_array()
    assert np.argwhere(cells.filled(0)).tolist() == [[1, 700 // 3]]
    assert np.argwhere(cells.mask).tolist() == [[0, 5 // 3]]


def test_bad_input(problem):
    for draw in (lp.plots.budget, lp.plots.verdict, lp.plots.error_map, lp.plots.model_cost, lp.plots.layers):
        with pytest.raises(TypeError, match="not Attention"):
            draw(problem)
    with pytest.raises(ValueError, match="in that order"):
        lp.plots.rounding("e2m1", 2, 1)
