"""What a kind of problem tells the judge: where its rows lie, and how a kernel errs in them.

The judge sees an output as a grid [groups, rows, columns]: heads for attention, batch entries for a GEMM.
It numbers the rows through the groups, and asks for predictions of any list of them.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from lpemu.core.rounding import KernelRounding
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Tensor, library_of, on_host


@dataclass(frozen=True, eq=False)
class Grid:
    """How an output lies in the judge's grid."""

    # Takes an array of the output's shape to [groups, rows, columns].
    arrange: Callable[[Array], Array]
    # The output's own index of a place in the grid.
    locate: Callable[[int, int, int], tuple[int, ...]]
    group_noun: str = "matrix"
    group_name: Callable[[int], str] = lambda group: f"matrix {group}"
    # [groups, rows]: where a group holds several sequences, that of each row; −1 for padding, which is not judged.
    sequences: Array | None = None
    sequence_noun: str = "sequence"
    # Rows, and columns, at which something begins, such as {"a row tile": [64, 128]}. Finest last.
    row_edges: dict[str, list[int]] = field(default_factory=dict)
    column_edges: dict[str, list[int]] = field(default_factory=dict)


class Form(NamedTuple):
    """One way to take a shortcut."""

    shortcut: str
    # What the kind's replay needs to know.
    how: Hashable = None
    # Whether the replay gives the kernel's own error. Otherwise it gives one of that kind and size.
    exact: bool = True
    # What it may cut from a sum that the replay holds exactly, relative to the largest product.
    grain: float = 0.0


class Gain(NamedTuple):
    """The part of a row's error that multiplies the whole row. All but the first two are [rows, 1]."""

    # What the gain multiplies: the true row, with zeros for Inf and NaN.
    row: Tensor
    # Its product with a row's error is the gain. Its product with the row itself is 1, or 0 for a row of zeros.
    direction: Tensor
    sigma: Tensor
    # What chance can do, and what a careful kernel may add in every row.
    limit: Tensor
    drift: Tensor
    # The gain of one careful kernel. What it shares among rows, another may too.
    sample: Tensor = 0.0


@dataclass(frozen=True, eq=False)
class Prediction:
    """Before its last rounding, a kernel's output is centre + gain·row + noise + drift.

    Tensors are float64 [rows, columns] on one device, unless a comment says otherwise or they hold one number.
    """

    centre: Tensor
    # The noise's. Inf allows anything.
    variance: Tensor
    # A bound on the errors that may have one sign throughout.
    drift: Tensor
    gain: Gain
    # The variance of the whole error, as the textbook formula has it. Ratios refer to this.
    expected: Tensor
    # [rows, any]. Rows whose errors are alike have alike prints, and unrelated rows unrelated ones.
    prints: Tensor
    # [rows, 1]. The noise's usual variance is this share of `variance`: less than 1 where only rare flips of a
    # rounding reach the whole.
    share: Tensor = 1.0
    # [rows, 1]. The share of `variance` that comes from roundings which an emulation repeats.
    roundings: Tensor = 0.0
    # Whether the centre has those roundings already.
    replayed: bool = False
    # Whether a rare row may have all of `variance`, whatever the share.
    unsteady: bool = False
    # Errors that the kernel may have too, with either sign, and whose elements move together.
    patterns: tuple[Tensor, ...] = ()
    # Takes some rows' places and a vector for each; gives the variance of the noise's product with that vector.
    # All three lie on the host. None says that the columns' noise is independent.
    variance_along: Callable[[Array, Array], Array] | None = None
    # Where an Inf or NaN that the answer does not depend on may reach the output all the same.
    tainted: Tensor = False
    # The size of the largest products whose codes a replay cannot know.
    unknown_products: Tensor = 0.0
    # How many columns are equal, so that any rounding of their sums is one and the same.
    equal_columns: int = 1
    rounding: KernelRounding = "nearest_even"
    # [rows, 1]. A second output that sums each row up: the logarithm of what divides the row. How far float32 may
    # move it, and how much further a sum of rounded weights may.
    summary: Tensor | None = None
    summary_limit: Tensor | None = None
    summary_rounding: Tensor = 0.0

    def rows(self, at: slice) -> "Prediction":
        along = self.variance_along
        part = self._with_each(lambda tensor: tensor[at])
        return replace(part, variance_along=along and (lambda places, unit: along(places + at.start, unit)))

    def on_host(self) -> "Prediction":
        return self if library_of(self.centre) is np else self._with_each(on_host)

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "Prediction":
        def changed(field: Any) -> Any:
            if isinstance(field, tuple):
                return getattr(field, "_make", tuple)(map(changed, field))
            return change(field) if getattr(field, "ndim", 0) else field

        return Prediction(**{name: changed(field) for name, field in vars(self).items()})


class Errors(Protocol):
    """A kind's account of one problem's errors."""

    @property
    def values_at_once(self) -> int:
        """How much of a large output to predict in one call."""

    def predict(self, forms: Sequence[Form], rows: Array) -> Prediction:
        """For a kernel that is careful but for these exact forms."""

    def replay(self, forms: Sequence[Form], rows: Array) -> tuple[Array, Array | None]:
        """The centre and the summary alone, for any forms, on the host."""

    def forms(self, rows: Array, values: Array, among: Container[str]) -> Iterable[Form]:
        """The forms worth trying on a kernel that gave these values in these rows. Only those `among` count."""


class Statement(NamedTuple):
    """What a recipe says of a kernel's errors."""

    rounding: KernelRounding
    # Forms that give the size of the recipe's own roundings.
    forms: tuple[Form, ...] = ()
    # Shortcuts that the recipe leaves open. They pass as they would without it.
    accepts: frozenset[str] = frozenset()
    # The recipe's own accumulator, if it is coarse; and what an assumed one may really be, at any cost.
    accumulator: tuple[Form, ...] = ()
    unknown: tuple[Form, ...] = ()
    # Whether a last bit can make the kernel round a whole row afresh, so that its noise is not the emulation's.
    unsteady: bool = False
    # Whether the output is rounded in blocks, which the judge cannot undo.
    rounds_blocks: bool = False
    # Whether the kernel writes +Inf for a summary that is −Inf or NaN.
    marks_empty_rows: bool = False


def by_shortcut(forms: Iterable[Form]) -> Mapping[str, Any]:
    return {form.shortcut: form.how for form in forms}
