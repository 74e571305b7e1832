"""Runs the RoPE kernel of `hip/rope.hip`."""

from typing import TYPE_CHECKING

from lpemu.formats.arrays import Array, dtype_of
from lpemu.kernels.errors import Unsupported
from lpemu.kernels.runner import Output
from lpemu.kernels.shipped import ShippedKernel, c_struct
from lpemu.kinds.rope.problem import Rope
from lpemu.kinds.rope.recipe import RopeRecipe
from lpemu.kinds.rope.recipes import RECIPES

if TYPE_CHECKING:
    from lpemu.kinds.rope.strategies import RopeLimits

_THREADS = 128
# The kernel numbers its threads in 32 bits.
_MOST_ITEMS = 1 << 31


class RopeKernel(ShippedKernel):
    """Takes x and the tables in any of the formats that it can write."""

    source = "rope"

    @property
    def recipe(self) -> RopeRecipe:
        return RECIPES["rope-float32"].replace(name="rope.hip", target=self.arch.name, fuse="first")

    def limits(self) -> "RopeLimits":
        from lpemu.kinds.rope.strategies import RopeLimits

        names = self.output_names
        return RopeLimits(
            formats=("bf16", *names),
            table_formats=names[:3],
            out_formats=("bf16", *names),
            dims=(64, 128, 96, 7),
            pairings=("half", "interleaved"),
            partial=True,
            rotated_multiple=2,
            specials=True,
        )

    def __call__(self, problem: Rope) -> Array:
        x_format, cos_format, sin_format = problem.formats
        if cos_format != sin_format or not set(problem.formats) <= set(self.output_formats):
            raise Unsupported(
                f"{self} takes {', '.join(map(str, self.output_formats))}, the same for both tables"
            )
        items = problem.tokens * problem.heads * -(-problem.head_dim // 2)
        if items > _MOST_ITEMS:
            raise Unsupported(f"{self} takes {_MOST_ITEMS} pairs of features, not {items}")
        shape = c_struct(
            tokens=problem.tokens,
            heads=problem.heads,
            head_dim=problem.head_dim,
            rotated=problem.rotated,
            interleaved=int(problem.pairing == "interleaved"),
            x_format=self.output_number(x_format),
            table_format=self.output_number(cos_format),
            out_format=self.output_number(problem.out_format),
        )
        out = Output(problem.out_shape, dtype_of(problem.out_format))
        return self.launch("rope", -(-items // _THREADS), _THREADS, [*problem.inputs, out, shape])[0]
