"""What the rest of lpemu knows of any problem."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

from lpemu.formats.record import Format


class Output(NamedTuple):
    shape: tuple[int, ...]
    # None for bits that are only moved.
    number_format: Format | None
    # Whether a kernel may leave it out.
    optional: bool = False
    # Other names that it goes by in users' files.
    aliases: tuple[str, ...] = ()
    # Whether an int32 array holds its values, and not their codes.
    is_whole: bool = False
    # Whether a kernel may give it in 16 bits, and is then judged in that format.
    may_be_narrower: bool = False

    @property
    def format(self) -> Format:
        assert self.number_format is not None
        return self.number_format


class Problem(Protocol):
    """A frozen dataclass that keeps its own copies of its tensors. A golden file stores its fields."""

    kind: ClassVar[str]

    @property
    def outputs(self) -> Mapping[str, Output]:
        """What a kernel gives, by name. The first is the main output."""

    def describe(self) -> str:
        """One line for reports."""


def main_output(problem: Problem) -> Output:
    return next(iter(problem.outputs.values()))
