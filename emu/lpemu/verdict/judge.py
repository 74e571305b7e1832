"""Applies an Expectation to outputs. One judge serves any number of them."""

import functools
import math
from typing import Any

import numpy as np

from lpemu.base.kinds import kind_of, module_for
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast, encode, to_float32
from lpemu.formats.record import FP32, Format
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.recipes import RecipeLike, recipe_for
from lpemu.verdict.allowance import Expectation, Limits
from lpemu.verdict.averages import RowErrors, WitnessErrors, judge_averages, row_errors
from lpemu.verdict.outputs import differing, output_values
from lpemu.verdict.rows import RowSums, sum_rows
from lpemu.verdict.verdict import Finding, Mismatch, Status, Verdict

_MISMATCHES_SHOWN = 4
_MUST_MATCH = ("measured", "simulator")
# An output that lies much closer to the emulation than the witness does rules the witness's arithmetic out.
_LEAST_ROWS_TO_NARROW = 8
_NARROWING_MARGIN = 6
_SHARES = (1 / 64, 1 / 16, 1 / 4)
_CLOSE = 0.05
# The limits are themselves computed in float32.
_HEADROOM = 1.001


class Judge:
    @ieee_mode
    def __init__(self, problem: Any, recipe: RecipeLike | None) -> None:
        self.problem = problem
        self.recipe = None if recipe is None else recipe_for(problem, recipe)
        self.expectation: Expectation = module_for("verdict", kind_of(problem)).expect(problem, self.recipe)
        self.format: Format = problem.out_format
        self.grid, self.reference = self.expectation.grid, self.expectation.reference
        assert self.reference.unrounded is not None
        self.centre = self.arranged(self.reference.unrounded)
        self.golden = self.arranged(to_float32(self.reference.out))
        self._limits = functools.cache(self.expectation.limits)

    def arranged(self, values: Array) -> Array:
        """float32 values in the output's shape as the grid, with zeros in the rows that are not judged."""
        grid = np.ascontiguousarray(self.grid.arrange(values))
        return grid if self.grid.judged_rows is None else np.where(self.grid.judged_rows[..., None], grid, 0)

    def values(self, out: Any) -> Array:
        return self.arranged(output_values(out, "out", self.reference.out.shape, self.format))

    def lse_values(self, lse: Any) -> Array | None:
        """[groups, rows], or None."""
        if lse is None:
            return None
        if self.reference.lse is None:
            raise ValueError(f"lse is given, but a {self.problem.kind} problem has none")
        values = output_values(lse, "lse", self.reference.lse.shape, FP32).reshape(self.centre.shape[:2])
        if self.expectation.marks_empty_rows:
            expected = self.reference.lse.reshape(values.shape)
            values = np.where((values == np.inf) & ~np.isfinite(expected), expected, values)
        return values if self.grid.judged_rows is None else np.where(self.grid.judged_rows, values, -np.inf)

    @ieee_mode
    def verdict(self, out: Any, lse: Any = None, exact: bool = False) -> Verdict:
        if exact and self.recipe is None:
            raise ValueError(
                "an exact comparison needs a recipe: there is no single right output without one"
            )
        values = self.values(out)
        different = differing(values, self.golden)
        count = int(np.count_nonzero(different))
        findings, sums, limits = self._findings(values)
        bits_count = exact or self.reference.evidence in _MUST_MATCH
        if bits_count:
            findings.insert(
                0, Finding("bits", math.inf if count else 0.0, f"{count:,} differ; none may", "proof")
            )
        if (lse_values := self.lse_values(lse)) is not None:
            findings.append(self._lse_finding(lse_values, limits))

        status: Status = "pass"
        mismatches: tuple[Mismatch, ...] = ()
        failing = 0
        if not all(finding.ok for finding in findings):
            status = "fail"
            mismatches, failing = self._mismatches(values, limits, different if bits_count else None)
        elif self._is_blind(sums, bits_count):
            status = "blind"
        judged = self.grid.judged_rows
        return Verdict(
            status=status,
            exact=self.recipe is not None and count == 0,
            problem=self.problem.describe(),
            against="the float64 truth, allowing any sound kernel"
            if self.recipe is None
            else f"the emulation of {self.recipe} on {self.recipe.target}",
            evidence=self.reference.evidence,
            elements=values.size if judged is None else int(judged.sum()) * values.shape[-1],
            differing=count,
            findings=tuple(findings),
            mismatches=mismatches,
            failing=failing,
        )

    def _sums(self, values: Array, limits: Limits, ratios: Array | None = None) -> RowSums:
        return sum_rows(
            self.centre, values, limits.element, self.format, self.expectation.out_rounding, ratios
        )

    @functools.cached_property
    def _witness(self) -> tuple[RowErrors, RowSums, Array] | None:
        """The witness's errors on the whole grid, and its sums on the sampled rows."""
        witness = self.expectation.witness
        if witness is None:
            return None
        sums = sum_rows(
            self.centre[witness.rows], self.grid.arrange(witness.unrounded)[witness.rows], None, FP32
        )
        errors = np.zeros((len(RowErrors._fields), *witness.rows.shape))
        errors[:, witness.rows] = row_errors(sums, self.centre.shape[-1])
        return RowErrors(*errors), sums, witness.rows

    def _share(self, values: Array) -> float:
        """How much of the witness's coarseness the output's typical row leaves possible."""
        if self._witness is None:
            return 1.0
        _, coarse, rows = self._witness
        own = sum_rows(self.centre[rows], values[rows], None, self.format, self.expectation.out_rounding)
        moved = coarse.distance > 0
        if np.count_nonzero(moved) < _LEAST_ROWS_TO_NARROW:
            return 1.0
        # A row may hide a shift worth about one step of one element.
        hidden = 2 * np.sqrt(own.rounding_squared / values.shape[-1])
        ratios = (own.distance + hidden)[moved] / coarse.distance[moved]
        typical = np.partition(ratios, len(ratios) // 2)[len(ratios) // 2]
        return next((share for share in _SHARES if _NARROWING_MARGIN * typical <= share), 1.0)

    def _findings(self, values: Array) -> tuple[list[Finding], RowSums, Limits]:
        share = self._share(values)
        limits = self._limits(share)
        sums = self._sums(values, limits)
        broken = int(sums.non_finite.sum())
        witness = None if self._witness is None else WitnessErrors(self._witness[0], self._witness[2], share)
        findings = [
            Finding("non-finite", math.inf if broken else 0.0, f"{broken:,} misplaced Inf or NaN", "proof"),
            self._element_finding(sums, limits),
            self._row_finding(sums, limits),
            *judge_averages(self.grid, sums, values.shape[-1], limits, self.expectation.twins, witness),
        ]
        return findings, sums, limits

    def _row_name(self, flat: int) -> str:
        group, row = divmod(flat, self.centre.shape[1])
        return f"row {row} of {self.grid.group_name(group)}"

    def _element_finding(self, sums: RowSums, limits: Limits) -> Finding:
        worst = int(sums.worst.argmax())
        used = float(sums.worst.flat[worst])
        typical = math.sqrt(sums.limit_squared.sum() / (sums.norm_squared.sum() or math.inf))
        place = f"worst in {self._row_name(worst)}; " if used else ""
        return Finding(
            "elements", used, f"{place}the typical limit is {typical:.2%} of the RMS", limits.basis
        )

    def _row_finding(self, sums: RowSums, limits: Limits) -> Finding:
        norm_squared = np.where(sums.norm_squared > 0, sums.norm_squared, np.inf)
        gain, reach = sums.along / norm_squared, sums.limit_along / norm_squared
        low, high = -reach, reach
        for centre, half_width in limits.row_gains:
            low, high = np.fmax(low, centre - half_width), np.fmin(high, centre + half_width)
        # Where y and g differ, each lies within its rounding's reach of its own unrounded value.
        rounding = sums.rounding_along / norm_squared
        low, high = np.minimum(low, 0) * _HEADROOM - rounding, np.maximum(high, 0) * _HEADROOM + rounding
        used = np.where(gain == 0, 0, np.abs(gain / np.where(gain < 0, low, high)))
        worst = int(used.argmax())
        allowed = f"{1 + low.flat[worst]:.4f} to {1 + high.flat[worst]:.4f}"
        detail = f"gain {1 + gain.flat[worst]:.4f} in {self._row_name(worst)}; allowed {allowed}"
        return Finding("rows", float(used.flat[worst]), detail, limits.basis)

    def _lse_finding(self, values: Array, limits: Limits) -> Finding:
        assert self.reference.lse is not None and limits.lse is not None
        expected = self.reference.lse.reshape(values.shape)
        same = (values == expected) | (np.isnan(values) & np.isnan(expected))
        used = np.where(
            same, 0, np.nan_to_num(np.abs(values - expected) / limits.lse, nan=np.inf, posinf=np.inf)
        )
        worst = int(used.argmax())
        detail = (
            f"{values.flat[worst]:.7g} in {self._row_name(worst)}; "
            f"expected {expected.flat[worst]:.7g} ± {limits.lse.flat[worst]:.2g}"
        )
        return Finding("lse", float(used.flat[worst]), detail, limits.basis)

    def _is_blind(self, sums: RowSums, bits_count: bool) -> bool:
        if bits_count:
            return not (np.abs(self.golden) > 0).any()
        # If the witness stays near the emulation, the averages reject zeros and a flipped sign too.
        if sums.telling.any() and (self._witness is None or self._witness_is_close()):
            return False
        stand_ins = np.where(np.isfinite(self.golden), 0, self.golden), -self.golden
        return any(all(finding.ok for finding in self._findings(values)[0]) for values in stand_ins)

    def _witness_is_close(self) -> bool:
        assert self._witness is not None
        sums = self._witness[1]
        return bool(sums.error_squared.sum() < _CLOSE**2 * sums.norm_squared.sum())

    def _mismatches(
        self, values: Array, limits: Limits, different: Array | None
    ) -> tuple[tuple[Mismatch, ...], int]:
        ratios = np.empty_like(values)
        self._sums(values, limits, ratios)
        failing = np.flatnonzero(ratios > 1 if different is None else different)
        shown = []
        for flat in failing[:_MISMATCHES_SHOWN]:
            pair = np.array([values.flat[flat], self.golden.flat[flat]])
            codes = encode(
                pair if self.format.specials != "none" else np.nan_to_num(pair), self.format
            ).tolist()
            representable = np.isnan(pair[0]) or cast(pair[:1], self.format)[0] == pair[0]
            index = self.grid.locate(*map(int, np.unravel_index(flat, values.shape)))
            limit = float(limits.element.flat[flat]) if different is None else 0.0
            shown.append(
                Mismatch(
                    index,
                    float(pair[0]),
                    float(pair[1]),
                    codes[0] if representable else None,
                    codes[1],
                    limit,
                )
            )
        return tuple(shown), len(failing)
