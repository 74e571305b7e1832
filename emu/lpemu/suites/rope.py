"""A generated RoPE case from keywords."""

import inspect
from collections.abc import Mapping
from typing import Any

from lpemu.pipelines.recipe import Recipe
from lpemu.problems.generate_rope import random_rope, with_tables
from lpemu.problems.rope import Rope

_PARAMETERS = (
    x for function in (random_rope, with_tables) for x in inspect.signature(function).parameters.values()
)
KEYWORDS = ("seed", *(x.name for x in _PARAMETERS if x.kind == x.KEYWORD_ONLY))


def build(options: Mapping[str, Any], recipe: Recipe) -> tuple[Rope, Recipe]:
    return random_rope(**options), recipe
