"""Gives a problem the KV cache of a server: in scattered pages, or in a narrow format."""

import dataclasses
from typing import Any

import numpy as np

from lpemu.base.checks import look_up, of_type, whole_number
from lpemu.core.random_numbers import Stream, checked_shape
from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import encode
from lpemu.formats.narrowing import BLOCK_SCHEMES, SCHEMES, checked_scheme, narrowed
from lpemu.formats.operands import is_wide
from lpemu.formats.record import Format
from lpemu.kinds.attention.generate import live_values
from lpemu.kinds.attention.problem import LONGEST_SEQUENCE, Attention, heads_first
from lpemu.native.float_mode import ieee_mode

CACHE_FORMATS = tuple(name for name in SCHEMES if not name.startswith("uint"))
# The axes of [batch, heads, keys, dim] along which a descale is shared.
_SHARED_AXES = {"tensor": (0, 1, 2, 3), "head": (0, 2, 3), "token": (3,)}


@ieee_mode
def quantize_cache(problem: Attention, format: str, scales: str = "tensor") -> Attention:
    """The problem with K and V in fp8, "int8" or "int4" and a descale per "tensor", "head" or "token".

    "mxfp4", "mxfp8" and "nvfp4" have their own scales, along dim. Q stays as it is, and pages are gathered.
    """
    problem = of_type("problem", problem, Attention, "an Attention").gathered
    scheme, shared = (
        checked_scheme("cache format", format, CACHE_FORMATS),
        look_up("scales", scales, _SHARED_AXES),
    )
    if problem.descales != "none" or not all(map(is_wide, problem.inputs)):
        raise ValueError(
            f"a cache is quantized from floats of 16 bits or more with no descales, not {problem!r}"
        )
    if scheme in BLOCK_SCHEMES and scales != "tensor":
        raise ValueError(f"{scheme} has block scales of its own, so it takes no scales per {scales}")
    fields: dict[str, Any] = {"kv_block": 1} if scales == "token" else {}
    for name in "kv":
        values = live_values(problem, name).astype(np.float32)
        if scheme in BLOCK_SCHEMES:
            fields[name] = narrowed(heads_first(values, problem.layout), scheme, ()).operand
            continue
        codes, descale, _ = narrowed(values, scheme, shared)
        assert isinstance(codes, np.ndarray) and descale is not None
        if scales == "token" and problem.mode == "group":
            descale = np.concatenate([descale[:, :, keys.slice] for _, _, keys in problem.sequences], axis=2)
        fields[name] = heads_first(codes, problem.layout)
        fields[f"{name}_descale"] = descale[..., 0] if scales == "token" else descale.ravel()
    return dataclasses.replace(problem, **fields)


def _poison(format: Format) -> Array:
    return encode(format.max if format.specials == "none" else np.nan, format)


def paged(problem: Attention, page_size: int, seed: int = 0) -> Attention:
    """The same problem, with its pages in a shuffled order.

    Unused slots hold NaN, or the largest value of a format that has none. The table's unused entries name a page
    that holds nothing else.
    """
    problem = of_type("problem", problem, Attention, "an Attention").gathered
    size = whole_number("page_size", page_size, 1, LONGEST_SEQUENCE)
    lengths = [keys.length for _, _, keys in problem.sequences]
    counts = -(-np.array(lengths) // size)
    order = np.argsort(Stream(seed, "pages").uniform(0, 1, (int(counts.sum()) + 1,)), kind="stable")
    table = np.full((len(lengths), max(counts.max(), 1)), order[-1], np.int32)
    table[np.arange(table.shape[1]) < counts[:, None]] = order[:-1]

    def scattered(parts: list[Array], block: int, poison: Any) -> Array:
        """From each sequence's [heads, blocks, width] to [pages, heads, blocks, width]."""
        shape = checked_shape("a pool", (len(order), len(parts[0]), size // block, parts[0].shape[2]))
        pool = np.full(shape, poison, parts[0].dtype)
        for pages, part in zip(table, parts, strict=True):
            entries, slots = np.divmod(np.arange(part.shape[1]), size // block)
            pool[pages[entries], :, slots] = part.swapaxes(0, 1)
        return pool

    def pool_of(tensor: Array, poison: Any) -> Array:
        codes = heads_first(codes_of(tensor), problem.layout)
        parts = [codes[batch, :, keys.slice] for batch, _, keys in problem.sequences]
        return heads_first(scattered(parts, 1, poison), problem.layout).view(tensor.dtype)

    fields: dict[str, Any] = {"block_table": table, "kv_lengths": lengths, "kv_padded_lengths": None}
    for number, name in enumerate("kv", 1):
        tensor, descale = getattr(problem, name), getattr(problem, f"{name}_descale")
        if not isinstance(tensor, Quantized):
            is_integer = tensor.dtype == np.int8
            fields[name] = pool_of(tensor, 127 if is_integer else _poison(problem.formats[number]))
        elif tensor.axis == 3:
            codes = pool_of(tensor.codes, _poison(tensor.format))
            scales = pool_of(tensor.scales, _poison(tensor.scale_format))
            fields[name] = dataclasses.replace(tensor, codes=codes, scales=scales)
        else:
            raise ValueError(f"{name} is scaled along the keys; in pages its blocks must run along dim")
        if np.ndim(descale) == 3:
            if size % (block := problem.kv_block):
                raise ValueError(
                    f"page_size {size} must be a multiple of kv_block, the {block} keys of a descale"
                )
            parts = [problem.descale_along(name, index)[:, ::block, None] for index in range(len(lengths))]
            fields[f"{name}_descale"] = scattered(parts, block, np.nan)[..., 0]
    return dataclasses.replace(problem, **fields)
