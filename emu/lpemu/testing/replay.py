"""The problem in a golden file, ready to be judged. A file holds no code, so an Op's comes from a strategy."""

import os
from typing import Any

from hypothesis import strategies as st

from lpemu.core.problem import Problem
from lpemu.core.registry import kind_of
from lpemu.files.golden import load
from lpemu.judge.check import check
from lpemu.testing.report import Outcome
from lpemu.testing.search import EXAMPLES, search


class OtherReference(ValueError):
    """The strategy gives no reference of the saved name, so the file belongs to another test."""


def saved_problem(golden_file: str | os.PathLike[str], problems: st.SearchStrategy[Any] | None) -> Any:
    golden = load(golden_file)
    kind, name = kind_of(golden.problem), os.path.basename(golden_file)
    if (code := kind.without_code) is None:
        return golden.problem
    if problems is None:
        raise ValueError(f"{name} holds no code; give the strategy that drew it, as in rerun(file, problems)")
    namesakes, found = 0, []

    def try_its_code(drawn: Problem) -> Outcome:
        nonlocal namesakes
        completed = code.completed(golden.problem, drawn) if kind_of(drawn) is kind else None
        namesakes += completed is not None
        is_same = completed is not None and completed.outputs == golden.problem.outputs
        if completed is not None and is_same and check(completed, golden.expected).status != "fail":
            found.append(completed)
        # A case that fails ends the search.
        return Outcome(drawn, "wrong" if found else "exact")

    search("", try_its_code, problems, EXAMPLES, shrink_seconds=0)
    if found:
        return found[0]
    if not namesakes:
        raise OtherReference(
            f"{name} is a case for {golden.problem.describe()}, which this strategy does not draw"
        )
    raise ValueError(
        f"the strategy's reference does not give the output that {name} holds. It has changed since, or it uses "
        "drawn values that are not among its arguments"
    )
