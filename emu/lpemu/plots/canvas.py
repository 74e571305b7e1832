"""What all pictures share."""

from typing import Any

try:
    from matplotlib import pyplot, transforms
except ModuleNotFoundError:
    raise ModuleNotFoundError("lpemu.plots needs matplotlib: pip install matplotlib") from None

WIDTH = 7.0


def axes(ax: Any, height: float, grid: str = "both") -> Any:
    if ax is None:
        ax = pyplot.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    if grid:
        ax.grid(axis=grid, color="0.9")
        ax.set_axisbelow(True)
    return ax


def literal(text: object) -> str:
    """Users' names stay text: matplotlib reads what lies between dollar signs as TeX."""
    return str(text).replace("$", r"\$")


def figures_beside(ax: Any, figures: list[str]) -> None:
    """One for each row, in a column to the right, where no line or mark can run through it."""
    for row, figure in enumerate(figures):
        place = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
        ax.annotate(figure, (1, row), (4, 0), va="center", size=9, **place)


def nudged(ax: Any, index: int, count: int, points: float) -> Any:
    """A transform that moves each of several curves up a little, so that they lie side by side where they agree."""
    return transforms.offset_copy(
        ax.transData, ax.figure, y=((count - 1) / 2 - index) * points, units="points"
    )


def legend_beside(ax: Any, handles: list[Any], labels: list[str]) -> None:
    ax.legend(
        handles, [literal(label) for label in labels], loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
