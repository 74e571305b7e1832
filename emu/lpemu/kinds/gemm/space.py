"""The GEMM recipes that `identify` tries, and its samples of a GEMM."""

import math
from collections.abc import Mapping

import numpy as np

from lpemu.core.space import Change, Sample, Space, every
from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.kinds.gemm.ck.names import dealt_order
from lpemu.kinds.gemm.emulate import emulate
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import ResolvedGemm
from lpemu.native.cpu import round_up
from lpemu.targets.record import Target

_LINES = 16
_WIDE_WORK = 1 << 29
_INTERVALS = (0, 16, 32, 64, 128, 256, 512, 1024, 2048)
_MOST_SPLITS = 264
_WHOLE_TILES = {"split_multiple": (None,), "short_tile": ("last",)}
_ROUNDINGS = ("nearest_even", "toward_zero", "nearest_away")
# Two or four lanes that each hold 8 to 32 consecutive k, and give 4 or 8 of them to an instruction.
_ORDERS = (
    (),
    *(dealt_order(lanes, run, part) for lanes in (2, 4) for part in (4, 8) for run in (2 * part, 4 * part)),
)


def quantized_axes(problem: Gemm) -> dict[str, int]:
    return {name: problem.k_axis(name) for name in "ab"}


def judged(problem: Gemm) -> Array:
    return np.ones(problem.out_shape, bool)


def sample(problem: Gemm, outputs: Mapping[str, Array], wanted: Array, wide: bool) -> Sample:
    """The rows and columns of some wanted outputs, in the batch entry that has the most of them."""
    if not problem.is_bare:
        raise ValueError(
            f"identify searches on a product of floats with no groups or epilogue, not {problem!r}"
        )
    wanted = problem.rows_first(wanted)
    entry = tuple(map(int, np.unravel_index(wanted.sum(axis=(-2, -1)).argmax(), problem.batch)))
    count = max(math.isqrt(_WIDE_WORK // problem.k), _LINES) if wide else _LINES
    rows = _spread(np.flatnonzero(wanted[entry].any(axis=1)), count)
    in_rows = wanted[entry][rows]
    columns = np.union1d(in_rows.argmax(axis=1), _spread(np.flatnonzero(in_rows.any(axis=0)), count))
    part = problem.part(rows, columns, entry)
    observed = problem.rows_first(outputs["out"])[entry][np.ix_(rows, columns)]
    return Sample(lambda recipe: to_float32(emulate(part, recipe).out), observed)


def _spread(indices: Array, count: int) -> Array:
    return indices[:: -(-len(indices) // count)]


def moves(problem: Gemm, targets: list[Target]) -> list[list[Change]]:
    """Sets of changes, likeliest and cheapest first."""
    depth, out = problem.k, problem.out_format.name
    intervals = [interval for interval in _INTERVALS if interval < depth]
    epilogue = every(out_rounding=_ROUNDINGS) if out != "fp32" else [{}]
    if any(side.descale is not None for side in problem.sides):
        fusions = {"fuse_descale": (True, False)} if problem.descales == "block" else {}
        orders = every(descale_order=("product", "a_then_b", "b_then_a"), **fusions)
        epilogue = [rounding | order for rounding in epilogue for order in orders]
    walks = every(k_tile=(16, 32, 64, 128, 256), short_tile=("last", "first"), instruction_k=(None, 8))
    sums = [{"split_format": "fp32", "merge_format": "fp32"}]
    if out in ("fp16", "bf16"):
        sums += [sums[0] | {"split_format": out}, sums[0] | {"merge_format": out}]
    # cuBLAS cuts K at multiples of four blocks where a descale covers 128×128.
    cuts = [(64, None), (128, None), (32, None), *[(128, 512)] * (problem.descales == "block")]
    by_tiles = [
        split
        | sums[0]
        | {"k_tile": tile, "split_multiple": multiple, "short_tile": "last", "instruction_k": None}
        for tile, multiple in cuts
        for split in _splits(depth, multiple or tile, 32)
    ]
    # CUTLASS 2, which cuBLAS falls back to, cuts K at multiples of 16 bytes or of a cache line.
    by_bytes = [
        split | {"split_multiple": multiple, "short_tile": "first"} | formats
        for multiple in ((8, 64) if depth % 64 == 0 else (8,))
        for split in _splits(depth, multiple, _MOST_SPLITS)
        for formats in sums
    ]
    # A wrong count of splits makes some other field look better than its true value, so these are set anew.
    usual = {"k_order": (), "tile_order": "ascending", "total_format": "fp32", "promote_every": 0}
    usual |= {"accumulator": "fp32", "out_rounding": "nearest_even"}
    promotions = every(
        promote_every=(0, 128) if max(format.bits for format in problem.formats) <= 8 else (0,)
    )
    older_walks = [{"k_tile": 32, "instruction_k": 8}, *every(k_tile=(32, 64, 128), instruction_k=(None,))]
    # These compete in one move, as the best value of a wrong field often improves on the start too.
    quick = [
        *every(target=targets, promote_every=intervals),
        *epilogue,
        *walks,
        *every(k_order=_ORDERS),
        *every(tile_order=("ascending", "descending"), k_tile=(16, 32, 64, 128, 256)),
        *every(accumulator=("fp32", "fp16")),
        *every(total_format=("fp32", "bf16", "fp16"), promote_every=intervals),
    ]
    return [
        quick,
        [split | usual | promotion for split in by_tiles for promotion in promotions],
        *([split | usual | walk for split in by_bytes] for walk in older_walks),
        every(
            promote_every=intervals,
            splits=range(2, 9),
            k_tile=(64, 128, 32),
            split_by=("runs",),
            **_WHOLE_TILES,
        ),
        by_tiles + every(split_by=("turns",), splits=(2, 3, 4, 8), k_tile=(16, 32, 64, 128)),
    ]


def _splits(depth: int, multiple: int, most: int) -> list[Change]:
    """The counts that leave no split empty."""
    counts = (
        count for count in range(1, most + 1) if (count - 1) * round_up(-(-depth // count), multiple) < depth
    )
    return every(splits=counts, split_by=("runs",))


SPACE = Space[Gemm, ResolvedGemm](moves, sample, quantized_axes, judged)
