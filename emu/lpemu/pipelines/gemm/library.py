"""The GEMM recipes that have names."""

from lpemu.pipelines.gemm.recipe import GemmRecipe
from lpemu.pipelines.recipe import Case
from lpemu.targets.catalogue import TARGETS

CUBLAS_SM90_FAST = GemmRecipe(name="cublas-sm90-fast", target=TARGETS["sm90"])
CUBLAS_SM90 = GemmRecipe(
    name="cublas-sm90", target=TARGETS["sm90"], cases=(Case({"max_bits": 8}, {"promote_every": 128}),)
)

RECIPE_TYPE = GemmRecipe
RECIPES = {recipe.name: recipe for recipe in (CUBLAS_SM90, CUBLAS_SM90_FAST)}


def recipe_from_text(text: str) -> GemmRecipe | None:
    """A target's name stands for one chain of its instructions."""
    if text in TARGETS:
        return GemmRecipe(name=text, target=TARGETS[text], description=f"one chain in rising k on {text}")
    return None
