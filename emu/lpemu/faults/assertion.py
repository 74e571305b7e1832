"""The check as an assertion for a test."""

from collections.abc import Iterable
from typing import Any

from lpemu.faults.explain import explain
from lpemu.pipelines.recipes import RecipeLike
from lpemu.verdict.check import check
from lpemu.verdict.shortcuts import allowed_shortcuts
from lpemu.verdict.verdict import Verdict


def assert_ok(
    problem: Any,
    out: Any,
    recipe: RecipeLike | None = None,
    lse: Any = None,
    allow: str | Iterable[str] = (),
    *,
    exact: bool = False,
    criteria: str = "derived",
) -> Verdict:
    """`check`, which raises AssertionError, with the explanation, unless the status is "pass"."""
    __tracebackhide__ = True
    allowed = allowed_shortcuts(allow)
    verdict = check(problem, out, recipe, lse, allowed, exact=exact, criteria=criteria)
    if verdict.ok:
        return verdict
    if verdict.status == "blind":
        raise AssertionError(repr(verdict))
    explanation = explain(problem, out, recipe, lse, allowed)
    explanation.verdict = verdict
    raise AssertionError(repr(explanation))
