"""Explains a wrong output of an exact kind: a fault fits if it is wrong in the same places, with the same bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lpemu.core.compute import truth
from lpemu.core.fault import AnswerTo
from lpemu.core.kind import Comparison, Exact
from lpemu.core.prediction import Grid
from lpemu.core.problem import Problem
from lpemu.core.result import Result
from lpemu.core.verdict import Verdict
from lpemu.judge.faults.catalogue import faults_for
from lpemu.judge.faults.explanation import Explanation, Suspect
from lpemu.judge.faults.shape import error_shape

_CLEAR_SHARE = 0.9


def explain_exact(
    problem: Problem, judging: Exact[Any], outputs: Mapping[str, Any], verdict: Verdict
) -> Explanation:
    seen, fits = judging.compare(problem, outputs), []
    correct = judging.nearest(problem, outputs) if judging.nearest else truth(problem)

    def share(result: Result) -> float:
        if isinstance(result, AnswerTo) and not any(
            x.wrong.any() for x in judging.compare(result.problem, outputs).values()
        ):
            return 1.0
        return _share(seen, judging.compare(problem, result.outputs))

    for fault in faults_for(problem.kind).values() if verdict.status == "fail" else ():
        forms = fault.forms(problem, None, correct)
        shares = {form: share(result) for form, result in forms}
        if shares and max(shares.values()) >= _CLEAR_SHARE:
            form = max(shares, key=shares.__getitem__)
            fits.append((shares[form], fault, form))
    best = [fit for fit in fits if fit[0] == max(other[0] for other in fits)]
    suspects = [
        Suspect(
            fault.name, fault.description, form, part, tuple(x.name for _, x, _ in best if x is not fault)
        )
        for part, fault, form in best
    ]
    name = next((name for name, x in seen.items() if x.wrong.any()), next(iter(seen)))
    errors = seen[name].wrong.reshape(1, -1, seen[name].wrong.shape[-1]).astype(np.float32)
    grid = Grid(lambda array: array, lambda _, row, column: (row, column), "output", lambda _: name)
    return Explanation(suspects, verdict, error_shape(grid, errors, 0), errors)


def _share(seen: Mapping[str, Comparison], replay: Mapping[str, Comparison]) -> float:
    """In the output that fits worst, so that many codes cannot outvote a few scales."""
    shares = [
        np.mean((x.wrong & replay[name].wrong & (x.found == replay[name].found))[places])
        for name, x in seen.items()
        if (places := x.wrong | replay[name].wrong).any()
    ]
    return float(min(shares, default=0))
