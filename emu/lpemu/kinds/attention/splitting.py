"""How many splits FlashAttention-2 gives the keys, so that a small grid still fills the GPU.

The rule is that of `set_params_splitkv` in its flash_api.cpp, which PyTorch includes.
"""

import numpy as np

from lpemu.kinds.attention.problem import Attention

MOST_SPLITS = 128
_ROW_TILE = 64
_BLOCKS_PER_PROCESSOR = 2


def flash_splits(problem: Attention, processors: int) -> int:
    queries = max(sequence.queries.length for sequence in problem.sequences)
    keys = max(sequence.keys.length for sequence in problem.sequences)
    heads = problem.heads
    if queries == 1:
        # In decoding, the query heads of one KV head become the rows of one tile.
        heads, queries = problem.kv_heads, problem.heads // problem.kv_heads
    blocks = len(problem.sequences) * heads * -(-queries // _ROW_TILE)
    slots = _BLOCKS_PER_PROCESSOR * processors
    tiles = -(-keys // (256 if problem.dim <= 64 else 128 if problem.dim <= 128 else 64))
    if blocks >= np.float32(0.8) * slots or not tiles:
        return 1
    # The share of the GPU that is busy, for each count that leaves no split without a tile.
    busy = {}
    for splits in range(1, min(MOST_SPLITS, slots, tiles) + 1):
        if splits == 1 or -(-tiles // splits) != -(-tiles // (splits - 1)):
            waves = np.float32(blocks * splits) / np.float32(slots)
            busy[splits] = float(waves / np.ceil(waves))
    enough = 0.85 * max(busy.values())
    return next(splits for splits, share in busy.items() if share >= enough)
