"""Hypothesis strategies for RoPE problems."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from lpemu.core.limits import Limits
from lpemu.core.strategies import generators, lengths, tensors, weighted
from lpemu.kinds.rope.problem import Pairing, Rope
from lpemu.kinds.rope.tables import rope_tables

_THETAS = (1e4, 5e5, 1e6)


@dataclass(frozen=True, kw_only=True)
class RopeLimits(Limits):
    """What a kernel supports. The defaults suit the Tensix kernel, and nearly every other."""

    may_be_empty = ("table_formats", "out_formats")

    formats: tuple[str, ...] = ("bf16",)
    # Where these list nothing, they follow x's format.
    table_formats: tuple[str, ...] = ()
    out_formats: tuple[str, ...] = ()
    dims: tuple[int, ...] = (64, 128)
    pairings: tuple[Pairing, ...] = ("half",)
    # Whether some problems rotate only part of each head. The part is a multiple of `rotated_multiple`.
    partial: bool = False
    rotated_multiple: int = 64
    max_tokens: int = 100
    token_multiple: int = 1
    max_heads: int = 4
    # Whether x may hold Inf and NaN.
    specials: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_multiple("token_multiple", "max_tokens")
        if self.partial and self.rotated_multiple % 2:
            raise ValueError(f"the limit rotated_multiple must be even, not {self.rotated_multiple}")
        for dim in self.dims:
            if not self.rotated_counts(dim):
                raise ValueError(
                    f"the limit dims holds {dim}, which has no even part to rotate under these limits"
                )

    def rotated_counts(self, dim: int) -> list[int]:
        parts = range(self.rotated_multiple, dim + 1, self.rotated_multiple) if self.partial else [dim]
        return [count for count in reversed(parts) if count % 2 == 0]

    def problems(self) -> st.SearchStrategy[Rope]:
        return _problems(self)


@st.composite
def _problems(draw: st.DrawFn, limits: RopeLimits) -> Rope:
    format, dim = draw(st.sampled_from(limits.formats)), draw(st.sampled_from(limits.dims))
    counts = limits.rotated_counts(dim)
    rotated = draw(st.just(counts[0]) | st.sampled_from(counts))
    tokens, heads = (
        draw(lengths(limits.max_tokens, (32,), limits.token_multiple)),
        draw(st.integers(1, limits.max_heads)),
    )
    x = draw(tensors(format, (tokens, heads * dim), specials=limits.specials))
    # Far positions turn the slow pairs too. Scattered ones are a batch of sequences that each decode a token.
    first = draw(weighted((4096, 2), (0, 2), (31, 1), (None, 1)))
    positions = (
        draw(generators()).integers(0, 1 << 15, tokens) if first is None else first + np.arange(tokens)
    )
    own_format = "bf16" if x.itemsize == 1 else format
    table_format = draw(st.sampled_from(limits.table_formats or (own_format,)))
    pairing = draw(st.sampled_from(limits.pairings))
    cos, sin = rope_tables(positions, rotated, draw(st.sampled_from(_THETAS)), table_format, pairing)
    return Rope(x, cos, sin, dim, pairing, draw(st.sampled_from(limits.out_formats or (own_format,))))


def rope_problems(limits: RopeLimits | None = None, **changes: Any) -> st.SearchStrategy[Rope]:
    """Problems within the limits, which keywords may set: `rope_problems(dims=96, partial=True)`.

    They are aimed at the edges of 32-token tiles, position 0, far positions, and the edges of the formats.
    """
    return (limits or RopeLimits()).replace(**changes).problems()
