"""A recipe to replay faults with when the kernel's own is unknown."""

from lpemu.pipelines.attention.library import RECIPES
from lpemu.pipelines.attention.plan import make_plan
from lpemu.pipelines.attention.recipe import AttentionRecipe
from lpemu.problems.attention import Attention
from lpemu.verdict.attention.expectation import PLAIN_RECIPE


def stand_in_recipe(problem: Attention) -> AttentionRecipe | None:
    """The first that accepts the problem, if any does."""
    any_v_descale = PLAIN_RECIPE.replace(v_block_descale="per_tile", key_tile=16)
    for recipe in (RECIPES["ck-gfx1250"], RECIPES["ck-gfx942"], PLAIN_RECIPE, any_v_descale):
        try:
            return make_plan(problem, recipe.resolved(problem)).recipe
        except (ValueError, TypeError):
            continue
    return None
