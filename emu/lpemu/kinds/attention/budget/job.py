"""The arguments of the routine that finishes attention exactly from the emulation's own intermediate values."""

from typing import NamedTuple

from lpemu.native.arguments import F32s, F64s

# Where the exact continuation takes over.
FROM_SCORES, FROM_P, FROM_ROUNDED_P = range(3)
CONTINUATIONS = 3


class Continuation(NamedTuple):
    """Each continuation's softmax is `sums / totals`, and its denominator is `totals · 2^frames`."""

    row_count: int
    multipliers: F32s
    first_sums: F32s
    # V with its scales applied: [batch, KV heads, key_extent, padded dim].
    values: F64s
    key_extent: int
    # Results: [continuation, row, padded dim], and twice [continuation, row].
    sums: F64s
    totals: F64s
    frames: F64s
    # One thread's memory: the same three as [continuation, panel, ..., lane], and one tile's weights.
    lane_sums: F64s
    lane_totals: F64s
    lane_frames: F64s
    weights: F64s
