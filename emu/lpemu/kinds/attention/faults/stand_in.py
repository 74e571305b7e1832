"""A recipe to replay faults with when the kernel's own is unknown."""

from lpemu.formats.record import FORMATS
from lpemu.kinds.attention.emulate.plan import make_plan
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.recipe import AttentionRecipe, ResolvedAttention
from lpemu.kinds.attention.recipes import RECIPES
from lpemu.targets.record import Exp2, Target, Unit
from lpemu.targets.rules import FmaChain

_SIGNED = tuple(name for name, format in FORMATS.items() if format.signed)
# Computes the weights of any problem in float32, and rounds nothing.
_PLAIN_RECIPE = AttentionRecipe(
    name="plain float32",
    target=Target("float32", (Unit(_SIGNED, FmaChain()),), Exp2("rdna")),
    evidence="assumed",
    row_tile=64,
    key_tile=128,
    q_block_descale="scores",
    p_format="fp32",
    flush_subnormals=False,
)


def stand_in_recipe(problem: Attention) -> ResolvedAttention | None:
    """The first that accepts the problem, if any does."""
    any_v_descale = _PLAIN_RECIPE.replace(v_block_descale="per_tile", key_tile=16)
    # Most kernels sum the unrounded P and start from the sink, as CK's earlier one does.
    for recipe in (RECIPES["ck-gfx1250-seeded-sink"], RECIPES["ck-gfx942"], _PLAIN_RECIPE, any_v_descale):
        try:
            return make_plan(problem, recipe.resolved(problem)).recipe
        except (ValueError, TypeError):
            continue
    return None
