"""Which tiles of keys each tile of rows visits, and in what order."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from lpemu.kinds.attention.mask import Mask
from lpemu.kinds.attention.recipe import ResolvedAttention


class Run(NamedTuple):
    """A number of tiles, the first of which starts at key `start`; each next one starts `step` keys on."""

    start: int
    tiles: int
    step: int
    # Only keys in this range take part.
    first_key: int
    end_key: int
    # How far from a tile's own keys its rows of K, and its block descales, are fetched.
    k_offset: int = 0
    descale_offset: int = 0


# Gives the runs for (recipe, mask, queries, keys, the tile's first row, the split).
Walk: TypeAlias = Callable[[ResolvedAttention, Mask | None, int, int, int, int], list[Run]]


def tile_range(
    mask: Mask | None, queries: int, keys: int, row: int, rows: int, tile: int
) -> tuple[int, int, int]:
    """CK's (end of the prefix phase, start, end) for the tile of `rows` rows that starts at `row`.

    The ends follow CK's divisions, which round toward zero. A prefix that reaches the window joins it.
    """
    if mask is None:
        return 0, 0, keys
    first, end = mask.window(queries, keys)
    start = tile * (max(row + first, 0) // tile)
    stop = tile * int((min(row + rows - 1 + end, keys) + tile - 1) / tile)
    prefix_end = tile * -(-mask.prefix // tile)
    return (0, 0, stop) if mask.prefix and start <= prefix_end else (prefix_end, start, stop)


def walk(
    recipe: ResolvedAttention, mask: Mask | None, queries: int, keys: int, row: int, split: int
) -> list[Run]:
    """The prefix phase, if there is one, and then the window. Wholly masked tiles in them are visited too."""
    tile, mask = recipe.key_tile, mask if recipe.skips_hidden_tiles else None
    prefix_end, start, end = tile_range(mask, queries, keys, row, recipe.row_tile, tile)
    count = prefix_end // tile + int((end - start + tile - 1) / tile)
    prefix_count = min(prefix_end // tile, count)

    share = -(-keys // recipe.splits)
    share = max(1, share if recipe.split_by == "keys" else tile * -(-share // tile))
    first_key, end_key = min(split * share, keys), min(split * share + share, keys)
    step = tile
    if recipe.split_by == "turns":
        first_key, end_key, step = 0, keys, tile * recipe.splits
    runs = []
    for low, tiles in ((0, prefix_count), (start, count - prefix_count)):
        high = low + tiles * tile
        if recipe.split_by == "turns":
            low += (split * tile - low) % step
        elif recipe.splits > 1:
            low, high = max(low, first_key // tile * tile), min(high, end_key if end_key > first_key else 0)
        if low < high:
            runs.append(Run(low, -(-(high - low) // step), step, first_key, end_key))
    if recipe.key_order == "descending":
        return [run._replace(start=run.start + (run.tiles - 1) * step, step=-step) for run in reversed(runs)]
    return runs
