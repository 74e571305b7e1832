"""The RoPE recipes that have names."""

import dataclasses
from collections.abc import Iterator

from lpemu.kinds.rope.recipe import ROLES, RopeRecipe
from lpemu.targets.catalogue import TARGETS
from lpemu.targets.tensix.buffers import Buffer

ON_THE_SIMULATOR = (
    "for Float16_b buffers, as an instruction sequence on Tenstorrent's simulator; not on silicon"
)

_RECIPES = (
    RopeRecipe(
        name="rope-float32",
        target=TARGETS["gfx1250"],
        description="A GPU kernel that computes in float32 and rounds once",
        evidence="assumed",
        confirmed="on no GPU: it is plain IEEE arithmetic, the same on every target",
    ),
    RopeRecipe(
        name="rope-stepwise",
        target=TARGETS["gfx1250"],
        description="Tensor operations that each round to x's format, as in eager PyTorch",
        evidence="assumed",
        confirmed="on no GPU: it gives the bits of PyTorch on a CPU, for bf16 and fp16",
        arithmetic="stepwise",
    ),
    *(
        RopeRecipe(
            name=f"rope-{chip}",
            target=TARGETS[chip],
            description="The Tensix kernel, which packs both products into staging buffers",
            evidence="simulator",
            confirmed=ON_THE_SIMULATOR,
            arithmetic="tensix",
        )
        for chip in ("wormhole", "blackhole")
    ),
)

RECIPES = {recipe.name: recipe for recipe in _RECIPES}


def simulated(recipe: RopeRecipe) -> Iterator[RopeRecipe]:
    """The simulator ran the Tensix kernel on both chips, at every fidelity and Dst width, with whole tiles."""
    used = [buffer for buffer in recipe.buffers if buffer.index in ROLES]
    if recipe.arithmetic == "tensix" and all(buffer == Buffer(buffer.index, "Float16_b") for buffer in used):
        settings = {name: getattr(recipe, name) for name in ("target", "fidelity", "dst_bits", "buffers")}
        yield dataclasses.replace(RECIPES["rope-blackhole"], **settings)
