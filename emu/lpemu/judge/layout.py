"""The rows of an output that are judged, and the parts that they form."""

import numpy as np

from lpemu.core.prediction import Grid
from lpemu.core.verdict import Finding
from lpemu.formats.arrays import Array
from lpemu.judge.sample import Sample, sampled
from lpemu.judge.statistics import Test


class Layout:
    """A part is one head of one sequence, or one matrix. A place is a position in `rows`."""

    def __init__(self, grid: Grid, out_shape: tuple[int, ...], sample: Sample | None = None) -> None:
        self.grid, self.shape = grid, grid.arrange(np.broadcast_to(0, out_shape)).shape
        self.sequences = np.zeros(self.shape[:2], int) if grid.sequences is None else grid.sequences
        self._take(np.flatnonzero(self.sequences >= 0))
        self.real_rows, self.wanted = len(self.rows), None
        if sample is not None:
            positions = self.rows % self.shape[1]
            chosen = sampled(sample, positions, self.starts, self.shape[1])
            # A flag for each row of a group: whether any group needs it.
            self.wanted = np.isin(np.arange(self.shape[1]), positions[chosen])
            self._take(self.rows[chosen])

    def _take(self, rows: Array) -> None:
        """They are counted through the groups, and none is padding."""
        owners = rows // self.shape[1] * (self.sequences.max() + 1) + self.sequences.ravel()[rows]
        is_first = np.diff(owners, prepend=-1) > 0
        self.rows, self.starts, self.parts = rows, np.flatnonzero(is_first), np.cumsum(is_first) - 1

    def judged(self, grid: Array) -> Array:
        """From [groups, rows, ...] to [places, columns]."""
        flat = grid.reshape(self.shape[0] * self.shape[1], -1)
        return flat if len(flat) == len(self.rows) else flat[self.rows]

    def on_grid(self, rows: Array, padding: float) -> Array:
        grid = np.full((self.shape[0] * self.shape[1], rows.shape[1]), padding, rows.dtype)
        grid[self.rows] = rows
        return grid.reshape(*self.shape[:2], -1)

    def any_by_part(self, flags: Array) -> Array:
        return np.logical_or.reduceat(flags.any(axis=1), self.starts)

    def group_and_row(self, place: int) -> tuple[int, int]:
        return divmod(int(self.rows[place]), int(self.shape[1]))

    def part_name(self, place: int) -> str:
        return self.grid.group_name(self.group_and_row(place)[0]) + self._sequence_name(place)

    def _sequence_name(self, place: int) -> str:
        group, row = self.group_and_row(place)
        sequences = self.sequences[group]
        is_packed = sequences[sequences >= 0].min() < sequences.max()
        return f" of {self.grid.sequence_noun} {sequences[row]}" if is_packed else ""

    def finding(self, name: str, test: Test, basis: str = "statistical") -> Finding:
        """The test at its worst place."""
        worst = int(test.used.argmax())
        group, row = self.group_and_row(worst)
        names = {"row": f"row {row} of {self.grid.group_name(group)}", "part": self.part_name(worst)}
        if sequence := self._sequence_name(worst):
            names["row"] += (
                f" (position {np.count_nonzero(self.sequences[group, :row] == self.sequences[group, row])}{sequence})"
            )
        return Finding(name, float(test.used[worst]), test.detail(worst).format(**names), basis)
