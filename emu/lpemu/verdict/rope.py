"""How far a sound RoPE kernel may lie from the reference. Each limit is a bound; docs/rope.md derives them."""

import dataclasses

import numpy as np

from lpemu.formats.arrays import Array, dtype_of
from lpemu.formats.convert import cast, to_float32
from lpemu.formats.record import BF16, FP32, Format
from lpemu.pipelines.output import round_output
from lpemu.pipelines.rope.recipe import OUTPUT, RopeRecipe
from lpemu.pipelines.rope.run import buffer_formats, emulate
from lpemu.problems.result import Result
from lpemu.problems.rope import Rope
from lpemu.tensix.buffers import BFP_BITS, TILE
from lpemu.truth.rope import truth
from lpemu.verdict.allowance import Expectation, Grid, Limits

# The products and the sum each round once in float32, in the kernel and in the reference.
_FLOAT32_ERROR = 2.0**-22
# Half the last place of the 11-bit adder of Tensix.
_ADDER_ERROR = 2.0**-11
# Covers products and sums that are flushed, and the phases that Tensix drops just above the subnormals.
_UNDERFLOW_ERROR = 2.0**-121
# Covers the products of errors, and the float32 arithmetic of the limits themselves.
_SECOND_ORDER = 1.02


def expect(problem: Rope, recipe: RopeRecipe | None) -> Expectation:
    if recipe is None:
        exact = truth(problem).out
        # The judge holds a kernel to an infinite reference, which a finite truth must not become.
        unrounded = np.where(np.isinf(exact), exact, exact.clip(-FP32.max, FP32.max)).astype(np.float32)
        reference = Result(round_output(unrounded, problem.out_format, "nearest_even"), None, unrounded)
    else:
        reference = emulate(problem, recipe)
    element = np.zeros((problem.heads, problem.tokens, problem.head_dim), np.float32)
    if recipe is None or recipe.arithmetic != "tensix":
        narrowest = FP32 if recipe else problem.working_format
        element[..., : problem.rotated] = _rotation_limits(problem, narrowest)
    elif buffer_formats(problem, recipe)[OUTPUT] in BFP_BITS:
        # The judge knows only roundings of single elements.
        reference = dataclasses.replace(reference, unrounded=to_float32(reference.out))
    return Expectation(
        _grid(problem),
        reference,
        lambda _: Limits(element),
        recipe.rounding if recipe else "nearest_even",
        sound_spread=problem.working_format.epsilon / 2,
    )


def _grid(problem: Rope) -> Grid:
    dim, rotated = problem.head_dim, problem.rotated
    halves = {"the second half of the rotated features": [rotated // 2]} if problem.pairing == "half" else {}
    return Grid(
        lambda array: problem.by_head(array).swapaxes(0, 1),
        lambda head, token, j: (token, head, j) if problem.x.ndim == 3 else (token, head * dim + j),
        "head",
        lambda head: f"head {head}",
        row_edges={"a tile": list(range(TILE, problem.tokens, TILE))},
        column_edges={
            "the features that pass through": [rotated],
            **halves,
            "a tile": list(range(TILE, dim, TILE)),
        },
    )


def _sizes(array: Array, format: Format) -> tuple[Array, Array]:
    """Magnitudes, and how far each may move as it is rounded or cut to `format`, or flushed."""
    values = array.astype(np.float32) if array.dtype == np.float64 else to_float32(array)
    sizes = abs(values)
    moved = np.where(sizes < FP32.min_normal, sizes, 0)
    if array.dtype == np.float64:
        moved += sizes * np.float32(FP32.epsilon)
    if format != FP32 and array.dtype != dtype_of(format):
        nearest, cut = (
            to_float32(cast(sizes, format, rounding)) for rounding in ("nearest_away", "toward_zero")
        )
        moved += np.maximum(abs(nearest - sizes), sizes - cut)
    return sizes, moved


def _rotation_limits(problem: Rope, narrowest: Format) -> Array:
    """[heads, tokens, rotated], for a kernel that holds its inputs and products in `narrowest` or better."""
    x, x_moved = _sizes(problem.by_head(problem.x).swapaxes(0, 1)[..., : problem.rotated], narrowest)
    products, limit = [], np.zeros_like(x)
    for table, features in ((problem.cos, slice(None)), (problem.sin, problem.partners)):
        entry, entry_moved = _sizes(table, narrowest)
        size, size_moved = x[..., features], x_moved[..., features]
        products.append(size * entry)
        limit += size * entry_moved + size_moved * (entry + entry_moved)
    both = products[0] + products[1]
    relative, floor = _FLOAT32_ERROR, _UNDERFLOW_ERROR
    if narrowest != FP32:
        # The sum's own rounding is the output's, unless the output has another format.
        roundings = 1 if problem.out_format == narrowest else 2
        relative += roundings * narrowest.epsilon / 2
        floor += roundings * narrowest.min_positive
    if narrowest == BF16:
        limit += np.maximum(*products) * np.float32(_ADDER_ERROR)
    limit = (limit + both * np.float32(relative)) * np.float32(_SECOND_ORDER) + np.float32(floor)
    # A product may overflow in one sound kernel and not in another.
    return np.where(both + limit < narrowest.max, limit, np.float32("nan"))
