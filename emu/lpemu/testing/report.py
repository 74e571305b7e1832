"""What became of one case, and of a whole fuzz run."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lpemu.core.verdict import Status
from lpemu.formats.arrays import Array

# The ways to fail are an output beyond the limits, other bits alone, and no output.
FAILURES = ("wrong", "bits", "crash", "hang", "error")


@dataclass(frozen=True, eq=False)
class Outcome:
    problem: Any
    kind: Literal["exact", "close", "blind", "unsupported", "wrong", "bits", "crash", "hang", "error"]
    text: str = ""
    # The kernel's, where they fail.
    outputs: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Failure:
    """The first case that failed, and the smallest that fails in the same way."""

    first: Outcome
    smallest: Outcome
    # The names of `explain`'s suspects, likeliest first.
    suspects: tuple[str, ...] = ()
    explanation: str = ""
    # Where in the first case's output the error lies.
    shape: str = ""
    golden_file: Path | None = None
    output_file: Path | None = None
    # Why there is no golden file.
    unsaved: str = ""
    replay: str = ""

    @property
    def problem(self) -> Any:
        return self.smallest.problem

    def __str__(self) -> str:
        parts = {
            "first case": self.first.problem.describe(),
            "its error": self.shape,
            "shrunk to": self.smallest is not self.first and self.problem.describe(),
            "result": self.smallest.text,
            "suspects": self.explanation,
            "golden file": self.golden_file,
            "its output": self.output_file,
            "not saved": self.unsaved,
            "replay": self.replay,
        }
        return "\n".join(
            f"{label:<13}{part}".replace("\n", "\n" + " " * 13) for label, part in parts.items() if part
        )


@dataclass(frozen=True, eq=False)
class Report:
    """`counts` holds the kinds of the cases up to the first failure. Shrinking is not counted."""

    name: str
    counts: Counter[str]
    seconds: float
    failure: Failure | None = None
    last_refusal: str = ""

    @property
    def examples(self) -> int:
        return self.counts.total()

    @property
    def status(self) -> Status:
        """A run is blind if most of its cases were blind or unsupported."""
        if self.failure is not None:
            return "fail"
        return (
            "pass" if 2 * (self.counts["exact"] + self.counts["close"]) >= max(self.examples, 1) else "blind"
        )

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def summary(self) -> str:
        if self.failure is not None:
            suspect = f"; suspect {self.failure.suspects[0]}" if self.failure.suspects else ""
            return f"FAIL at case {self.examples}{suspect}"
        words = {
            "exact": "bit for bit",
            "close": "within the limits",
            "blind": "blind",
            "unsupported": "unsupported",
        }
        parts = ", ".join(f"{self.counts[kind]} {word}" for kind, word in words.items() if self.counts[kind])
        cases = f"{self.examples} case{'s' * (self.examples != 1)}"
        return f"{self.status.upper()}: {cases} in {self.seconds:.1f} s: {parts}"

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.summary}"]
        if self.failure is not None:
            lines.append(str(self.failure))
        elif self.status == "blind":
            lines.append(
                "Most cases prove nothing: they were declined, or cannot tell a right output from zeros. "
                "Change the limits or the strategy."
            )
            lines += [f"The last refusal: {self.last_refusal}"] if self.last_refusal else []
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        plain = {
            "kernel": self.name,
            "status": self.status,
            "examples": self.examples,
            "seconds": self.seconds,
        }
        found = self.failure
        failure = found and {
            "kind": found.smallest.kind,
            "first": found.first.problem.describe(),
            "smallest": found.problem.describe(),
            "message": found.smallest.text,
            "suspects": list(found.suspects),
            "golden_file": found.golden_file and str(found.golden_file),
            "output_file": found.output_file and str(found.output_file),
            "replay": found.replay,
        }
        return plain | {"counts": dict(self.counts), "failure": failure}
