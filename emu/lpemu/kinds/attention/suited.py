"""What a recipe needs of quantized inputs."""

import math
from typing import Any

from lpemu.core.recipes import RecipeLike, get_recipe
from lpemu.kinds.attention.recipe import AttentionRecipe

# Composable Kernel's example takes one descale per this many rows, and per this many keys outside gfx1250.
_USUAL_BLOCK = 128


def suited_to(recipe: RecipeLike) -> dict[str, Any]:
    """Keywords for `random_attention` and `quantize_attention`: the recipe's fp8 flavour and descale blocks."""
    found = get_recipe(recipe)
    if not isinstance(found, AttentionRecipe):
        raise ValueError(
            f"recipe {found} computes {found.family}; choose one for attention, such as ck-gfx1250"
        )

    def whole_tiles(field: str) -> int:
        cases = (case for case in found.cases if case.when.get("descales") != "pt")
        tiles = [getattr(found, field), *(case.then.get(field) for case in cases)]
        return math.lcm(_USUAL_BLOCK, *filter(None, tiles))

    on_operand = found.v_block_descale == "e8m0"
    return {
        "format": found.target.e4m3,
        "q_block": whole_tiles("row_tile"),
        "kv_block": found.p_group if on_operand else whole_tiles("key_tile"),
        "v_powers_of_two": on_operand,
    }


def unscaled_format(recipe: RecipeLike) -> str:
    """The usual format of a recipe's inputs. Only kernels for fp8 scale P."""
    found = get_recipe(recipe)
    scalings = [getattr(found, "p_scaling", None), *(case.then.get("p_scaling") for case in found.cases)]
    if any(scaling not in (None, "none") for scaling in scalings):
        return str(found.target.e4m3)
    return "bf16" if "bf16" in found.target.formats else "fp16"
