"""Which faults a case can catch, and what to change to catch the others."""

from typing import Any, NamedTuple

from lpemu.base import progress
from lpemu.faults.catalogue import faults_for
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.recipes import RecipeLike
from lpemu.verdict.judge import Judge
from lpemu.verdict.outputs import same_bits


class Coverage(NamedTuple):
    fault: str
    # "caught", "caught with LSE", "too small", "no effect" or "cannot occur".
    outcome: str
    # What the case would need; empty if the output alone catches the fault.
    advice: str

    @property
    def caught(self) -> bool:
        return self.outcome.startswith("caught")


@ieee_mode
def coverage(problem: Any, recipe: RecipeLike) -> list[Coverage]:
    """Inject each fault of the catalogue, in its first form that changes a bit, and judge the result."""
    if recipe is None:
        raise TypeError("coverage needs a recipe to inject the faults into")
    judge, faults, rows = Judge(problem, recipe), faults_for(problem.kind), []
    assert judge.emulation is not None
    for done, fault in enumerate(faults.values(), 1):
        progress.advance("replaying faults", done - 1, len(faults))
        outcome = "cannot occur"
        for _, result in fault.forms(problem, judge.recipe, judge.emulation):
            if same_bits(result, judge.emulation):
                outcome = "no effect"
                continue
            outcome = "too small"
            if judge.rejects(result.out):
                outcome = "caught"
            elif result.lse is not None and judge.rejects(result.out, result.lse):
                outcome = "caught with LSE"
            break
        rows.append(Coverage(fault.name, outcome, "" if outcome == "caught" else fault.needs))
    progress.advance("replaying faults", len(faults), len(faults))
    return rows
