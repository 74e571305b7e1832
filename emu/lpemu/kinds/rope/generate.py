"""RoPE problems from a seed, with the same bits on every machine."""

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.core.random_numbers import Stream
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast
from lpemu.formats.record import FormatLike, get_format
from lpemu.kinds.rope.problem import WIDEST_HEAD, Pairing, Rope, working_format_of
from lpemu.kinds.rope.tables import rope_tables


def random_rope(
    seed: int = 0,
    *,
    tokens: int = 64,
    heads: int = 2,
    head_dim: int = 128,
    format: FormatLike = "bf16",
    rotated: int | None = None,
    first_position: int = 0,
    theta: float | None = None,
    pairing: Pairing = "half",
    table_format: FormatLike | None = None,
    out_format: FormatLike | None = None,
) -> Rope:
    """Nearly normal activations [tokens, heads·head_dim]. `with_tables` says what the rest means."""
    width = whole_number("heads", heads, 1) * whole_number("head_dim", head_dim, 2, WIDEST_HEAD)
    x = Stream(seed, "x").bell((whole_number("tokens", tokens, 1), width))
    return with_tables(
        cast(x, format), head_dim, rotated, first_position, theta, pairing, table_format, out_format
    )


def with_tables(
    x: Array,
    head_dim: int,
    rotated: int | None = None,
    first_position: int = 0,
    theta: float | None = None,
    pairing: Pairing = "half",
    table_format: FormatLike | None = None,
    out_format: FormatLike | None = None,
) -> Rope:
    """RoPE of x at consecutive positions. By default every feature rotates, and the tables have x's format."""
    count = whole_number(
        "rotated", head_dim if rotated is None else rotated, 2, whole_number("head_dim", head_dim, 2)
    )
    format = working_format_of(x) if table_format is None else get_format(table_format, "table_format")
    positions = whole_number("first_position", first_position, 0) + np.arange(len(x))
    return Rope(x, *rope_tables(positions, count, theta, format, pairing), head_dim, pairing, out_format)
