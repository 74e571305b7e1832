"""The entry points for judging a kernel's output."""

from collections.abc import Iterable
from typing import Any

from lpemu.base.kinds import module_for
from lpemu.formats.devices import device_of
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.recipes import RecipeLike
from lpemu.verdict.ck_criteria import judge_as_ck
from lpemu.verdict.judge import Judge
from lpemu.verdict.shortcuts import allowed_shortcuts
from lpemu.verdict.verdict import Verdict


@ieee_mode
def check(
    problem: Any,
    out: Any,
    recipe: RecipeLike | None = None,
    lse: Any = None,
    allow: str | Iterable[str] = (),
    *,
    exact: bool = False,
    criteria: str = "derived",
) -> Verdict:
    """Judge `out`, and `lse` if given, against the error that a careful kernel would have on these inputs.

    A shortcut that the output shows passes up to 4 times that error, and at any cost if `allow` names it.
    With a recipe the reference is its emulation; where that is measured, or with `exact`, the bits must match.
    A case in which some head could be zeros, negated or 10% off and still pass is "blind".

    `criteria` may instead name one of Composable Kernel's checks, "ck" or "ck-legacy", to compare with.
    """
    allowed = allowed_shortcuts(allow)
    if getattr(problem, "kind", None) == "tile":
        refuse_unused("a tile transfer", recipe=recipe, lse=lse, allow=allowed or None)
        refuse_unused("a tile transfer", criteria=None if criteria == "derived" else criteria)
        verdict: Verdict = module_for("verdict", "tile").judge(problem, out)
        return verdict
    if criteria != "derived":
        refuse_unused(f"criteria={criteria!r}", recipe=recipe, exact=exact or None, allow=allowed or None)
        return judge_as_ck(problem, out, lse, criteria)
    return Judge(problem, recipe, device_of(out)).verdict(out, lse, exact, allowed)


def refuse_unused(what: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} is given, but the check of {what} has no use for it; leave it out")
