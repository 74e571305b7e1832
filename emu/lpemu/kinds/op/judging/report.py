"""Puts the verdict on an Op together: the sides at its ties, the tests, and if those fail the shortcuts."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lpemu.core.kind import Report
from lpemu.core.prediction import Grid
from lpemu.core.verdict import Accuracy, Finding, Verdict
from lpemu.formats.arrays import Array
from lpemu.judge import constants
from lpemu.judge.accuracy import root_ratio
from lpemu.judge.separate import joined, worst
from lpemu.judge.shortcuts import SHORTCUTS
from lpemu.kinds.op.follow.reference import Reference
from lpemu.kinds.op.follow.values import FLOAT32_NOISE, REACH
from lpemu.kinds.op.judging import figures, samples
from lpemu.kinds.op.judging.found import Found, as_rows, blocks, variance_of
from lpemu.kinds.op.judging.limits import Limits, Spread, Test, margin
from lpemu.kinds.op.judging.loose import NEAR, stray_rows
from lpemu.kinds.op.judging.shortcuts import shown_shortcuts, with_shortcut
from lpemu.kinds.op.judging.ties import Settled, settled

_TRUNCATED = "output-truncated"
_STEPS_SHOWN = 4
# A second rounding changes about a quarter of the elements. This share decides a hint, and no status.
_SPREAD = 1 / 16
# The limits after one sample are too tight. An output near them gets the real ones, so that its margin is true.
_CLEAR_PASS = 1 / constants.WORST_BINADE
_NEAR_A_RUN = f"within {NEAR:.0%} of the truth or of a run that rounds as the reference does"


class _Account(NamedTuple):
    """The tests under some shortcuts."""

    limits: dict[str, Limits]
    tests: dict[str, dict[str, Test]]
    shortcuts: tuple[str, ...] = ()
    is_confirmed: bool = True
    # Whether the output has a replay's pattern, and not only an error that the shortcut's noise could hide.
    has_pattern: bool = True

    @classmethod
    def of(cls, limits: dict[str, Limits], *rest: Any) -> "_Account":
        return cls(limits, {name: x.tests() for name, x in limits.items()}, *rest)

    @property
    def margin(self) -> float:
        return max(map(margin, self.tests.values()))

    @property
    def ok(self) -> bool:
        return self.margin <= 1


def _limits(
    reference: Reference, sides: Settled, found: Mapping[str, Found], is_first_look: bool = False
) -> dict[str, Limits]:
    outputs = {name: sides.trace.outputs[name] for name in found}
    moments = {name: (found[name], as_rows(x.x), variance_of(x)) for name, x in outputs.items()}
    has_jumps = {name: any(source.is_jump for source in x.sources) for name, x in outputs.items()}
    spreads = {
        name: Spread(*moments[name], len(samples.SCALES), has_jumps[name])
        for name, x in outputs.items()
        if x.is_float and samples.rounds_to_16_bits(x)
    }
    samples.sample(reference, sides.plan, sides.trace, spreads, 1 if is_first_look else len(samples.SCALES))
    # Two products in a row may each lose their share, and float32's other errors may be shared by all elements.
    drift = 2 * sides.trace.drift + REACH**2 * FLOAT32_NOISE
    return {name: Limits(*moments[name], spreads.get(name), drift, has_jumps[name]) for name in found}


def _looks_truncated(limits: Limits) -> bool:
    """A truncation lowers every size by half a step, on average."""
    found = limits.found
    if found.format is None or found.format.bits > 16:
        return False
    lowered = (limits.centre.abs() - found.values.abs()) / (
        12 * found.rounding_variance(limits.centre)
    ).sqrt()
    return 1 / 4 < float(lowered.masked_fill(~lowered.isfinite(), math.nan).nanmedian()) < 3 / 4


def _accounts(
    reference: Reference, sides: Settled, careful: _Account, allow: frozenset[str]
) -> Iterator[_Account]:
    """Under the shortcuts that a failing output may show, the likeliest first."""
    bases = [careful]
    if truncating := [
        name for name, x in careful.limits.items() if margin(careful.tests[name]) > 1 and _looks_truncated(x)
    ]:
        found = {name: replace(x.found, truncates=name in truncating) for name, x in careful.limits.items()}
        bases.append(_Account.of(_limits(reference, sides, found), (_TRUNCATED,)))
        yield bases[-1]
    for base in bases:
        failing = base.limits[max(base.tests, key=lambda name: margin(base.tests[name]))]
        for shown in shown_shortcuts(reference, sides.plan, sides.trace, failing, allow):
            limits = {name: with_shortcut(x, shown) for name, x in base.limits.items()}
            yield _Account.of(limits, (*base.shortcuts, shown.name), shown.is_confirmed, shown.strength != 0)


def _cost(careful: _Account, account: _Account, allow: frozenset[str]) -> tuple[list[Finding], str]:
    """What the shortcuts that are not allowed cost, and why they are refused if they are."""
    if not (names := [name for name in account.shortcuts if name not in allow]):
        return [], ""
    ratio = max(root_ratio(*figures.squared_errors(x)[:2]) for x in careful.limits.values() if x.found.format)
    detail = f"{ratio:.3g} times a careful kernel's error"
    is_guess = not account.is_confirmed and names != [_TRUNCATED]
    most = constants.MOST_RATIO if account.has_pattern else constants.MOST_UNCONFIRMED
    used = math.inf if is_guess or _TRUNCATED in names else ratio / most
    does = ", and ".join(f"{SHORTCUTS[name]} ({name})" for name in names) + f", at {detail}"
    how = f"allow={names[0] if len(names) == 1 else names!r}"
    reason = (
        f"the output errs like a kernel that {does}, but no replay confirms it. If it does, give {how}"
        if is_guess or not (account.has_pattern or names == [_TRUNCATED])
        else f"the kernel {does}. To accept that, give {how}"
    )
    return [Finding("shortcuts", used, detail, "fixed")], reason if used > 1 else ""


def _listed(labels: list[str], count: int = 0) -> str:
    count = count or len(labels)
    more = f", and {count - _STEPS_SHOWN:,} more" if count > _STEPS_SHOWN else ""
    return ", ".join(labels[:_STEPS_SHOWN]) + more


def _remarks(sides: Settled, fails: bool) -> Iterator[Finding]:
    """What sets the limits and what is left out, as findings that use none of the limits."""
    sources = sorted(frozenset().union(*(value.sources for value in sides.trace.outputs.values())))
    if narrow := [source.label for source in sources if not source.is_jump]:
        detail = f"the limits are wide because the reference holds these in 16 bits: {_listed(narrow)}"
        yield Finding("16-bit steps", 0, detail, "fixed")
    if unjudged := sides.trace.unjudged:
        detail = f"the reference also writes to {_listed(unjudged)}; return that too, to have it judged"
        yield Finding("not judged", 0, detail, "fixed")
    if sides.others:
        taken = _listed([f"{count:,} of {label}" for label, count in sides.others.items()])
        yield Finding("ties", 0, f"judged on the other side at {taken}", "proof")
    if noisy := [source.label for source in sources if source.is_jump]:
        detail = f"too many to try, so they widen the limits as noise: {_listed(noisy)}"
        yield Finding("ties", 0, detail, "statistical")
    if sides.unfinished and fails:
        detail = f"not all could be tried, so a right kernel may fail: {_listed(sides.unfinished)}"
        yield Finding("ties", 0, detail, "statistical")


def _verdict(
    problem: str, careful: Limits, limits: Limits, tests: dict[str, Test], may_pass: bool
) -> Verdict:
    found, findings = limits.found, []
    for name, test in tests.items():
        at = int(test.used.argmax())
        row = figures.row_name(found, at) if len(test.used) == len(found.values) > at else ""
        basis = "proof" if name == "non-finite" or found.format is None else "statistical"
        findings.append(Finding(name, float(test.used.max()), test.detail(at).format(row=row), basis))
    passes = all(finding.ok for finding in findings)
    reason = figures.blindness(limits) if passes and may_pass else ""
    mismatches, failing = ((), 0) if passes else figures.mismatches(limits)
    return Verdict(
        status="blind" if reason else "pass" if passes else "fail",
        exact=False,
        problem=problem,
        against="the reference in float64",
        evidence=None,
        elements=found.values.numel(),
        differing=found.differing(careful.centre),
        findings=tuple(findings),
        mismatches=mismatches,
        failing=failing,
        reason=reason,
        measure=functools.partial(figures.accuracy, careful, limits, not findings[0].ok)
        if found.format
        else None,
    )


def _rows_of(found: Found, rows: list[int]) -> str:
    return (
        f"{_listed([figures.row_name(found, row) for row in rows[:_STEPS_SHOWN]], len(rows))} of {found.name}"
    )


def _loose_in(found: Found, rows: list[int]) -> str:
    return f"rounding alone could move values by their whole size in {_rows_of(found, rows)}"


def _with_loose_rows(verdict: Verdict, reference: Reference, sides: Settled, careful: Limits) -> Verdict:
    """No pass may rest on limits that would let a plainly wrong row through."""
    if not verdict.ok or (careful.loose is None and not careful.has_jumps):
        return verdict
    if not (rows := stray_rows(reference, sides.plan, sides.trace, careful.found, careful.loose)):
        return verdict
    reason = (
        f"so many ties meet in {_rows_of(careful.found, rows)} that they could hide a fault. The output there is "
        f"not {_NEAR_A_RUN}, so it may be wrong. To judge it, check the steps before and after the jump apart"
        if careful.has_jumps
        else f"{_loose_in(careful.found, rows)}, as under a mask that hides a whole row or where values cancel. "
        f"The output there is not {_NEAR_A_RUN}, so it may be wrong"
    )
    return replace(verdict, status="blind", reason=reason)


def _loose_remarks(careful: _Account) -> Iterator[Finding]:
    for limits in careful.limits.values():
        if limits.loose is not None:
            where = _loose_in(limits.found, limits.loose.elements.any(1).nonzero()[:, 0].tolist())
            detail = f"{where}; those must lie {_NEAR_A_RUN}, and the figures leave them out"
            yield Finding("loose rows", 0, detail, "fixed")


def _missing_cast(verdict: Verdict, limits: Limits) -> Iterator[Finding]:
    """Further roundings put many elements a step off, as often up as down."""
    format = limits.found.format
    if format is None or format.bits != 16 or verdict.failing <= _SPREAD * verdict.elements:
        return
    relative = limits.found.values / limits.centre - 1
    is_even = abs(float(relative.nan_to_num(0, 0, 0).sign().mean())) < _SPREAD
    if is_even and verdict.ratio < constants.MOST_UNCONFIRMED:
        detail = (
            f"the error is that of a rounding or two more. If the kernel rounds to {format} on the way, "
            "put the same cast in the reference"
        )
        yield Finding("hint", 0, detail, "fixed")


def _sampled_accuracy(reference: Reference, sides: Settled, found: Found) -> Accuracy:
    (limits,) = _limits(reference, sides, {found.name: found}).values()
    reference.inputs.free_memory()
    return figures.accuracy(limits, limits, False)


def report(reference: Reference, problem: str, outputs: Mapping[str, Any], allow: frozenset[str]) -> Report:
    found = {name: Found.of(name, x, reference.careful.outputs[name]) for name, x in outputs.items()}
    found = {name: x for name, x in found.items() if x.values.numel()}
    if not found:
        raise ValueError("the reference's outputs have no elements, so there is nothing to judge")
    sides = settled(reference, found)
    careful = _Account.of(_limits(reference, sides, found, is_first_look=True))
    is_first_look = any(x.spread for x in careful.limits.values())
    is_clear = careful.margin <= _CLEAR_PASS
    if is_first_look and not (is_clear and all(map(figures.is_far_from_blind, careful.limits.values()))):
        del careful
        careful, is_first_look = _Account.of(_limits(reference, sides, found)), False
    account = careful
    if not careful.ok:
        account = next((x for x in _accounts(reference, sides, careful, allow) if x.ok), careful)
    cost, refusal = _cost(careful, account, allow)
    verdicts = {
        name: _verdict(problem, careful.limits[name], account.limits[name], account.tests[name], not refusal)
        for name in found
    }
    verdicts = {
        name: _with_loose_rows(x, reference, sides, careful.limits[name]) for name, x in verdicts.items()
    }
    name = worst(verdicts)
    verdict = joined(verdicts) if len(verdicts) > 1 else verdicts[name]
    if refusal:
        verdict = replace(verdict, status="fail", reason=refusal)
    elif verdict.ok and not any(
        block.any() for x in careful.limits.values() for (block,) in blocks(x.centre)
    ):
        reason = "the right output is all zeros, so a kernel that does nothing would pass"
        verdict = replace(verdict, status="blind", reason=reason)
    if is_first_look and found[name].format is not None:
        # What the case catches must hold under the widest limits.
        verdict = replace(
            verdict, measure=functools.partial(_sampled_accuracy, reference, sides, found[name])
        )
    findings = (
        *verdict.findings,
        *cost,
        *_missing_cast(verdicts[name], careful.limits[name]),
        *_loose_remarks(careful),
        *_remarks(sides, verdict.status == "fail"),
    )
    verdict = replace(verdict, findings=findings, shortcuts=account.shortcuts)

    def errors() -> tuple[Grid, Array, list[str]]:
        limits = careful.limits[name]
        notes = figures.pattern(limits) if verdict.status == "fail" and not refusal else []
        return *figures.errors_on_grid(limits, verdicts[name].failing > 0), notes

    return Report(verdict, errors)
