"""Which k go to the matrix unit in what order, and where its chains of instructions start afresh."""

import math

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.kinds.gemm.recipe import ResolvedGemm
from lpemu.native.cpu import round_up
from lpemu.targets.record import Unit

# In place of a k: the unit gets zeros.
PADDING = -1


def schedule(recipe: ResolvedGemm, unit: Unit, depth: int, descale_block: int | None) -> list[Array]:
    """For each split that has any work, its k as [chains, length].

    Each chain starts from zero, and is added to its split's total. With `descale_block`, a chain stays
    within one such block of K.
    """
    chain = recipe.promote_every or descale_block
    tile = recipe.k_tile or math.lcm(unit.depth, len(recipe.k_order) or 1, descale_block or 1)
    splits = []
    for tiles in _tiles_of_splits(recipe, depth, tile):
        k = (tiles[::-1] if recipe.tile_order == "descending" else tiles).ravel()
        if recipe.k_order:
            k = k.reshape(-1, len(recipe.k_order))[:, list(recipe.k_order)].ravel()
        chains = _in_rows(k, min(chain or k.size, k.size))
        if recipe.instruction_k and recipe.instruction_k % unit.rule.step:
            instructions = _in_rows(chains, recipe.instruction_k)
            chains = _in_rows(instructions, unit.rule.step).reshape(len(chains), -1)
        splits.append(chains[(chains != PADDING).any(axis=1)])
    return splits


def _tiles_of_splits(recipe: ResolvedGemm, depth: int, tile: int) -> list[Array]:
    def tiles(k: Array) -> Array:
        short = k.size % tile
        if recipe.short_tile == "first" and short:
            return np.concatenate([_in_rows(k[:short], tile), _in_rows(k[short:], tile)])
        return _in_rows(k, tile)

    every_k, splits = np.arange(depth), recipe.splits
    if recipe.split_by == "turns":
        every_tile = tiles(every_k)
        return [every_tile[split::splits] for split in range(min(splits, len(every_tile)))]
    share = round_up(-(-depth // splits), recipe.split_multiple or tile)
    return [tiles(every_k[start : start + share]) for start in range(0, depth, share)]


def _in_rows(k: Array, length: int) -> Array:
    """Cut the last axis into rows of this length, padding the last of them."""
    rows = -(-k.shape[-1] // length)
    padded = np.full((*k.shape[:-1], rows * length), PADDING)
    padded[..., : k.shape[-1]] = k
    return padded.reshape(*k.shape[:-1], rows, length)
