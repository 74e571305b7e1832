"""A GEMM's reference and its unknowns: with a recipe, and for any sound kernel. docs/gemm.md has the formulas."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.record import FORMATS, FP32, Format, get_format
from lpemu.pipelines.gemm.recipe import GemmRecipe
from lpemu.pipelines.gemm.run import emulate, unit_for
from lpemu.pipelines.output import round_output
from lpemu.problems.gemm import Gemm
from lpemu.problems.result import Result
from lpemu.targets.record import Target, Unit
from lpemu.targets.rules import AlignedSum, FmaChain, Rule
from lpemu.truth.gemm import truth
from lpemu.verdict.allowance import Drift, Expectation, Grid, Limits, Witness, row_hashes
from lpemu.verdict.gemm_sizes import Sizes
from lpemu.verdict.witnesses import NARROW_BITS, WIDE_BITS, coarse_bits, coarsest_target, is_known

# Ada's fp8 rule, the coarsest that has been measured. Hopper's takes steps twice as long.
_TRUNCATING = AlignedSum(16, 13, result_bits=13)
_FLOORING_WINDOW = 128
# Roundings to the output's format that a library's split-K adds. cuBLAS was seen to make up to 9 in a row.
_SPLIT_ROUNDINGS = 12
_WITNESS_STEP, _LEAST_WITNESS_ROWS = 4, 32
_LARGEST_SPREAD = 0.1


class _Term(NamedTuple):
    """One source of error: how far it may move each element, and how much of that a row may share."""

    element: Array
    drift: Drift


def expect(problem: Gemm, recipe: GemmRecipe | None) -> Expectation:
    exact = truth(problem).out
    if recipe is None:
        unrounded = exact.astype(np.float32)
        reference = Result(round_output(unrounded, problem.out_format, "nearest_even"), None, unrounded)
    else:
        reference = emulate(problem, recipe)
    assert reference.unrounded is not None
    grid, sizes = _grid(problem), Sizes(problem)
    centre = _finite(grid.arrange(reference.unrounded))
    terms = list(_terms(problem, recipe, sizes, centre, _finite(grid.arrange(exact))))
    # Where float32 may overflow on the way, a sound kernel can give anything.
    certain = np.where(
        sizes.absolute_sum.reshape(centre.shape) < 2.0**127, sum(t.element for t in terms), np.nan
    )
    witness = _witness(problem, recipe)
    flooring = 0.0 if witness is None else sizes.sum_of_maxima(_FLOORING_WINDOW).reshape(centre.shape)

    def limits(share: float) -> Limits:
        # An fp8 output that clamps or underflows can hide a flooring unit in most rows, and show it in one.
        share = share if problem.out_format.bits > 8 else 1
        element = (certain + share * 2.0**-NARROW_BITS * flooring).astype(np.float32)
        return Limits(element, "statistical", drifts=tuple(term.drift for term in terms))

    rows = problem.sides[0].elements
    twins = row_hashes(rows.codes if isinstance(rows, Quantized) else rows)
    spread = np.linalg.norm(_finite(limits(1.0).element)) / (np.linalg.norm(centre) or math.inf) / 3
    return Expectation(
        grid=grid,
        reference=reference,
        limits=limits,
        out_rounding=(recipe and recipe.out_rounding) or "nearest_even",
        witness=witness,
        twins=np.broadcast_to(twins, (*problem.batch, problem.m)).reshape(-1, problem.m),
        sound_spread=min(float(spread), _LARGEST_SPREAD),
    )


def _grid(problem: Gemm) -> Grid:
    def locate(group: int, row: int, column: int) -> tuple[int, ...]:
        entry = map(int, np.unravel_index(group, problem.batch)) if problem.batch else ()
        return (*entry, *((row, column) if problem.layout[2] == "r" else (column, row)))

    def edges(extent: int) -> dict[str, list[int]]:
        return {f"a tile of {size}": list(range(size, extent, size)) for size in (128, 16)}

    return Grid(
        arrange=lambda out: problem.rows_first(out).reshape(-1, problem.m, problem.n),
        locate=locate,
        group_name=lambda group: f"matrix {group}" if problem.batch else "the matrix",
        row_edges=edges(problem.m),
        column_edges=edges(problem.n),
    )


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0).astype(np.float64)


def _terms(
    problem: Gemm, recipe: GemmRecipe | None, sizes: Sizes, centre: Array, exact: Array
) -> Iterator[_Term]:
    """All but the flooring of an unknown narrow unit, which a witness measures."""
    norms = np.linalg.norm(centre, axis=-1)
    norms[norms == 0] = np.inf

    def relative(values: Array) -> Array:
        return np.asarray(np.linalg.norm(values, axis=-1) / norms)

    # float32 accumulation: every product may lose a last place of the running sum, all in one direction.
    largest = [1 if side.descale is None else max(float(side.descale.max()), 1) for side in problem.sides]
    element = 2.0**-WIDE_BITS * ((problem.k + 32) * sizes.largest_running_sum + 4 * sizes.absolute_sum)
    element = element.reshape(centre.shape) + problem.k * FP32.min_normal * math.prod(largest)
    yield _Term(element, Drift(relative(element), relative(element), relative(element)))

    running = sizes.usual_running_sum.reshape(centre.shape)
    for format, count in _narrow_sums(problem, recipe):
        # Each rounding is unbiased, and the running sum is on average well below its largest.
        deviation = format.epsilon / 8 * math.sqrt(count) * running + format.min_positive * math.sqrt(count)
        yield _Term(7 * deviation, Drift(noise=relative(deviation) * 0.6))

    if (truncation := _truncation(problem, recipe, centre)) is not None:
        rule, chain, truncated = truncation
        error = truncated - exact
        # Another order gives other cuts: a random walk of the products', and a drift of the sums'.
        chance = 2.0**-rule.bits * (1.5 * math.sqrt(chain) + chain / rule.step) * running
        gain, bias = (error * centre).sum(-1) / norms**2, error.sum(-1) / (norms * problem.n**0.5)
        noise = 2 * relative(error) + relative(chance) / 5
        yield _Term(2 * np.abs(error) + chance, Drift(gain, bias, noise / 2, 2, 0.5 if recipe is None else 2))


def _narrow_sums(problem: Gemm, recipe: GemmRecipe | None) -> Iterator[tuple[Format, float]]:
    """The 16-bit formats that sums pass through, and how many roundings of a whole sum that amounts to."""
    wide = problem.out_format.bits == 16 and not _is_narrow(problem)
    if wide and (recipe is None or recipe.may_split_otherwise):
        yield problem.out_format, min(_SPLIT_ROUNDINGS, problem.k / 32 + 3)
    if recipe is None:
        return
    splits = recipe.splits or 1
    counts = (
        (recipe.accumulator, problem.k / unit_for(problem, recipe)[0].rule.step + 1),
        (recipe.total_format, problem.k / (recipe.promote_every or problem.descale_block) + 1),
        (recipe.split_format, 2 * (splits > 1)),
        (recipe.merge_format, splits * (splits > 1)),
    )
    # Where both the emulation and the kernel round, their errors add.
    yield from ((get_format(name), 2 * count) for name, count in counts if name != "fp32" and count)


def _is_narrow(problem: Gemm) -> bool:
    operands = (problem.a, problem.b)
    return all((x.format.code_bytes if isinstance(x, Quantized) else x.itemsize) == 1 for x in operands)


def _truncation(
    problem: Gemm, recipe: GemmRecipe | None, centre: Array
) -> tuple[AlignedSum, int, Array] | None:
    """The rule of a measured unit that keeps few bits, its chain's length, and its result on the grid."""
    chain = min(problem.k, problem.descale_block) if problem.descales == "block" else problem.k
    if recipe is not None:
        rule = unit_for(problem, recipe)[0].rule
        if not isinstance(rule, AlignedSum) or rule.bits >= WIDE_BITS:
            return None
        return rule, min(chain, recipe.promote_every or chain), centre
    truncating = recipe_with_rule(problem, _TRUNCATING) if problem.descales != "mx" else None
    if truncating is None or not _is_narrow(problem):
        return None
    unrounded = emulate(problem, truncating).unrounded
    assert unrounded is not None
    return _TRUNCATING, chain, _finite(problem.rows_first(unrounded).reshape(centre.shape))


def _witness(problem: Gemm, recipe: GemmRecipe | None) -> Witness | None:
    recipe = recipe or (recipe_with_rule(problem, FmaChain()) if _is_narrow(problem) else None)
    if recipe is None:
        return None
    unit = unit_for(problem, recipe)[0]
    if is_known(unit) or coarse_bits(unit) >= WIDE_BITS:
        return None
    rows = slice(None, None, max(1, min(_WITNESS_STEP, problem.m // _LEAST_WITNESS_ROWS)))
    coarse = dataclasses.replace(recipe, target=coarsest_target(recipe.target))
    unrounded, sampled = np.zeros(problem.out_shape, np.float32), np.zeros(problem.m, bool)
    problem.rows_first(unrounded)[..., rows, :] = emulate(problem.part(rows, slice(None)), coarse).unrounded
    sampled[rows] = True
    return Witness(unrounded, np.tile(sampled, (math.prod(problem.batch), 1)))


def recipe_with_rule(problem: Gemm, rule: Rule) -> GemmRecipe | None:
    """One chain on an imagined unit that takes this problem's formats and scales, if any unit could."""
    scaled = [x for x in (problem.a, problem.b) if isinstance(x, Quantized)]
    try:
        unit = Unit(tuple(dict.fromkeys(format.name for format in problem.formats)), rule)
        if scaled:
            block = scaled[0].block
            unit = dataclasses.replace(
                unit, partial_k=block, scale_block=block, scaling="combined", scale_formats=tuple(FORMATS)
            )
        recipe = GemmRecipe(name="one chain", target=Target("any", (unit,))).resolved(problem)
        unit_for(problem, recipe)
    except (ValueError, TypeError):
        return None
    return recipe
