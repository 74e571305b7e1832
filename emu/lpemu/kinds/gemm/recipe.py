"""The record of every choice that decides the bits of a GEMM kernel.

K is shared among splits. A split walks over its tiles of K in one or more chains of matrix instructions, each
from zero, and adds the chains up. The splits are added in rising order, descaled, and rounded to the output.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, cast

from lpemu.base.checks import whole_number
from lpemu.core.recipe import Recipe
from lpemu.core.rounding import KernelRounding
from lpemu.formats.record import get_format
from lpemu.kinds.gemm.problem import Gemm
from lpemu.targets.record import Evidence

SumFormat: TypeAlias = Literal["fp32", "bf16", "fp16"]
ShortTile: TypeAlias = Literal["last", "first"]
DescaleOrder: TypeAlias = Literal["product", "a_then_b", "b_then_a"]

MOST_SPLITS = 1024
_LONGEST_TILE, _LONGEST_RUN = 4096, 1 << 24
_RANGES = {
    "k_tile": (1, _LONGEST_TILE),
    "instruction_k": (4, 256),
    "promote_every": (0, _LONGEST_RUN),
    "splits": (1, MOST_SPLITS),
    "split_multiple": (1, _LONGEST_RUN),
}


@dataclass(frozen=True, kw_only=True)
class GemmRecipe(Recipe):
    family: ClassVar[str] = "gemm"

    # Which of the target's instructions is used.
    accumulator: SumFormat = "fp32"
    # K is walked in tiles of this length, the last padded with zeros. By default, one instruction's.
    k_tile: int | None = None
    tile_order: Literal["ascending", "descending"] = "ascending"
    # Where K is no multiple of the tile: whether the lowest k make up the short tile, as in CUTLASS 2.
    short_tile: ShortTile | None = None
    # The order in which each run of len(k_order) values of k reaches the unit. Empty means rising k.
    k_order: tuple[int, ...] = ()
    # The k per instruction, where that is less than the unit could sum in one step.
    instruction_k: int | None = None

    # A chain ends after this many k. With 0 it runs on, up to the end of a block of float descales.
    promote_every: int | None = None
    # What the sum of the chains is rounded to after each addition.
    total_format: SumFormat = "fp32"

    # A split takes a run of K/splits, rounded up to `split_multiple` or to tiles; or every splits-th tile.
    splits: int | None = None
    split_by: Literal["runs", "turns"] = "runs"
    split_multiple: int | None = None
    # What each split is rounded to, and what their sum is rounded to after each addition.
    split_format: SumFormat = "fp32"
    merge_format: SumFormat = "fp32"
    # A library may choose other splits than these, rounded to a 16-bit output's format. Checks allow for that.
    may_split_otherwise: bool = False

    # With A's and B's descales a and b: x·(a·b); (x·a)·b; (x·b)·a.
    descale_order: DescaleOrder | None = None
    # Whether a block's last multiplication by a descale is fused with its addition to the total.
    fuse_descale: bool = True
    out_rounding: KernelRounding | None = None

    # A compiled kernel takes only operands of its format, and M, N and K that are multiples of these.
    operand_format: str | None = None
    size_multiples: tuple[int, int, int] = (1, 1, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in _RANGES.items():
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), *bounds)
        for multiple in self.size_multiples:
            whole_number("each of size_multiples", multiple, 1)
        if self.operand_format is not None:
            get_format(self.operand_format, "operand_format")
        run = len(self.k_order)
        if sorted(self.k_order) != list(range(run)):
            raise ValueError(f"k_order must hold each of 0 to {run - 1} once, not {self.k_order}")
        if self.k_tile and run and self.k_tile % run:
            raise ValueError(f"k_tile {self.k_tile} must be a multiple of the length of k_order, {run}")

    def resolved(self, problem: Gemm) -> "ResolvedGemm":
        if self.operand_format and set(problem.formats) != {get_format(self.operand_format)}:
            raise ValueError(
                f"{self} multiplies {self.operand_format}, not {' by '.join(map(str, problem.formats))}"
            )
        for name, size, multiple in zip(
            "MNK", (problem.m, problem.n, problem.k), self.size_multiples, strict=True
        ):
            if size % multiple:
                raise ValueError(
                    f"{name} is {size}, but {self} does not pad it; use a multiple of {multiple}"
                )
        return cast(ResolvedGemm, super().resolved(problem))

    def facts(self, problem: Gemm) -> dict[str, Any]:
        row_lengths = (problem.a.shape[-1], problem.b.shape[-1], problem.out_shape[-1])
        # torch folds a batch of inputs into the rows of one product with their shared weight.
        folded = math.prod(problem.batch) if math.prod(problem.b.shape[:-2]) == 1 else 1
        return {
            "format": problem.formats[0].name,
            "bits": max(format.bits for format in problem.formats),
            "out_format": problem.out_format.name,
            "descales": problem.descales,
            "descale_block": problem.descale_block,
            "descale_per_line": all(problem.has_descale_per_line(name) for name in "ab"),
            "layout": problem.layout,
            "alignment": math.gcd(_LONGEST_RUN, *row_lengths),
            "batch": math.prod(problem.batch) // max(folded, 1),
            "shared_a": math.prod(problem.a.shape[:-2]) < math.prod(problem.batch),
            "m": problem.m * folded,
            "n": problem.n,
            "k": problem.k,
            "outputs": problem.m * folded * problem.n,
        }

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {
            "short_tile": "last",
            "promote_every": 0,
            "splits": 1,
            "descale_order": "product",
            "out_rounding": "nearest_even",
        }


class ResolvedGemm(GemmRecipe, resolved=True):
    evidence: Evidence
    short_tile: ShortTile
    promote_every: int
    splits: int
    descale_order: DescaleOrder
    out_rounding: KernelRounding
