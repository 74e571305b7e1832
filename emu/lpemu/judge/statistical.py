"""Puts the verdict on a predicted kind together. One judge serves any number of outputs."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from lpemu.core.compute import emulate
from lpemu.core.kind import Predicted
from lpemu.core.outputs import differing, named_outputs, output_values
from lpemu.core.prediction import Errors, Grid, Prediction, Statement
from lpemu.core.problem import Output, Problem, main_output
from lpemu.core.recipes import RecipeLike, recipe_for
from lpemu.core.registry import kind_of
from lpemu.core.rounding import round_output
from lpemu.core.verdict import Accuracy, Finding, Mismatch, Verdict
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast, encode, to_float32
from lpemu.formats.devices import Device
from lpemu.formats.record import FP32
from lpemu.judge import constants
from lpemu.judge.account import Account, account_for
from lpemu.judge.accuracy import accuracy_of
from lpemu.judge.anchor import Anchor
from lpemu.judge.blindness import Passing, blindness, passing_bits, passing_tests
from lpemu.judge.layout import Layout
from lpemu.judge.noise import finite
from lpemu.judge.predictor import Predictor
from lpemu.judge.shortcuts import SHORTCUTS
from lpemu.judge.statistics import Examination, Observed, summary_test
from lpemu.native.float_mode import ieee_mode

_MISMATCHES_SHOWN = 4
_MUST_MATCH = ("measured", "simulator")


class Subject(NamedTuple):
    name: str
    output: Output
    grid: Grid
    errors: Errors


class Judge:
    @ieee_mode
    def __init__(
        self,
        problem: Problem,
        recipe: RecipeLike | None,
        device: Device | None = None,
        only: Subject | None = None,
    ) -> None:
        """It judges the main output and its summary, or `only` another."""
        judging, self._device = kind_of(problem).judging, device or Device()
        self.problem, self.recipe = problem, None if recipe is None else recipe_for(problem, recipe)
        self.summary_name = ""
        if only is None:
            assert isinstance(judging, Predicted)
            name, self.summary_name = (*problem.outputs, "")[:2]
            grid, errors = judging.grid(problem, self.recipe), judging.errors(problem, self._device)
            only = Subject(name, main_output(problem), grid, errors)
        self.name, self.output, self.grid, errors = only
        self.format, self.layout = self.output.format, Layout(self.grid, self.output.shape)
        self.plain = self.anchored = Predictor(errors, self.format)
        self.emulation, self.statement = None, Statement("nearest_even")
        if self.recipe is not None:
            assert isinstance(judging, Predicted)
            self.emulation, self.statement = (
                emulate(problem, self.recipe),
                judging.statement(problem, self.recipe),
            )
            out, summary = self.emulation.unrounded, self.emulation.outputs.get(self.summary_name)
            out = to_float32(self.emulation.out) if out is None or self.statement.rounds_blocks else out
            out = self.grid.arrange(out).reshape(-1, self.layout.shape[2])
            self.anchor = Anchor(
                errors, self.statement, out, None if summary is None else summary.reshape(-1, 1)
            )
            self.anchored = Predictor(errors, self.format, self.anchor, self.statement)

    @property
    def careful(self) -> Prediction:
        """For a kernel that takes no shortcut, round the truth."""
        return self.plain([], self.layout.rows)

    @functools.cached_property
    def golden(self) -> Array:
        """The emulation's output, or the rounded truth, on the grid."""
        if self.emulation is not None:
            return self.arranged(to_float32(self.emulation.out))
        truth = self.careful.centre if len(self.layout.rows) else np.zeros((0, self.layout.shape[2]))
        rounded = round_output(truth.astype(np.float32), self.format, "nearest_even")
        return self.layout.on_grid(to_float32(rounded), 0)

    @functools.cached_property
    def expected_summary(self) -> Array | None:
        """[groups, rows]"""
        summary = self.careful.summary if self.emulation is None else self.anchor.summary
        summary = summary if summary is None or self.emulation is None else summary[self.layout.rows]
        return None if summary is None else self.layout.on_grid(summary, -np.inf)[..., 0]

    def arranged(self, values: Array) -> Array:
        """float32 values in the output's shape as the grid, with zeros in the rows that are not judged."""
        return self.layout.on_grid(self.layout.judged(self.grid.arrange(values)), 0)

    def read(self, given: Any) -> tuple[Array, Array | None]:
        """The main output on the grid, and any summary as [groups, rows]."""
        outputs = named_outputs(self.problem, given)
        values = self.arranged(output_values(outputs[self.name], self.name, self.output))
        return values, self.summary_values(outputs.get(self.summary_name))

    def summary_values(self, summary: Any) -> Array | None:
        if summary is None:
            return None
        name = self.summary_name
        given = self.layout.judged(output_values(summary, name, self.problem.outputs[name]))
        values = self.layout.on_grid(given, -np.inf)[..., 0]
        if self.statement.marks_empty_rows and (expected := self.expected_summary) is not None:
            return np.where((values == np.inf) & ~np.isfinite(expected), expected, values)
        return values

    def _observed(self, values: Array, summary: Array | None) -> Observed:
        wide_summary = None if summary is None else self.layout.judged(summary).astype(np.float64)
        return Observed(
            self.layout.judged(values).astype(np.float64), wide_summary, self.format, self.layout.parts
        )

    @functools.cached_property
    def _variants(self) -> list["Judge"]:
        emulation = kind_of(self.problem).emulation
        recipes = (
            emulation.variants(self.problem, self.recipe, self._device) if emulation and self.recipe else ()
        )
        return [Judge(self.problem, recipe, self._device) for recipe in recipes]

    @ieee_mode
    def verdict(self, outputs: Any, exact: bool = False, allow: frozenset[str] = frozenset()) -> Verdict:
        """Under the recipe; or under a variant of it, if only that gives the output's bits or passes it."""
        values = self.read(outputs)[0] if self.recipe else None
        if values is None or not differing(values, self.golden).any():
            return self._own_verdict(outputs, exact, allow)
        fitting = next((x for x in self._variants if not differing(values, x.golden).any()), self)
        verdict = fitting._own_verdict(outputs, exact, allow)
        if verdict.status == "fail" and verdict.evidence not in _MUST_MATCH and not exact:
            others = (x._own_verdict(outputs, exact, allow) for x in self._variants)
            return next((other for other in others if other.ok), verdict)
        return verdict

    def _own_verdict(self, outputs: Any, exact: bool, allow: frozenset[str]) -> Verdict:
        if exact and self.recipe is None:
            raise ValueError(
                "an exact comparison needs a recipe: there is no single right output without one"
            )
        values, summary = self.read(outputs)
        evidence = self.emulation.evidence if self.emulation else None
        different = differing(values, self.golden).reshape(-1, values.shape[2])[self.layout.rows]
        count = int(np.count_nonzero(different))
        if not len(self.layout.rows):
            nothing = Finding("elements", 0, "there are none", "proof")
            fields: dict[str, Any] = {
                "status": "blind",
                "findings": (nothing,),
                "reason": "there are no queries",
            }
        # A user who allows a shortcut says that the kernel is not quite the measured one.
        elif evidence in _MUST_MATCH and (exact or not allow or not count):
            fields = self._by_bits(values, summary, different)
        else:
            fields = self._by_tests(self._observed(values, summary), allow, different if exact else None)
        return Verdict(
            exact=self.recipe is not None and count == 0,
            problem=self.problem.describe(),
            against=f"the emulation of {self.recipe} on {self.recipe.target}"
            if self.recipe
            else "the float64 truth",
            evidence=evidence,
            elements=different.size,
            differing=count,
            **fields,
        )

    @ieee_mode
    def rejects(self, outputs: Any) -> bool:
        """Whether the output fails its recipe. That is quicker to tell than why."""
        return self._rejects(outputs) and all(variant._rejects(outputs) for variant in self._variants)

    def _rejects(self, outputs: Any) -> bool:
        assert self.emulation is not None
        values, summary = self.read(outputs)
        if self.emulation.evidence in _MUST_MATCH and differing(values, self.golden).any():
            return True
        observed, accepts = self._observed(values, summary), self.statement.accepts
        if (
            len(self.layout.rows)
            and not account_for(self.anchored, observed, self.layout.rows, accepts, ()).ok
        ):
            return True
        return self._own_verdict(outputs, False, frozenset()).status == "fail"

    def _by_tests(self, observed: Observed, allow: frozenset[str], different: Array | None) -> dict[str, Any]:
        """With `different`, the bits must match too."""
        layout = self.layout
        account = plain = account_for(self.plain, observed, layout.rows, SHORTCUTS, allow)
        if self.recipe is not None:
            account = account_for(self.anchored, observed, layout.rows, allow | self.statement.accepts, allow)
            # The limits are never wider than without the recipe, unless its own output or an assumed unit needs that.
            is_wider = account.ok and not (plain.examination.ok or plain.refused)
            shows_assumed_unit = any(form.shortcut in account.shortcuts for form in self.statement.unknown)
            if is_wider and not shows_assumed_unit and self._emulation_is_careful:
                account = plain
        tests = account.examination
        findings = [
            *([] if different is None else [_bits_finding(different)]),
            *account.findings(layout, self.summary_name),
        ]
        status, reason = "fail", account.refusal(layout)
        if all(finding.ok for finding in findings):
            reason = self._blindness(tests if different is None else None)
            status = "blind" if reason else "pass"
        failing = tests.misplaced | (tests.element_use > 1) if different is None else different
        accuracy = self._accuracy(observed, tests, plain)
        return {
            "status": status,
            "findings": tuple(findings),
            "mismatches": self._mismatches(observed.values, failing, tests if different is None else None),
            "failing": int(np.count_nonzero(failing)),
            "shortcuts": tuple(dict.fromkeys(plain.shortcuts + account.shortcuts)),
            "reason": reason,
            "departs": plain.ok and not account.ok,
            "measure": lambda: accuracy,
        }

    @functools.cached_property
    def _emulation_is_careful(self) -> bool:
        return Examination(self._observed(self.golden, self.expected_summary), self.careful).ok

    def _by_bits(self, values: Array, summary: Array | None, different: Array) -> dict[str, Any]:
        """A pass computes nothing but the emulation, until the verdict's figures are asked for."""
        layout, findings = self.layout, [_bits_finding(different)]
        if summary is not None and self.expected_summary is not None:
            # A logarithm's last bits are not part of what was measured.
            expected = layout.judged(self.expected_summary)
            limit = constants.SUMMARY_STEPS * FP32.epsilon * (1 + finite(np.abs(expected)))
            findings.append(
                layout.finding(
                    self.summary_name, summary_test(layout.judged(summary), expected, limit), "fixed"
                )
            )
        if all(finding.ok for finding in findings):
            reason = self._blindness(None)
            measure = ieee_mode(lambda: self._accuracy(self._observed(values, None), None, None))
            return {
                "status": "blind" if reason else "pass",
                "findings": tuple(findings),
                "reason": reason,
                "measure": measure,
            }
        observed = self._observed(values, summary)
        plain = account_for(self.plain, observed, layout.rows, SHORTCUTS, ())
        accuracy = self._accuracy(observed, None, plain)
        return {
            "status": "fail",
            "findings": (
                *findings,
                *(
                    x
                    for x in plain.findings(layout, self.summary_name)
                    if not x.ok and x.name != self.summary_name
                ),
            ),
            "mismatches": self._mismatches(observed.values, different, None),
            "failing": int(np.count_nonzero(different)),
            "shortcuts": plain.shortcuts,
            "reason": plain.refusal(layout),
            "departs": plain.ok,
            "measure": lambda: accuracy,
        }

    def _blindness(self, tests: Examination | None) -> str:
        """Without tests, the bits decide."""
        layout = self.layout
        if tests is None:
            passing = passing_bits(
                layout, layout.judged(self.anchor.out), self.format, self.statement.rounding
            )
        else:
            passing = passing_tests(layout, tests, self.anchored([], layout.rows))
        if tests is not None and self.recipe is not None:
            with_recipe, plain = (
                passing,
                functools.cache(lambda: self._passing_without_recipe(tests.observed)),
            )

            def passing(factor: float) -> Array:
                parts = with_recipe(factor)
                return parts & plain()(factor) if parts.any() and self._emulation_is_careful else parts

        return blindness(layout, passing, lambda: self.careful.centre, self.format)

    def _passing_without_recipe(self, observed: Observed) -> Passing:
        return passing_tests(self.layout, Examination(observed, self.careful), self.careful)

    def accuracy(self, out: Any) -> Accuracy:
        """The figures alone, with no test."""
        return self._accuracy(self._observed(self.read(out)[0], None), None, None)

    def _accuracy(self, observed: Observed, deciding: Examination | None, plain: Account | None) -> Accuracy:
        if plain is not None and plain.examination.prediction is self.careful:
            return accuracy_of(plain.examination, deciding)
        return accuracy_of(Examination(observed, self.careful), deciding)

    def _mismatches(self, values: Array, failing: Array, tests: Examination | None) -> tuple[Mismatch, ...]:
        """The worst few, or the first few where only bits count."""
        shown, flats, format = [], np.flatnonzero(failing), self.format
        if tests is not None and len(flats):
            used = np.where(tests.misplaced, np.inf, tests.element_use).ravel()[flats]
            flats = flats[np.argsort(-used, kind="stable")]
        for flat in flats[:_MISMATCHES_SHOWN]:
            place, column = divmod(int(flat), values.shape[1])
            at = (*self.layout.group_and_row(place), column)
            pair = np.array([values[place, column], self.golden[at]], np.float32)
            codes = encode(pair if format.specials != "none" else np.nan_to_num(pair), format).tolist()
            code = codes[0] if np.isnan(pair[0]) or cast(pair[:1], format)[0] == pair[0] else None
            limit = 0.0 if tests is None else tests.element_limit(place, column)
            shown.append(
                Mismatch(
                    self.grid.locate(*at), float(pair[0]), float(pair[1]), code, codes[1], limit, self.name
                )
            )
        return tuple(shown)


def _bits_finding(different: Array) -> Finding:
    count = np.count_nonzero(different)
    return Finding("bits", math.inf if count else 0.0, f"{count:,} differ; none may", "proof")
