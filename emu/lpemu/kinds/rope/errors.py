"""The errors of RoPE kernels. Each output is x·cos + partner·sin, so every term here is a bound."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.core.prediction import Form, Grid, Prediction, Statement, by_shortcut
from lpemu.formats.arrays import Array, dtype_of
from lpemu.formats.devices import Device, rounded
from lpemu.formats.record import FP32
from lpemu.judge.noise import finite, independent_gain
from lpemu.kinds.rope.emulate import buffer_formats
from lpemu.kinds.rope.problem import Rope
from lpemu.kinds.rope.recipe import OUTPUT, ResolvedRope
from lpemu.targets.tensix.buffers import BFP_BITS, TILE

# Half the last place of the 11-bit adder of Tensix, relative to the larger product.
_TENSIX_ADDER = 2.0**-11


class _Products(NamedTuple):
    """Which of the two products are rounded to x's format, as one may be fused with the sum; and whether that is."""

    cos: bool
    sin: bool
    total: bool
    on_tensix: bool = False


def grid(problem: Rope, recipe: ResolvedRope | None) -> Grid:
    dim, rotated = problem.head_dim, problem.rotated
    halves = {"the second half of the rotated features": [rotated // 2]} if problem.pairing == "half" else {}
    return Grid(
        lambda array: problem.by_head(array).swapaxes(0, 1),
        lambda head, token, j: (token, head, j) if problem.x.ndim == 3 else (token, head * dim + j),
        "head",
        lambda head: f"head {head}",
        row_edges={"a tile": list(range(TILE, problem.tokens, TILE))},
        column_edges={
            "the features that pass through": [rotated],
            **halves,
            "a tile": list(range(TILE, dim, TILE)),
        },
    )


def statement(problem: Rope, recipe: ResolvedRope) -> Statement:
    packs = recipe.arithmetic == "tensix" and buffer_formats(problem, recipe)[OUTPUT] in BFP_BITS
    return Statement(recipe.rounding, rounds_blocks=packs)


class RopeErrors:
    def __init__(self, problem: Rope, device: Device) -> None:
        self.problem, self.values_at_once = problem, Device().piece(4)

    def forms(self, rows: Array, values: Array, among: Container[str]) -> Iterable[Form]:
        problem = self.problem
        if problem.working_format != FP32:
            is_wider = problem.out_format != problem.working_format
            for cos, sin in ((True, True), (True, False), (False, True)):
                yield from (
                    Form("products-16-bit", _Products(cos, sin, total)) for total in {False, is_wider}
                )
            yield Form("products-16-bit", _Products(True, True, False, on_tensix=True))
            if {problem.cos.dtype, problem.sin.dtype} != {dtype_of(problem.working_format)}:
                yield from (Form("tables-16-bit", truncate) for truncate in (False, True))

    def _products(self, forms: Sequence[Form], rows: Array) -> tuple[Array, Array]:
        """The features that pass through count as multiplied by 1."""
        problem, how, put = self.problem, by_shortcut(forms), Device().put
        heads, tokens = np.divmod(rows, problem.tokens)
        x, cos, sin = (
            put(problem.by_head(problem.x)[tokens, heads]),
            put(problem.cos[tokens]),
            put(problem.sin[tokens]),
        )
        if "tables-16-bit" in how:
            cos, sin = (rounded(t, problem.working_format, bool(how["tables-16-bit"])) for t in (cos, sin))
        first, second = x.copy(), np.zeros_like(x)
        first[:, : problem.rotated] *= cos
        second[:, : problem.rotated] = x[:, problem.partners] * np.where(problem.leads, -sin, sin)
        if (narrow := how.get("products-16-bit")) is not None:
            # The packer of Tensix sends ties away from zero.
            format, nudge = problem.working_format, 1 + 2.0**-40 * narrow.on_tensix
            for product, is_rounded in ((first, narrow.cos), (second, narrow.sin)):
                if is_rounded:
                    product[:, : problem.rotated] = rounded(rounded(product, FP32) * nudge, format)[
                        :, : problem.rotated
                    ]
            if narrow.total:
                second[:, : problem.rotated] = (rounded(rounded(first + second, FP32), format) - first)[
                    :, : problem.rotated
                ]
        return first, second

    def replay(self, forms: Sequence[Form], rows: Array) -> tuple[Array, None]:
        return np.add(*self._products(forms, rows)), None

    def predict(self, forms: Sequence[Form], rows: Array) -> Prediction:
        problem, (first, second) = self.problem, self._products(forms, rows)
        centre, sizes = first + second, (np.abs(first), np.abs(second))
        # Inputs may be rounded to float32, and so are the products and the sum. Any of them may be flushed.
        drift = 2 * FP32.epsilon * (sizes[0] + sizes[1]) + 2.0**5 * FP32.min_normal * (
            sizes[0] + sizes[1] > 0
        )
        narrow = by_shortcut(forms).get("products-16-bit")
        narrowest = FP32 if narrow is None else problem.working_format
        if narrow is not None and narrow.on_tensix:
            drift += np.maximum(*sizes) * _TENSIX_ADDER
        drift[:, problem.rotated :] = (sizes[0] * (sizes[0] < FP32.min_normal))[:, problem.rotated :]
        # A product may overflow in one careful kernel and not in another.
        may_overflow = (finite(sizes[0]) + finite(sizes[1])) * (1 + narrowest.epsilon) >= narrowest.max
        variance = np.where(may_overflow, np.inf, 0)
        gain = independent_gain(centre, variance, 1, problem.x.size // problem.head_dim)
        # Rows with one table err alike, so none counts as independent.
        return Prediction(
            centre,
            variance,
            finite(drift),
            gain,
            0 * finite(drift),
            np.ones((len(rows), 1)),
            roundings=np.zeros((len(rows), 1)),
        )
