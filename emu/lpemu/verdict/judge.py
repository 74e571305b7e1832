"""Decides a verdict from the tests and the shortcuts. One judge serves any number of outputs."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpemu.base.kinds import kind_of, module_for
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast, encode, to_float32
from lpemu.formats.devices import Device
from lpemu.formats.record import FP32, Format
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.emulate import emulate
from lpemu.pipelines.output import KernelRounding, round_output
from lpemu.pipelines.recipes import RecipeLike, recipe_for
from lpemu.verdict import constants
from lpemu.verdict.outputs import differing, output_values
from lpemu.verdict.prediction import Errors, Form, Grid, Prediction, Statement, finite, flip_share, row_sums
from lpemu.verdict.shortcuts import SHORTCUTS, TRUNCATIONS, Predictor, Taken, careful_variance, search
from lpemu.verdict.statistics import Examination, Observed, Test, lse_test
from lpemu.verdict.verdict import Accuracy, Finding, Mismatch, Status, Verdict

_MISMATCHES_SHOWN = 4
_MUST_MATCH = ("measured", "simulator")


class _Account(NamedTuple):
    """The tests under the shortcuts that an output shows, and which of those it takes without leave."""

    examination: Examination
    shortcuts: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()
    # What the shortcuts that were not allowed cost, as a share of what passes unasked.
    cost: Test | None = None
    # Whether they were refused because their replay lies too far from the output.
    unconfirmed: bool = False

    @property
    def ok(self) -> bool:
        return self.examination.ok and not self.refused


class Judge:
    @ieee_mode
    def __init__(self, problem: Any, recipe: RecipeLike | None, device: Device | None = None) -> None:
        kind = module_for("verdict", kind_of(problem))
        self.problem, self.recipe = problem, None if recipe is None else recipe_for(problem, recipe)
        self.format: Format = problem.out_format
        self.grid: Grid = kind.grid(problem, self.recipe)
        self.errors: Errors = kind.errors(problem, device or Device())
        self.plain = Predictor(self.errors, self.format)
        self.shape = self.grid.arrange(np.broadcast_to(0, problem.out_shape)).shape
        sequences = np.zeros(self.shape[:2], int) if self.grid.sequences is None else self.grid.sequences
        # The rows that are judged, counted through the groups, and the part that each belongs to.
        self.rows = np.flatnonzero(sequences >= 0)
        owners = self.rows // self.shape[1] * (sequences.max() + 1) + sequences.ravel()[self.rows]
        self.parts = np.cumsum(np.diff(owners, prepend=-1) > 0) - 1
        self.emulation = None if self.recipe is None else emulate(problem, self.recipe)
        self.statement = kind.statement(problem, self.recipe) if self.recipe else Statement("nearest_even")
        self.anchored = Predictor(self.errors, self.format, self._anchor, self.statement)

    @functools.cached_property
    def golden(self) -> Array:
        """The emulation's output, or the rounded truth, on the grid."""
        if self.emulation is not None:
            return self.arranged(to_float32(self.emulation.out))
        truth = self.careful.centre.astype(np.float32) if len(self.rows) else np.zeros((0, 1), np.float32)
        return self._on_grid(to_float32(round_output(truth, self.format, "nearest_even")), 0)

    @property
    def careful(self) -> Prediction:
        return self.plain([], self.rows)

    def _judged(self, grid: Array) -> Array:
        flat = grid.reshape(self.shape[0] * self.shape[1], -1)
        return flat if len(flat) == len(self.rows) else flat[self.rows]

    def _on_grid(self, rows: Array, padding: float) -> Array:
        grid = np.full((self.shape[0] * self.shape[1], rows.shape[1]), padding, rows.dtype)
        grid[self.rows] = rows
        return grid.reshape(*self.shape[:2], -1)

    def arranged(self, values: Array) -> Array:
        """float32 values in the output's shape as the grid, with zeros in the rows that are not judged."""
        return self._on_grid(self._judged(self.grid.arrange(values)), 0)

    def values(self, out: Any) -> Array:
        return self.arranged(output_values(out, "out", self.problem.out_shape, self.format))

    def lse_values(self, lse: Any) -> Array | None:
        """[groups, rows], or None."""
        if lse is None:
            return None
        if not hasattr(self.problem, "lse_shape"):
            raise ValueError(f"lse is given, but a {self.problem.kind} problem has none")
        values = output_values(lse, "lse", self.problem.lse_shape, FP32)
        if self.statement.marks_empty_rows and self.emulation and self.emulation.lse is not None:
            values = np.where(
                (values == np.inf) & ~np.isfinite(self.emulation.lse), self.emulation.lse, values
            )
        return self._on_grid(self._judged(values), -np.inf)[..., 0]

    @functools.cached_property
    def expected_lse(self) -> Array:
        """[groups, rows]"""
        lse = self._judged(self.emulation.lse) if self.emulation and self.emulation.lse is not None else None
        lse = self.careful.lse if lse is None else lse
        assert lse is not None
        return self._on_grid(lse, -np.inf)[..., 0]

    def _observed(self, values: Array, lse: Array | None) -> Observed:
        wide = (None if x is None else self._judged(x).astype(np.float64) for x in (values, lse))
        return Observed(*wide, self.format, self.parts)  # type: ignore[call-arg,arg-type]

    @functools.cached_property
    def _unrounded(self) -> Array:
        assert self.emulation is not None and self.emulation.unrounded is not None
        values = to_float32(self.emulation.out) if self.statement.rounds_blocks else self.emulation.unrounded
        return self.grid.arrange(values).reshape(-1, self.shape[2])

    def _anchor(self, prediction: Prediction, forms: Sequence[Form], rows: Array) -> Prediction:
        """The kernel and the emulation each have their own float32 errors, but mostly the same roundings."""
        assert self.emulation is not None
        centre, roundings = self._unrounded[rows].astype(np.float64), prediction.roundings
        lse = (
            None if self.emulation.lse is None else self.emulation.lse.reshape(-1, 1)[rows].astype(np.float64)
        )
        nudge = 2 * (1 - roundings) + finite(
            row_sums(prediction.drift**2) / row_sums(finite(prediction.variance))
        )
        if forms:
            stated, stated_lse = self.errors.replay((), rows)
            centre, nudge = centre + finite(prediction.centre - stated), nudge + 1
            lse = None if lse is None else lse + finite(prediction.lse - stated_lse)  # type: ignore[operator]
        flips = np.maximum(flip_share(nudge, np.asarray(roundings)), self.statement.unsteady)
        total = 2 * (1 - roundings) + roundings * np.maximum(flips, 1)
        share, gain, along = (
            (2 * (1 - roundings) + roundings * flips) / total,
            prediction.gain,
            prediction.variance_along,
        )
        return dataclasses.replace(
            prediction,
            centre=centre,
            variance=prediction.variance * total,
            drift=2 * prediction.drift,
            gain=gain._replace(
                sigma=gain.sigma * np.sqrt(total),
                limit=2 * gain.limit,
                drift=gain.drift * np.sqrt(share),
                sample=0.0,
            ),
            share=share,
            replayed=True,
            variance_along=along and (lambda places, unit: along(places, unit) * total[places]),
            tainted=prediction.tainted | np.isnan(prediction.centre) != np.isnan(centre),
            rounding=self.statement.rounding,
            lse=lse,
            lse_limit=None if prediction.lse_limit is None else 2 * prediction.lse_limit,
            lse_rounding=0.0,
        )

    def _account(
        self, predictor: Predictor, observed: Observed, among: Iterable[str], allowed: frozenset[str]
    ) -> _Account:
        taken, examination = search(predictor, observed, self.rows, frozenset(among))
        if not examination.ok:
            return _Account(examination, _names(taken))
        unasked = [one for one in taken if one.form.shortcut not in allowed]
        if not unasked:
            return _Account(examination, _names(taken))
        # An assumed unit may cost anything, but only as far as a replay bears it out.
        costly = [one for one in unasked if one.form not in predictor.statement.unknown]
        cost = (
            self._cost(predictor, observed, [one for one in taken if one not in costly]) if costly else None
        )
        biased = tuple(name for name in _names(costly) if name in TRUNCATIONS)
        if cost is not None and (cost.used.max() > 1 or biased):
            refused = _names(costly) if cost.used.max() > 1 else biased
            return _Account(examination, _names(taken), refused, cost, not all(x.strength for x in costly))
        if doubted := [one for one in unasked if not one.form.exact]:
            examination = Examination(observed, predictor(taken, self.rows, allowed))
        return _Account(examination, _names(taken), () if examination.ok else _names(doubted), cost, True)

    def _cost(self, predictor: Predictor, observed: Observed, allowed: list[Taken]) -> Test:
        seen = Examination(observed, predictor(allowed, self.rows))
        squares, careful = (seen.by_part(row_sums(x)) for x in _squares(seen))
        whole, heads = _root(squares.sum(), careful.sum()), np.sqrt(finite(squares / careful))[self.parts, 0]
        used = np.maximum(whole / constants.MOST_RATIO, heads / constants.MOST_HEAD_RATIO)
        return Test(
            used,
            lambda row: (
                f"{heads[row]:.3g} times a careful kernel's error in {{part}}"
                if used[row] > whole / constants.MOST_RATIO
                else f"{whole:.3g} times a careful kernel's error"
            ),
        )

    @ieee_mode
    def verdict(
        self, out: Any, lse: Any = None, exact: bool = False, allow: frozenset[str] = frozenset()
    ) -> Verdict:
        if exact and self.recipe is None:
            raise ValueError(
                "an exact comparison needs a recipe: there is no single right output without one"
            )
        values, lse_values = self.values(out), self.lse_values(lse)
        different = self._judged(differing(values, self.golden))
        count = int(np.count_nonzero(different))
        verdict = functools.partial(
            Verdict,
            exact=self.recipe is not None and count == 0,
            problem=self.problem.describe(),
            against="the float64 truth"
            if self.recipe is None
            else f"the emulation of {self.recipe} on {self.recipe.target}",
            evidence=self.emulation and self.emulation.evidence,
            elements=different.size,
            differing=count,
        )
        if not len(self.rows):
            return verdict(
                "blind",
                findings=(Finding("elements", 0, "there are none", "proof"),),
                reason="there are no queries",
            )
        if (
            self.emulation is not None
            and self.emulation.evidence in _MUST_MATCH
            and not (allow and count and not exact)
        ):
            return verdict(**self._by_bits(values, lse_values, different))
        observed = self._observed(values, lse_values)
        plain = self._account(self.plain, observed, SHORTCUTS, allow)
        account = plain if self.recipe is None else self._with_recipe(observed, plain, allow)
        findings = self._findings(account)
        if exact:
            findings.insert(0, _bits_finding(count))
        status: Status = "pass" if all(finding.ok for finding in findings) else "fail"
        reason = _refusal(account, findings)
        if status == "pass" and (reason := self._blindness(account.examination, exact)):
            status = "blind"
        failing = (
            different if exact else account.examination.misplaced | (account.examination.element_use > 1)
        )
        accuracy = self._accuracy(observed, account.examination)
        return verdict(
            status,
            findings=tuple(findings),
            mismatches=self._mismatches(observed.values, failing, None if exact else account.examination),
            failing=int(np.count_nonzero(failing)),
            shortcuts=tuple(dict.fromkeys(plain.shortcuts + account.shortcuts)),
            reason=reason,
            departs=status == "fail" and plain.ok and not account.ok,
            measure=lambda: accuracy,
        )

    def _with_recipe(self, observed: Observed, plain: _Account, allow: frozenset[str]) -> _Account:
        account = self._account(self.anchored, observed, allow | self.statement.accepts, allow)
        # The limits are never wider than without the recipe, unless its own output needs that.
        return plain if account.ok and not plain.examination.ok and self._emulation_is_plain else account

    @functools.cached_property
    def _emulation_is_plain(self) -> bool:
        observed = self._observed(
            self.golden, self.expected_lse if self.emulation and self.emulation.lse is not None else None
        )
        return Examination(observed, self.careful).ok

    def _by_bits(self, values: Array, lse: Array | None, different: Array) -> dict[str, Any]:
        """Nothing but the emulation is computed, until the verdict's figures are asked for."""
        findings = [_bits_finding(int(np.count_nonzero(different)))]
        if lse is not None:
            expected = self._judged(self.expected_lse)
            # The logarithm's last bits are not part of what was measured.
            limit = constants.LSE_STEPS * FP32.epsilon * (1 + finite(np.abs(expected)))
            findings.append(self._finding("lse", lse_test(self._judged(lse), expected, limit)))
        if all(finding.ok for finding in findings):
            reason = self._blindness(None, True)
            observed = functools.partial(self._observed, values, None)
            return {
                "status": "blind" if reason else "pass",
                "findings": tuple(findings),
                "reason": reason,
                "measure": ieee_mode(lambda: self._accuracy(observed(), None)),
            }
        seen = self._observed(values, lse)
        plain, accuracy = self._account(self.plain, seen, SHORTCUTS, frozenset()), self._accuracy(seen, None)
        return {
            "status": "fail",
            "findings": (*findings, *(x for x in self._findings(plain) if not x.ok and x.name != "lse")),
            "mismatches": self._mismatches(seen.values, different, None),
            "failing": int(np.count_nonzero(different)),
            "shortcuts": plain.shortcuts,
            "reason": _refusal(plain, self._findings(plain)),
            "departs": plain.ok,
            "measure": lambda: accuracy,
        }

    def _part_name(self, place: int) -> str:
        name, sequences = self.grid.group_name(self.rows[place] // self.shape[1]), self.grid.sequences
        is_packed = self.parts[-1] >= self.shape[0] and sequences is not None
        return (
            f"{name} of sequence {sequences.flat[self.rows[place]]}"
            if is_packed and sequences is not None
            else name
        )

    def _finding(self, name: str, test: Test) -> Finding:
        worst = int(test.used.argmax())
        group, row = divmod(int(self.rows[worst]), self.shape[1])
        detail = test.detail(worst).format(
            row=f"row {row} of {self.grid.group_name(group)}", part=self._part_name(worst)
        )
        return Finding(
            name, float(test.used[worst]), detail, "proof" if name == "non-finite" else "statistical"
        )

    def _findings(self, account: _Account) -> list[Finding]:
        findings = [self._finding(name, test) for name, test in account.examination.tests.items()]
        if account.cost is not None:
            cost = self._finding("shortcuts", account.cost)
            used = math.inf if account.refused and cost.ok and account.examination.ok else cost.used
            findings.append(dataclasses.replace(cost, used=used, basis="fixed"))
        return findings

    def _blindness(self, examination: Examination | None, bits_count: bool) -> str:
        """Which part could be zeros, negated or a little off and still pass; empty if none could."""
        starts = np.flatnonzero(np.diff(self.parts, prepend=-1))
        wrongs = {
            "zeros": 0.0,
            "negated": -1.0,
            f"{constants.BLIND_GAIN:.0%} too large": 1 + constants.BLIND_GAIN,
            f"{constants.BLIND_GAIN:.0%} too small": 1 - constants.BLIND_GAIN,
        }
        if bits_count or examination is None:
            centre, golden = self._unrounded[self.rows], self._judged(self.golden)

            def passing(factor: float) -> Array:
                wrong = _as_output(centre, factor, self.format, self.statement.rounding)
                return ~np.logical_or.reduceat(((wrong != golden) & np.isfinite(golden)).any(axis=1), starts)

        else:
            # A shortcut that the user allows may well cost a tenth, but it must not let zeros through.
            careful = (self.plain if self.recipe is None else self.anchored)([], self.rows)
            if (
                careful is examination.prediction
                and (examination.telling_gains()[1] < constants.BLIND_GAIN).all()
            ):
                return ""

            def passing(factor: float) -> Array:
                prediction = examination.prediction if factor == 0 else careful
                wrong = _as_output(prediction.centre, factor, self.format, prediction.rounding).astype(
                    np.float64
                )
                tests = Examination(Observed(wrong, None, self.format, self.parts), prediction)
                return np.maximum.reduceat(tests.used_by_parts_alone, starts) <= 1

        blind = {name: passing(factor) for name, factor in wrongs.items()}
        if not np.any(list(blind.values())):
            return ""
        truth = self.careful.centre
        is_zero = ~np.logical_or.reduceat(truth.any(axis=1), starts)
        if is_zero.all():
            return "the right output is all zeros, so a kernel that does nothing would pass"
        for name, parts in blind.items():
            if len(found := np.flatnonzero(parts & ~is_zero)):
                rows = self.parts == found[0]
                cause = (
                    "are not finite"
                    if not finite(truth[rows]).any()
                    else f"lie outside the range of {self.format}"
                    if not self.format.min_normal <= np.abs(finite(truth[rows])).max() <= self.format.max
                    else "cancel or underflow on the way, or are too few for so coarse a format"
                )
                others = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
                return f"{self._part_name(starts[found[0]])}{others} would also pass if it were {name}: its values {cause}"
        return ""

    def _accuracy(self, observed: Observed, examination: Examination | None) -> Accuracy:
        """Without an examination the bits decide, and they catch whatever changes one."""
        is_careful = examination is not None and examination.prediction is self.careful
        seen = examination if examination and is_careful else Examination(observed, self.careful)
        squares, careful = (float(x.sum()) for x in _squares(seen))
        size = float(np.sum(seen.centre**2))
        if examination is None:
            rows = np.where(seen.direction.any(axis=1), seen.hidden_gain[:, 0] * 2, np.inf)
            heads = np.minimum.reduceat(rows, seen.starts)
        else:
            rows, heads = examination.telling_gains()
        live_rows = seen.centre.any(axis=1)
        live_heads = np.logical_or.reduceat(live_rows, seen.starts)
        return Accuracy(
            error=math.inf if seen.misplaced.any() else _root(squares, size),
            careful=_root(careful, size),
            ratio=math.inf if seen.misplaced.any() else _root(squares, careful),
            gain_caught=float(heads[live_heads].max()) if live_heads.any() else math.inf,
            row_caught=float(np.sort(rows[live_rows])[live_rows.sum() // 2]) if live_rows.any() else math.inf,
        )

    def _mismatches(
        self, values: Array, failing: Array, examination: Examination | None
    ) -> tuple[Mismatch, ...]:
        shown, worst_first = [], np.flatnonzero(failing)
        if examination is not None:
            used = np.where(examination.misplaced, np.inf, examination.element_use).ravel()[worst_first]
            worst_first = worst_first[np.argsort(-used, kind="stable")]
        for flat in worst_first[:_MISMATCHES_SHOWN]:
            place, column = divmod(int(flat), self.shape[2])
            group, row = divmod(int(self.rows[place]), self.shape[1])
            pair = np.array([values[place, column], self.golden[group, row, column]], np.float32)
            codes = encode(
                pair if self.format.specials != "none" else np.nan_to_num(pair), self.format
            ).tolist()
            is_code = np.isnan(pair[0]) or cast(pair[:1], self.format)[0] == pair[0]
            limit = 0.0 if examination is None else examination.element_limit(place, column)
            index = self.grid.locate(group, row, column)
            shown.append(
                Mismatch(
                    index, float(pair[0]), float(pair[1]), codes[0] if is_code else None, codes[1], limit
                )
            )
        return tuple(shown)


def _names(taken: Iterable[Taken]) -> tuple[str, ...]:
    return tuple(one.form.shortcut for one in taken)


def _root(squares: float, base: float) -> float:
    return math.sqrt(squares / base) if base else math.inf if squares else 0.0


def _squares(seen: Examination) -> tuple[Array, Array]:
    """Each element's squared error, and what is predicted for it."""
    values, prediction = seen.observed.values, seen.prediction
    counted = seen.judged & np.isfinite(values)
    careful = careful_variance(prediction, seen.observed.format)
    return np.where(counted, (values - prediction.centre) ** 2, 0), np.where(counted, careful, 0)


def _as_output(centre: Array, factor: float, format: Format, rounding: KernelRounding) -> Array:
    scaled = np.where(np.isfinite(centre), centre * factor, centre).astype(np.float32)
    return to_float32(round_output(scaled, format, rounding))


def _bits_finding(count: int) -> Finding:
    return Finding("bits", math.inf if count else 0.0, f"{count:,} differ; none may", "proof")


def _refusal(account: _Account, findings: list[Finding]) -> str:
    if not account.refused:
        return ""
    does = ", and ".join(f"{SHORTCUTS[name]} ({name})" for name in account.refused)
    cost = next((f", at {finding.detail}" for finding in findings if finding.name == "shortcuts"), "")
    names = account.refused
    allow = f"allow={names[0] if len(names) == 1 else list(names)!r} or --allow {','.join(names)}"
    if account.unconfirmed:
        return f"the output errs like a kernel that {does}{cost}, but no replay confirms it. If it does, give {allow}"
    return f"the kernel {does}{cost}. To accept that, give {allow}"
