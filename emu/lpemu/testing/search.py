"""The loop behind every fuzz run: Hypothesis draws cases until one fails, and then shrinks it."""

import contextlib
import hashlib
import pickle
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from lpemu.base import progress
from lpemu.base.checks import whole_number
from lpemu.core.problem import Problem
from lpemu.testing.report import FAILURES, Failure, Outcome, Report

EXAMPLES = 100
SHRINK_SECONDS = 60.0

# A long Hypothesis run spends much of itself on near copies of earlier cases, which for whole problems made the
# wait for a fault up to three times as long. So each case is a run of its own: the simplest case, and one draw.
_ONE_DRAW = hypothesis.settings(
    max_examples=2,
    phases=(Phase.generate, Phase.shrink),
    database=None,
    deadline=None,
    derandomize=False,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)
# A draw that repeats an earlier case is not counted.
_DRAWS_PER_EXAMPLE = 10


class _Failing(Exception):
    """Tells Hypothesis that a case fails."""


class _Stop(BaseException):
    """Leaves Hypothesis at once. It would shrink an Exception."""


def fingerprint(problem: Problem) -> str:
    return hashlib.sha256(pickle.dumps(getattr(problem, "identity", problem))).hexdigest()


class _Search:
    def __init__(self, judge: Callable[[Any], Outcome], examples: int, shrink_seconds: float) -> None:
        self.judge, self.examples, self.shrink_seconds = judge, examples, shrink_seconds
        self.counts = Counter[str]()
        self.failure: Failure | None = None
        self.refusal = ""
        self.error: Exception | None = None
        self._deadline = float("inf")
        # A case is run once. So Hypothesis's repeats cost nothing, and a kernel with a race cannot confuse it.
        self._seen: dict[str, Outcome | None] = {}

    def visit(self, problem: Problem) -> None:
        key = fingerprint(problem)
        if key not in self._seen:
            self._seen[key] = self._failure_of(problem)
        outcome = self._seen[key]
        if outcome is not None:
            self.failure = Failure(self.failure.first if self.failure else outcome, outcome)
        if time.monotonic() >= self._deadline or (
            self.failure is None and self.counts.total() >= self.examples
        ):
            raise _Stop
        if outcome is not None:
            raise _Failing

    def _failure_of(self, problem: Problem) -> Outcome | None:
        try:
            outcome = self.judge(problem)
        except Exception as error:
            # The judge could not do its work, which is no finding about the kernel.
            if self.failure is not None and isinstance(error, ValueError):
                return None
            self.error = error
            raise _Stop from None
        if self.failure is not None:
            # A gross error must not shrink into one of a last bit, which `explain` could not name.
            wanted = self.failure.smallest.kind
            return outcome if outcome.kind == wanted or (wanted, outcome.kind) == ("bits", "wrong") else None
        self.counts[outcome.kind] += 1
        self.refusal = outcome.text if outcome.kind == "unsupported" else self.refusal
        failed = outcome.kind in FAILURES
        progress.advance("fuzzing", self.examples if failed else self.counts.total(), self.examples)
        if failed and self.shrink_seconds:
            progress.note(f"case {self.counts.total()} failed; shrinking it")
        self._deadline = time.monotonic() + self.shrink_seconds if failed else self._deadline
        return outcome if failed else None


def search(
    name: str,
    judge: Callable[[Any], Outcome],
    problems: st.SearchStrategy[Any],
    examples: int = EXAMPLES,
    seed: int = 0,
    shrink_seconds: float = SHRINK_SECONDS,
) -> Report:
    """Judge `examples` different cases, or fewer if the strategy keeps repeating itself."""
    if not isinstance(problems, st.SearchStrategy):
        raise TypeError(
            f"problems must be a strategy such as attention_problems(), not {type(problems).__name__}"
        )
    if not shrink_seconds >= 0:
        raise ValueError(f"shrink_seconds must be 0 or more, not {shrink_seconds}")
    state, start = _Search(judge, whole_number("examples", examples, 1), shrink_seconds), time.monotonic()
    first_seed = whole_number("seed", seed, 0, 2**63 - 1) << 64

    # Hypothesis makes a run's second case differ from the simplest in its very first choice. That must be a
    # choice with no meaning, or the strategy's first option would never come up again.
    @_ONE_DRAW
    @hypothesis.given(st.tuples(st.booleans(), problems))
    def visit(drawn: tuple[bool, Any]) -> None:
        state.visit(drawn[1])

    with contextlib.suppress(_Failing, _Stop):
        for draw in range(_DRAWS_PER_EXAMPLE * examples):
            hypothesis.seed(first_seed + draw)(visit)()
    if state.error is not None:
        raise state.error
    progress.advance("fuzzing", examples, examples)
    return Report(name, state.counts, time.monotonic() - start, state.failure, state.refusal)
