"""One case of a suite, of any kind, and the golden file that it stands for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lpemu.base.kinds import module_for
from lpemu.files.golden import Golden, canonical_json, make_golden
from lpemu.pipelines.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Case:
    """Everything that decides a case's bytes, so that a machine with none of our files can make them."""

    name: str
    recipe: Recipe
    options: dict[str, Any]
    # A digest of the recipe and of any input files.
    fingerprint: str
    # What the files named by the option `inputs` hold.
    inputs: dict[str, Any] | None = None

    @property
    def origin(self) -> str:
        return f"suite case {canonical_json(self.options)} {self.fingerprint}"

    def golden(self) -> Golden:
        with naming(self.name):
            options = self.options if self.inputs is None else self.options | {"inputs": self.inputs}
            problem, recipe = module_for("suites", self.recipe.family).build(options, self.recipe)
            return make_golden(problem, recipe, self.origin)

    def digest_line(self) -> str:
        return f"{self.golden().digest()}  {self.name}"


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@contextmanager
def naming(case: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"case {case}: {error}") from None
