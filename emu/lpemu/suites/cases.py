"""One case of a suite, of any kind, and the golden file that it stands for."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lpemu.base.kinds import module_for
from lpemu.files.golden import Golden, canonical_json, make_golden
from lpemu.pipelines.recipe import Recipe
from lpemu.problems.generate_rope import with_tables
from lpemu.suites import attention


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
            if self.recipe.family != "attention":
                return make_golden(_generator(self.recipe.family)(**self.options), self.recipe, self.origin)
            options = self.options if self.inputs is None else self.options | {"inputs": self.inputs}
            problem, recipe = attention.build(options, self.recipe)
            return make_golden(problem, recipe, self.origin)


def keywords(kind: str) -> tuple[str, ...]:
    """The options that a case of this kind takes."""
    if kind == "attention":
        return attention.KEYWORDS
    # RoPE's generator hands its other keywords to the function that makes its tables.
    functions = [_generator(kind), *([with_tables] if kind == "rope" else [])]
    parameters = (x for function in functions for x in inspect.signature(function).parameters.values())
    return ("seed", *(x.name for x in parameters if x.kind == x.KEYWORD_ONLY))


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@contextmanager
def naming(case: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"case {case}: {error}") from None


def _generator(kind: str) -> Any:
    return getattr(module_for("problems", f"generate_{kind}"), f"random_{kind}")
