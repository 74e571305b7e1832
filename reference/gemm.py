"""One output of a GEMM kernel, with each choice of a GemmRecipe as a plain `if`.

Only the fields of the problem and of the resolved recipe are read. The recipe must state its `k_tile`.
"""

import math

import numpy as np

from lpemu.formats.record import get_format
from reference import exact, matrix_units, rounding
from reference.exact import f32
from reference.matrix_units import ONE, ZERO, number, runs


class Line:
    """Row `index` of A, or column `index` of B, in one batch entry. A k of None is padding."""

    def __init__(self, problem, name, entry, index):
        operand, descale = getattr(problem, name), getattr(problem, f"{name}_descale")
        k_is_last = problem.layout["ab".index(name)] == {"a": "r", "b": "c"}[name]

        def matrix(array):
            array = np.broadcast_to(array, problem.batch + array.shape[-2:])[entry]
            return array if k_is_last else array.T

        codes, self.scales, self.block = getattr(operand, "codes", operand), None, None
        self.format = problem.formats["ab".index(name)]
        own = matrix(codes.view(f"u{codes.itemsize}"))
        self.elements = [number(code, self.format) for code in own[index].tolist()]
        if hasattr(operand, "scales"):
            self.scales = [
                number(code, operand.scale_format) for code in matrix(operand.scales)[index].tolist()
            ]
            self.block = operand.block
            descale = descale if operand.tensor_scale is None else np.float32(operand.tensor_scale)
        descales = matrix(np.atleast_2d(1.0 if descale is None else descale))
        line = (
            index if len(descales) == len(own) else index // problem.descale_block if len(descales) > 1 else 0
        )
        self.descales, self.descale_block = descales[line].tolist(), problem.descale_block

    def element(self, k):
        return ZERO if k is None else self.elements[k]

    def scales_of(self, ks):
        """Padding shares the scale of the block that it fills up."""
        scales = []
        for block in runs(ks, self.block or len(ks)):
            real = [k for k in block if k is not None]
            scales += [self.scales[real[0] // self.block] if self.scales and real else ONE] * len(block)
        return scales

    def descale(self, k):
        return self.descales[k // self.descale_block if len(self.descales) > 1 else 0]


def padded(ks, length):
    return [*ks, *[None] * (-len(ks) % length)]


def tiles_of(recipe, ks):
    short = len(ks) % recipe.k_tile if recipe.short_tile == "first" else 0
    return runs(padded(ks[:short], recipe.k_tile) + padded(ks[short:], recipe.k_tile), recipe.k_tile)


def splits_of(recipe, depth):
    """The tiles of each split that has any."""
    ks = list(range(depth))
    if recipe.split_by == "turns":
        tiles = tiles_of(recipe, ks)
        return [tiles[split :: recipe.splits] for split in range(min(recipe.splits, len(tiles)))]
    multiple = recipe.split_multiple or recipe.k_tile
    return [tiles_of(recipe, run) for run in runs(ks, math.ceil(depth / recipe.splits / multiple) * multiple)]


def stored(x, format):
    return float(rounding.rounded(x, get_format(format)))


def descaled(recipe, x, a, b, total=None):
    """x times both descales; and, if there is a total, added to it."""
    left, right = {"product": (x, f32(a * b)), "a_then_b": (f32(x * a), b), "b_then_a": (f32(x * b), a)}[
        recipe.descale_order
    ]
    if total is None:
        return f32(left * right)
    return exact.fma(left, right, total) if recipe.fuse_descale else exact.add(f32(left * right), total)


def output(problem, recipe, entry, row, column):
    """The code of one output."""
    a, b = Line(problem, "a", entry, row), Line(problem, "b", entry, column)
    block, has_blocks = a.block or b.block, max(len(a.descales), len(b.descales)) > 1
    accumulator = exact.F16 if recipe.accumulator == "fp16" else exact.F32
    unit = matrix_units.instruction(recipe.target.name, a.format, b.format, accumulator, block)

    def chain_sum(ks):
        total = 0.0
        for part in runs(ks, recipe.instruction_k or len(ks)):
            scales = block and (a.scales_of(part), b.scales_of(part))
            total = matrix_units.dot(
                unit, list(map(a.element, part)), list(map(b.element, part)), total, scales
            )
        return total

    parts = []
    for tiles in splits_of(recipe, problem.k):
        ks = [k for tile in (tiles if recipe.tile_order == "ascending" else reversed(tiles)) for k in tile]
        if recipe.k_order:
            ks = [run[place] for run in runs(ks, len(recipe.k_order)) for place in recipe.k_order]
        total = 0.0
        for chain in runs(ks, recipe.promote_every or (problem.descale_block if has_blocks else len(ks))):
            k = next((k for k in chain if k is not None), None)
            if k is not None and has_blocks:
                total = descaled(recipe, chain_sum(chain), a.descale(k), b.descale(k), total)
            elif k is not None:
                total = exact.add(total, chain_sum(chain))
            total = stored(total, recipe.total_format)
        parts.append(total)
    out = parts[0]
    if len(parts) > 1:
        out = 0.0
        for part in parts:
            out = stored(exact.add(out, stored(part, recipe.split_format)), recipe.merge_format)
    if not has_blocks:
        out = descaled(recipe, out, a.descale(0), b.descale(0))
    format = problem.out_format
    return rounding.encode(out, format, recipe.out_rounding, saturate=format.bits <= 8 and math.isfinite(out))
