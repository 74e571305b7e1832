"""Runs the GEMMs of `hip/gemm.hip`, and states their recipe."""

import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpemu.core.result import Result
from lpemu.formats.arrays import Array, codes_of, dtype_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.packing import pack
from lpemu.formats.record import BF16, E2M1, E2M3, E3M2, E8M0, FP16, UE4M3, UE5M3, Format
from lpemu.kernels.errors import Unsupported
from lpemu.kernels.runner import Output
from lpemu.kernels.shipped import ShippedKernel, c_struct
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import GemmRecipe
from lpemu.targets.catalogue import get_target

if TYPE_CHECKING:
    from lpemu.kinds.gemm.strategies import GemmLimits

SIDE, DEPTH, MX_BLOCK = 32, 128, 32
_WAVES = 4


class Operands(NamedTuple):
    """The formats of A and B, and of their block scales if they have any."""

    a: Format
    b: Format
    scale_format: Format | None = None
    block: int | None = None

    def __str__(self) -> str:
        return f"{self.a} × {self.b}" + (f" with {self.scale_format} per {self.block}" if self.block else "")


def _operands_of(problem: Gemm) -> Operands:
    scalings = {(x.scale_format, x.block) if isinstance(x, Quantized) else () for x in (problem.a, problem.b)}
    if len(scalings) > 1:
        raise Unsupported(
            f"the kernel needs the same kind of block scale on a and b, not {problem.describe()}"
        )
    return Operands(problem.formats[0], problem.formats[1], *scalings.pop())


class GemmKernel(ShippedKernel):
    """Call it with a `Gemm`. Other layouts than the kernel's own, "rcr", are transposed on the CPU."""

    source = "gemm"

    @functools.cached_property
    def operands(self) -> tuple[Operands, ...]:
        """What the source has an entry for on this GPU."""
        fp8 = (self.arch.e4m3, self.arch.e5m2)
        elements = (*fp8, E2M3, E3M2, E2M1) if self.arch.scale_operands else fp8
        entries = [Operands(FP16, FP16), Operands(BF16, BF16)]
        entries += [Operands(a, b) for a, b in itertools.product(fp8, fp8)]
        entries += [Operands(a, b, E8M0, MX_BLOCK) for a, b in itertools.product(elements, elements)]
        if self.arch.name == "gfx1250":
            scalings = itertools.product((E8M0, UE4M3, UE5M3), (16, MX_BLOCK))
            entries += [Operands(E2M1, E2M1, *scaling) for scaling in scalings]
        return tuple(dict.fromkeys(entries))

    @functools.cached_property
    def recipe(self) -> GemmRecipe:
        """One chain in rising k. Without scale operands, the target gains the kernel's stand-in for them."""
        target = get_target(self.arch.target)
        if not self.arch.scale_operands:
            unit = target.unit(self.arch.e4m3, self.arch.e5m2)
            scaled = dataclasses.replace(unit, partial_k=MX_BLOCK, scale_block=MX_BLOCK, scaling="a_then_b")
            target = dataclasses.replace(target, units=(*target.units, scaled))
        description = f"lpemu's own GEMM kernel on {self.arch.name}"
        return GemmRecipe(
            name=f"hip-gemm-{self.arch.name}",
            target=target,
            description=description,
            evidence=self.evidence,
            confirmed=self.confirmed,
        )

    def limits(self) -> "GemmLimits":
        from lpemu.kinds.gemm.strategies import GemmLimits

        return GemmLimits(
            operands=tuple(
                f"{a}*{b}" + (f"/{scale_format}:{block}" if block else "")
                for a, b, scale_format, block in self.operands
            ),
            out_formats=("fp32", *self.output_names),
            layouts=("rcr", "rrr", "ccc"),
            max_batch=3,
            descales=("none", "none", "tensor", "row", "block"),
            specials=True,
        )

    def __call__(self, problem: Gemm) -> Result:
        if not problem.is_bare:
            raise Unsupported(f"{self} has no integers, groups or epilogue")
        operands = _operands_of(problem)
        if operands not in self.operands:
            raise Unsupported(f"{self} has no entry for {operands}")
        scaling = f"{str(operands.scale_format).upper()}x{operands.block}" if operands.block else "Unscaled"
        entry = f"gemm_{self.spelling(operands.a)}_{self.spelling(operands.b)}_{scaling}"

        def batched(array: Array) -> Array:
            return np.broadcast_to(array, problem.batch + array.shape[-2:])

        elements = [side.elements for side in problem.sides]
        codes = [
            batched(pack(x.codes, x.format) if isinstance(x, Quantized) else codes_of(x)) for x in elements
        ]
        scales = [batched(x.scales) if isinstance(x, Quantized) else None for x in elements]
        descales, blocks = self._descales(problem)
        output = Output((*problem.batch, problem.m, problem.n), dtype_of(problem.out_format))
        out_format = self.output_number(problem.out_format)
        shape = c_struct(m=problem.m, n=problem.n, k=problem.k, out_format=out_format, descale_blocks=blocks)
        grid = (-(-problem.m // SIDE), -(-problem.n // SIDE), math.prod(problem.batch))
        (out,) = self.launch(
            entry, grid, _WAVES * self.arch.wave, [*codes, *scales, *descales, output, shape]
        )
        return Result(np.ascontiguousarray(problem.rows_first(out)))

    def _descales(self, problem: Gemm) -> tuple[list[Array | None], int]:
        """A's and B's float32 descales as [..., lines, blocks], and the number of blocks."""
        given = [side.descale for side in problem.sides]
        blocks = max(0 if descale is None else descale.shape[-1] for descale in given)
        if blocks > 1 and problem.descale_block != DEPTH:
            raise Unsupported(f"{self} takes descale_block={DEPTH}, not {problem.descale_block}")
        tables = [
            np.broadcast_to(np.float32(1) if descale is None else descale, (*problem.batch, lines, blocks))
            for descale, lines in zip(given, (problem.m, problem.n), strict=True)
        ]
        return [table if blocks else None for table in tables], blocks
