"""The record of every choice that decides the bits of a GEMM kernel. ⊗ and ⊕ are float32 operations."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from lpemu.base.checks import whole_number
from lpemu.pipelines.output import KernelRounding
from lpemu.pipelines.recipe import Recipe
from lpemu.problems.gemm import Gemm

SumFormat: TypeAlias = Literal["fp32", "bf16", "fp16"]

MOST_SPLITS = 1024
LONGEST_TILE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class GemmRecipe(Recipe):
    family: ClassVar[str] = "gemm"

    accumulator: Literal["fp32", "fp16"] = "fp32"
    k_tile: int | None = None
    tile_order: Literal["ascending", "descending"] = "ascending"
    short_tile: Literal["last", "first"] | None = None
    k_order: tuple[int, ...] = ()
    instruction_k: int | None = None
    promote_every: int | None = None
    total_format: SumFormat = "fp32"
    splits: int | None = None
    split_by: Literal["runs", "turns"] | None = None
    split_format: SumFormat | None = None
    descale_order: Literal["product", "a_then_b", "b_then_a"] | None = None
    fuse_descale: bool = True
    out_rounding: KernelRounding | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("k_tile", LONGEST_TILE), ("instruction_k", 256), ("splits", MOST_SPLITS)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1, most)
        if self.promote_every is not None:
            whole_number("promote_every", self.promote_every, 0, LONGEST_TILE)
        if sorted(self.k_order) != list(range(len(self.k_order))):
            raise ValueError(
                f"k_order must hold each of 0 to {len(self.k_order) - 1} once, not {self.k_order}"
            )

    def facts(self, problem: Gemm) -> dict[str, Any]:
        return {
            "format": problem.formats[0].name,
            "bits": max(format.bits for format in problem.formats),
            "out_format": problem.out_format.name,
            "descales": problem.descales,
            "layout": problem.layout,
            "batch": math.prod(problem.batch),
            "m": problem.m,
            "n": problem.n,
            "k": problem.k,
        }

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {
            "short_tile": "last",
            "promote_every": 0,
            "splits": 1,
            "split_by": "runs",
            "split_format": "fp32",
            "descale_order": "product",
            "out_rounding": "nearest_even",
        }
