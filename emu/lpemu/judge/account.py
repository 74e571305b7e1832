"""Decides whether the shortcuts that an output shows may pass."""

import dataclasses
import math
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.core.verdict import Finding
from lpemu.formats.arrays import Array
from lpemu.judge import constants
from lpemu.judge.accuracy import root_ratio
from lpemu.judge.elements import Elements
from lpemu.judge.examiner import Examiner
from lpemu.judge.layout import Layout
from lpemu.judge.likelihood import fitted_strength
from lpemu.judge.noise import careful_variance, finite, row_sums
from lpemu.judge.predictor import Taken, exact_forms
from lpemu.judge.search import search
from lpemu.judge.shortcuts import SHORTCUTS, TRUNCATIONS
from lpemu.judge.statistics import Examination, Test


class Account(NamedTuple):
    """The tests under the shortcuts that an output shows, and those among them that need the user's leave."""

    examination: Examination
    shortcuts: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()
    # What the shortcuts that were not allowed cost, as a share of what passes unasked.
    cost: Test | None = None
    # Whether the output errs like the refused ones, but not as their replay does.
    unconfirmed: bool = False
    # What the examiner was asked for.
    taken: Sequence[Taken] = ()
    trusted: Container[str] = ()

    @property
    def ok(self) -> bool:
        return self.examination.ok and not self.refused

    def findings(self, layout: Layout, summary_name: str) -> list[Finding]:
        findings = [
            layout.finding(
                summary_name if name == "summary" else name,
                test,
                "proof" if name == "non-finite" else "statistical",
            )
            for name, test in self.examination.tests.items()
        ]
        if self.cost is not None:
            cost = layout.finding("shortcuts", self.cost, "fixed")
            is_biased = self.refused and cost.ok and self.examination.ok
            findings.append(dataclasses.replace(cost, used=math.inf) if is_biased else cost)
        return findings

    def refusal(self, layout: Layout) -> str:
        """The refused shortcuts, their cost, and how to accept them."""
        if not (names := self.refused):
            return ""
        does = ", and ".join(f"{SHORTCUTS[name]} ({name})" for name in names)
        does += "" if self.cost is None else f", at {layout.finding('', self.cost).detail}"
        allow = f"allow={names[0] if len(names) == 1 else list(names)!r} or --allow {','.join(names)}"
        if self.unconfirmed:
            return f"the output errs like a kernel that {does}, but no replay confirms it. If it does, give {allow}"
        return f"the kernel {does}. To accept that, give {allow}"


def account_for(examiner: Examiner, among: Container[str], allowed: Collection[str]) -> Account:
    """Where several shortcuts can explain an output, the one that the user allows is believed."""
    account = _likeliest_account(examiner, among, allowed)
    if not account.ok and allowed and not set(account.shortcuts) <= set(allowed):
        stated = _likeliest_account(examiner, allowed, allowed)
        return stated if stated.ok else account
    return account


def _likeliest_account(examiner: Examiner, among: Container[str], allowed: Container[str]) -> Account:
    taken, examination = search(examiner, among, allowed)
    found = Account(examination, _names(taken), taken=taken, trusted=SHORTCUTS)
    unasked = [one for one in taken if one.form.shortcut not in allowed]
    if not (examination.ok and unasked):
        return found

    def without(some: list[Taken]) -> Examination:
        return examiner([one for one in taken if one not in some])

    # An assumed unit may cost anything, but only as far as a replay bears it out.
    costly, cost = [one for one in unasked if one.form not in examiner.predictor.statement.unknown], None
    if costly:
        cost = _cost(bare := without(costly), constants.MOST_RATIO, constants.MOST_HEAD_RATIO)
        if refused := [one for one in costly if cost.used.max() > 1 or one.form.shortcut in TRUNCATIONS]:
            is_guess = not all(one.strength for one in refused)
            return found._replace(refused=_names(refused), cost=cost, unconfirmed=is_guess)
        # A fault may have the size of any shortcut's error. Only the replay's pattern tells them apart.
        most = constants.MOST_UNCONFIRMED
        if (is_dear := _cost(bare, most, most).used > 1).any():
            guessed = [x for x in costly if not _has_pattern(examiner, taken, x, examiner.enough_of(is_dear))]
            if guessed and (rest := _cost(without(guessed), most, most)).used.max() > 1:
                return found._replace(refused=_names(guessed), cost=rest, unconfirmed=True)
    if doubted := [one for one in unasked if not one.form.exact]:
        found = found._replace(examination=examiner(taken, allowed), trusted=allowed)
    return found._replace(
        refused=() if found.examination.ok else _names(doubted), cost=cost, unconfirmed=True
    )


def _has_pattern(examiner: Examiner, taken: list[Taken], one: Taken, places: Array) -> bool:
    """Whether the elements in these places follow the replay, apart from each row's gain."""
    predictor, others = examiner.predictor, [x for x in taken if x != one]
    without = Elements(examiner.observed.rows(places), predictor(others, places).on_host(), len(places))
    shift = predictor.shifts(exact_forms(others), one.form, places)[0]
    pattern, error = (x - row_sums(without.direction, x) * without.row for x in (shift, without.error))
    careful = careful_variance(without.prediction, without.observed.format)
    return fitted_strength(*(x.reshape(-1, 1) for x in (pattern, error, careful))) >= 1 / 2


def _cost(without: Examination, most: float, most_in_head: float) -> Test:
    squares, careful = (without.by_part(without.rows[name]) for name in ("squared_error", "careful"))
    whole, heads = (
        root_ratio(squares.sum(), careful.sum()),
        without.to_rows(np.sqrt(finite(squares / careful))),
    )
    used = np.maximum(whole / most, heads / most_in_head)
    return Test(
        used,
        lambda row: (
            f"{heads[row]:.3g} times a careful kernel's error in {{part}}"
            if used[row] > whole / most
            else f"{whole:.3g} times a careful kernel's error"
        ),
    )


def _names(taken: Iterable[Taken]) -> tuple[str, ...]:
    return tuple(one.form.shortcut for one in taken)
