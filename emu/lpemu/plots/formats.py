"""Pictures of number formats."""

from typing import Any

import numpy as np

from lpemu.formats.convert import cast
from lpemu.formats.record import Format, FormatLike, Rounding, get_format
from lpemu.plots.canvas import axes, legend_beside, literal, nudged

_SAMPLES = 2001


def precision(*formats: FormatLike, ax: Any = None) -> Any:
    """The significant bits that each format keeps in each binade, from its least value to its largest."""
    if not formats:
        raise ValueError("name at least one format, as in precision('e4m3fn', 'e5m2')")
    records, ax = [get_format(format) for format in formats], axes(ax, 3.2)
    lines = [ax.stairs(*_bits_by_binade(format), baseline=None, linewidth=2) for format in records]
    for index, line in enumerate(lines):
        line.set_transform(nudged(ax, index, len(lines), 2))
    ax.set(xlabel="log₂ of the magnitude", ylabel="significant bits", ylim=(0, None))
    ax.locator_params(integer=True)
    legend_beside(ax, lines, [format.name for format in records])
    return ax


def _bits_by_binade(format: Format) -> tuple[Any, Any]:
    binades = np.arange(
        format.min_exponent - format.mantissa_bits * format.subnormals, format.max_exponent + 1
    )
    bits = format.mantissa_bits + 1 - np.maximum(format.min_exponent - binades, 0)
    return bits, np.append(binades, max(np.log2(format.max), binades[-1]))


def rounding(
    format: FormatLike,
    low: float,
    high: float,
    roundings: tuple[Rounding, ...] = ("nearest_even", "toward_zero", "up"),
    *,
    saturate: bool = False,
    ax: Any = None,
) -> Any:
    """What each input from `low` to `high` becomes. Inputs that overflow to Inf or NaN leave a gap."""
    if not -np.inf < low < high < np.inf:
        raise ValueError(f"low and high must be finite and in that order, not {low} and {high}")
    x = np.linspace(low, high, _SAMPLES)
    results = [
        cast(x, format, mode, saturate, seed=0 if mode == "stochastic" else None) for mode in roundings
    ]
    ax = axes(ax, 4)
    lines = ax.plot(x, x, color="0.6", linewidth=1)
    for y in results:
        lines += ax.plot(x, y.astype(np.float64), ".", markersize=2)
    ax.autoscale_view()
    for index, line in enumerate(lines[1:]):
        line.set_transform(nudged(ax, index, len(results), 3))
    ax.set(xlabel="input", ylabel=f"in {literal(get_format(format))}")
    legend_beside(ax, lines, ["exact", *roundings])
    for handle in ax.get_legend().legend_handles:
        handle.set_markersize(8)
    return ax
