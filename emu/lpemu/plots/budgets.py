"""Pictures of error budgets."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lpemu.judge.budget.record import Budget, Budgets
from lpemu.plots.canvas import axes, legend_beside, literal

# Errors far below float32's are the float64 truth's own, and would squeeze the rest of the scale.
_LEAST_SHOWN = 1e-10


def budget(budgets: Budget | Mapping[str, Budget], *, ax: Any = None) -> Any:
    """Each stage's RMS error as a bar on a logarithmic scale, with a colour for each budget."""
    if not isinstance(budgets, Budget | Mapping):
        raise TypeError(f"budgets must be what lp.budget returns, not {type(budgets).__name__}")
    every = Budgets({budgets.recipe: budgets} if isinstance(budgets, Budget) else budgets)
    names, thickness = [*every.stage_names, "total"], 0.8 / len(every)
    columns = [{stage.name: stage.rms for stage in (*one, one.total)} for one in every.values()]
    sizes = [size for column in columns for size in column.values() if _LEAST_SHOWN < size < math.inf] or [1]
    left, right = min(sizes) / 5, max(sizes) * 8

    ax, groups = axes(ax, 0.9 + len(names) * (0.15 + 0.15 * len(every)), "x"), []
    for index, column in enumerate(columns):
        places = np.array([names.index(name) for name in column]) + (index + 0.5) * thickness - 0.4
        ends = np.clip(list(column.values()), left, right / 2)
        groups.append(ax.barh(places, ends - left, thickness, left=left))
        ax.bar_label(
            groups[-1], [f"{size:.1e}" if size else "0" for size in column.values()], padding=3, size=8
        )
    ax.set(
        xscale="log",
        xlim=(left, right),
        ylim=(len(names) - 0.5, -0.5),
        xlabel="RMS error, relative to the truth",
    )
    ax.set_yticks(range(len(names)), map(literal, names))
    legend_beside(ax, groups, [f"{label}\n({one.evidence})" for label, one in every.items()])
    return ax
