"""Pictures of what formats cost a model."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from lpemu.base.checks import of_type, whole_number
from lpemu.models.estimate import Estimate
from lpemu.models.record import ModelCost
from lpemu.plots.canvas import axes, figures_beside, literal

_LINEAR_SPAN, _LABEL_WIDTH = 20, 40


def model_cost(costs: ModelCost | Mapping[str, ModelCost], *, ax: Any = None) -> Any:
    """Each narrowing's KL divergence and its interval. The scale is logarithmic if they lie far apart."""
    given = costs if isinstance(costs, Mapping) else {getattr(costs, "narrowing", ""): costs}
    every = {
        label: of_type("costs", x, ModelCost, "what lp.model_cost returns") for label, x in given.items()
    }
    labels = [f"{label} ({x.evidence})" if x.evidence else label for label, x in every.items()]
    ax = _intervals(ax, labels, [cost.kl for cost in every.values()], ".3g")
    sizes = [cost.kl.value for cost in every.values() if cost.kl.value > 0] or [1]
    if max(sizes) > _LINEAR_SPAN * min(sizes):
        ax.set_xscale("log", nonpositive="mask")
    else:
        ax.set_xlim(left=0)
        ax.locator_params("x", nbins=5)
    ax.set_xlabel("KL divergence in nats a token, with its 95% interval")
    return ax


def layers(cost: ModelCost, count: int = 10, *, ax: Any = None) -> Any:
    """The shares of the KL divergence of the layers that cost most, and their intervals."""
    ranked = of_type("cost", cost, ModelCost, "one result of lp.model_cost").layers
    if not ranked:
        raise ValueError("cost has no ranking of its layers; measure it with rank=True")
    shown = ranked[: whole_number("count", count, 1)]
    ax = _intervals(ax, [layer.name for layer in shown], [layer.share for layer in shown], "z.1%")
    ax.set_xlim(left=min(0, ax.get_xlim()[0]))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.locator_params("x", nbins=6)
    ax.set_xlabel("share of the KL divergence, with its 95% interval")
    ax.set_title(literal(cost.narrowing + (f" ({cost.evidence})" if cost.evidence else "")), size=10)
    return ax


def _intervals(ax: Any, labels: list[str], estimates: list[Estimate], form: str) -> Any:
    labels = [textwrap.fill(label, _LABEL_WIDTH, break_long_words=False) for label in labels]
    row_height = 0.28 + 0.17 * max(label.count("\n") for label in labels)
    ax, places = axes(ax, 1.0 + row_height * len(labels), "x"), range(len(labels))
    values, lows, highs = np.array(estimates).T
    ax.hlines(places, lows, highs)
    ax.plot(values, places, "o")
    ax.set_yticks(places, map(literal, labels))
    ax.set_ylim(len(labels) - 0.5, -0.5)
    figures_beside(ax, [format(value, form) for value in values])
    return ax
