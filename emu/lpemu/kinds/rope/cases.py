"""A generated RoPE case from keywords."""

import inspect
from collections.abc import Mapping
from typing import Any

from lpemu.core.kind import Cases
from lpemu.core.recipe import Recipe
from lpemu.kinds.rope.generate import random_rope, with_tables
from lpemu.kinds.rope.problem import Rope

_PARAMETERS = (
    x for function in (random_rope, with_tables) for x in inspect.signature(function).parameters.values()
)
KEYWORDS = ("seed", *(x.name for x in _PARAMETERS if x.kind == x.KEYWORD_ONLY))


def build(options: Mapping[str, Any], recipe: Recipe) -> tuple[Rope, Recipe]:
    return random_rope(**options), recipe


CASES = Cases(KEYWORDS, build)
