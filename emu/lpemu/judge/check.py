"""The entry point for judging a kernel's outputs."""

from collections.abc import Iterable
from typing import Any

from lpemu.base.checks import switch, unknown
from lpemu.base.terminal_progress import shown
from lpemu.core.kind import Exact, Followed, Separate
from lpemu.core.outputs import named_outputs
from lpemu.core.problem import Problem
from lpemu.core.recipes import RecipeLike
from lpemu.core.registry import kind_of
from lpemu.core.verdict import Verdict
from lpemu.formats.devices import device_of
from lpemu.judge.exact import exact_verdict
from lpemu.judge.sample import Sample
from lpemu.judge.separate import joined, judges_for
from lpemu.judge.shortcuts import allowed_shortcuts
from lpemu.judge.statistical import Judge
from lpemu.native.float_mode import ieee_mode


@shown("judging the output")
@ieee_mode
def check(
    problem: Problem,
    out: Any,
    recipe: RecipeLike | None = None,
    lse: Any = None,
    allow: str | Iterable[str] = (),
    *,
    exact: bool = False,
    criteria: str = "derived",
    rows: Sample | None = None,
) -> Verdict:
    """Judge `out`, and `lse` if given, against the error that a careful kernel would have on these inputs.

    Several outputs are given as a tuple, or as a dict by name.
    A shortcut that the output shows passes up to 4 times that error, and at any cost if `allow` names it.
    With a recipe the reference is its emulation; where that is measured, or with `exact`, the bits must match.
    A case in which some head could be zeros, negated or 10% off and still pass is "blind".

    `criteria` may instead name one of Composable Kernel's checks, "ck" or "ck-legacy", to compare with.
    `rows` judges only a sample: so many rows of each head, sequence and matrix, or those that it lists.
    """
    kind, allowed = kind_of(problem), allowed_shortcuts(allow)
    outputs, exact = named_outputs(problem, out, lse=lse), switch("exact", exact)
    if criteria != "derived":
        if not isinstance(criteria, str) or criteria not in kind.criteria():
            raise unknown(f"criteria for {kind.name}", criteria, ["derived", *kind.criteria()])
        _refuse_unused(
            f"criteria={criteria!r}", recipe=recipe, exact=exact or None, allow=allowed or None, rows=rows
        )
        return kind.criteria()[criteria](problem, outputs)
    if isinstance(kind.judging, Exact):
        _refuse_unused(f"a {kind.name} problem", recipe=recipe, allow=allowed or None, rows=rows)
        return exact_verdict(problem, kind.judging, outputs, exact)
    if isinstance(kind.judging, Followed):
        _refuse_unused(f"an {kind.name} problem", recipe=recipe, exact=exact or None, rows=rows)
        return kind.judging.report(problem, outputs, allowed).verdict
    if isinstance(kind.judging, Separate):
        _refuse_unused(f"an {kind.name} problem", recipe=recipe, exact=exact or None, rows=rows)
        judges = judges_for(problem, kind.judging, outputs)
        return joined({name: judge.verdict(outputs, allow=allowed) for name, judge in judges.items()})
    device = device_of(next(iter(outputs.values())))
    return Judge(problem, recipe, device, sample=rows).verdict(outputs, exact, allowed)


def _refuse_unused(what: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} is given, but the check of {what} has no use for it; leave it out")
