"""Attention in float64, a band of rows at a time so that memory stays linear in the length."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import decode
from lpemu.formats.devices import Device, Tensor, all_finite, library_of
from lpemu.formats.panels import Panels, Rows
from lpemu.kinds.attention.alibi import alibi_centres, alibi_sign
from lpemu.kinds.attention.mask import Visible, visible
from lpemu.kinds.attention.problem import Attention, heads_first

# In the device's pieces: a band's logits, and what they may grow to so that it has rows enough for BLAS.
_BAND, _LARGEST_BAND, _ENOUGH_ROWS, _LEAST_ROWS = 2, 16, 32, 4
# A head's keys are kept in float64 if they are this many pieces, or this share of the problem's bytes.
_KEPT_PIECES, _KEPT_SHARE = 32, 1 / 6
# A band's keys start where a kernel's tiles do, so that a replay sums the same ones together.
_KEY_TILE = 128


class Cache(NamedTuple):
    """Keys or values of one head, as [positions, dim]: with and without their descales, which are [positions, 1]."""

    real: Panels
    elements: Panels
    descale: Tensor

    def part(self, at: Rows) -> "Cache":
        return Cache(self.real.part(at), self.elements.part(at), self.descale[at])


class Band(NamedTuple):
    """Some queries that share a KV head, and the keys that any of them sees."""

    # Where these rows stand among those that were asked for.
    places: Array
    # [positions, dim] without the descale, and each position's descale as [positions, 1].
    q: Tensor
    q_descale: Tensor
    k: Cache
    v: Cache
    # [rows, keys], or None. The bias is finite; a key that it gives no weight counts as hidden.
    bias: Tensor | None
    hidden: Tensor | None
    # [rows, 1]
    sink: Tensor
    # The keys' index into [batch, KV heads, keys].
    keys: tuple[int, int, Array]


def logits_of(problem: Attention, band: Band, scores: Tensor) -> Tensor:
    """From the scaled scores."""
    xp = library_of(scores)
    logits = scores if problem.softcap is None else problem.softcap * xp.tanh(scores / problem.softcap)
    logits = logits if band.bias is None else logits + band.bias
    return logits if band.hidden is None else xp.where(band.hidden, -np.inf, logits)


def softmax_with_sink(logits: Tensor, sink: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the LSE and the largest logit. The sink is one more logit, whose weight is discarded."""
    xp = library_of(logits)
    peak = xp.maximum(xp.amax(logits, axis=-1, keepdims=True), sink)
    peak = xp.where(peak == -np.inf, 0, peak)
    weights = logits - peak
    xp.exp(weights, out=weights)
    total = weights.sum(axis=-1, keepdims=True) + xp.exp(sink - peak)
    weights /= xp.where(total == 0, 1, total)
    return weights, peak + xp.log(total), peak


def weighted_sum(weights: Tensor, panels: Panels, hidden: Tensor | None) -> Tensor:
    """weights @ values, where an Inf or NaN reaches only the rows that see its key."""
    xp, out = library_of(weights), panels.after(weights)
    if hidden is None or all_finite(out):
        return out
    values = panels.whole()
    out, seen = weights @ xp.where(xp.isfinite(values), values, 0), xp.ones_like(weights) * ~hidden
    for special, found in (
        (np.nan, values != values),
        (np.inf, values == np.inf),
        (-np.inf, values == -np.inf),
    ):
        out = out + xp.where(seen @ (xp.ones_like(values) * found) > 0, special, 0)
    return out


def truth(problem: Attention) -> Result:
    rows = np.flatnonzero(problem.sequence_of_rows >= 0)
    out = np.zeros((np.prod(problem.lse_shape), problem.v_dim))
    lse = np.full((len(out), 1), -np.inf)
    for band in bands(problem, rows, Device(), "computing the truth"):
        scores = band.k.real.dots(band.q * band.q_descale * problem.softmax_scale)
        weights, lse[rows[band.places]], _ = softmax_with_sink(logits_of(problem, band, scores), band.sink)
        out[rows[band.places]] = weighted_sum(weights, band.v.real, band.hidden)
    by_head = heads_first(out.reshape(*problem.lse_shape, -1), problem.out_layout)
    return Result(np.ascontiguousarray(by_head), lse.reshape(problem.lse_shape))


def bands(problem: Attention, rows: Array, device: Device, task: str = "") -> Iterator[Band]:
    """`rows` count through [batch, heads, queries]. A band's rows lie close, so that a window keeps it narrow."""
    batches, heads, positions = np.unravel_index(rows, problem.lse_shape)
    owners = problem.sequence_of_rows[batches, heads, positions] * problem.kv_heads
    owners += heads // (problem.heads // problem.kv_heads)
    order, done = np.lexsort((positions, owners)), 0
    for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(rows) else ():
        index, kv_head = divmod(int(owners[chosen[0]]), problem.kv_heads)
        batch, queries, keys = problem.sequences[index]
        seen = visible(problem.mask, queries.length, keys.length)
        k, v = (cache_of(problem, name, index, kv_head, device) for name in "kv")
        q_descales = problem.descale_along("q", index)
        width = max(keys.length, problem.v_dim)
        enough = min(_ENOUGH_ROWS, device.piece(_LARGEST_BAND) // width)
        count = max(device.piece(_BAND) // width, enough, _LEAST_ROWS)
        for first in range(0, len(chosen), count):
            places = chosen[first : first + count]
            head, query = heads[places], positions[places] - queries.start
            band_seen = Visible(*(bound[query] for bound in seen))
            reach = _keys_in_reach(band_seen)
            columns, hidden = np.arange(len(k.real))[reach], None
            if problem.mask is not None or not keys.length:
                hidden = ~Visible(*map(device.put, band_seen)).allows(device.put(columns))
            bias = bias_of(problem, index, head, query, columns) if keys.length else None
            if bias is not None:
                bias = device.put(bias)
                hidden = bias == -np.inf if hidden is None else hidden | (bias == -np.inf)
                bias = library_of(bias).where(hidden, 0, bias)
            sink = np.full(len(head), -np.inf) if problem.sink is None else problem.sink[head]
            q = device.put(_elements(problem, "q", index, head, query))
            q_descale = device.put(q_descales[head, query, None])
            sink, at = device.put(sink[:, None]), (batch, kv_head, keys.start + columns[: keys.length])
            yield Band(places, q, q_descale, k.part(reach), v.part(reach), bias, hidden, sink, at)
            done += len(places)
            if task and len(rows) > count:
                progress.advance(task, done, len(rows))


def cache_of(problem: Attention, name: str, index: int, head: int, device: Device) -> Cache:
    """In a sequence without keys, one of zeros stands in."""
    length, dim = problem.sequences[index].keys.length, problem.dim if name == "k" else problem.v_dim
    descale = device.put(problem.descale_along(name, index)[head, :, None] if length else np.zeros((1, 1)))
    has_descale = getattr(problem, f"{name}_descale") is not None

    def elements(rows: Rows) -> Tensor:
        return device.put(_elements(problem, name, index, head, rows) if length else np.zeros((1, dim)))

    def real(rows: Rows) -> Tensor:
        return elements(rows) * descale[rows] if has_descale else elements(rows)

    room = max(device.piece(_KEPT_PIECES), _KEPT_SHARE * sum(x.nbytes for x in problem.codes) / 8)
    rows, panel = range(max(length, 1)), None if length * dim <= room else max(device.piece() // dim, 1)
    return Cache(Panels(real, rows, panel), Panels(elements, rows, panel), descale)


def real_values(problem: Attention, name: str, index: int) -> Array:
    """One sequence of "q", "k" or "v" with its scales applied, as float64 [heads, length, dim]."""
    elements, descale = map(Device().put, elements_of(problem, name, index, slice(None), slice(None)))
    values: Array = elements * descale
    return values


def elements_of(
    problem: Attention, name: str, index: int, heads: Array | int | slice, positions: Array | slice
) -> tuple[Array, Array]:
    """Part of one sequence of "q", "k" or "v", with any MX scales applied; and its descales."""
    descales = problem.descale_along(name, index)[heads, positions][..., None]
    return _elements(problem, name, index, heads, positions), descales


def _elements(problem: Attention, name: str, index: int, heads: Rows | int, positions: Rows) -> Array:
    tensor, sequence = getattr(problem.gathered, name), problem.sequences[index]
    span = sequence.queries if name == "q" else sequence.keys
    elements = problem.codes["qkv".index(name)][sequence.batch, :, span.slice][heads, positions]
    if isinstance(tensor, Quantized):
        scales = heads_first(tensor.scales, problem.layout)[sequence.batch]
        if tensor.axis == 3:
            scales = scales[:, span.slice][heads, positions][..., np.arange(tensor.shape[3]) // tensor.block]
        else:
            scales = scales[heads, np.arange(span.start, span.start + span.length)[positions] // tensor.block]
        elements = decode(elements, tensor.format).astype(np.float64) * decode(scales, tensor.scale_format)
    elif elements.dtype == np.int8:
        elements = elements.astype(np.float64)
    return np.asarray(elements)


def _keys_in_reach(seen: Visible) -> slice | Array:
    """Never empty: where no row sees a key, the first stands in, hidden."""
    prefix_end, first, end = int(seen.prefix_end.max()), int(seen.first.min()), int(seen.end.max())
    prefix_end, first = -(-prefix_end // _KEY_TILE) * _KEY_TILE, first // _KEY_TILE * _KEY_TILE
    if first <= prefix_end or not prefix_end:
        first = 0 if prefix_end or first >= end else first
        return slice(first, max(end, 1))
    return np.concatenate([np.arange(prefix_end), np.arange(first, end)])


def bias_of(problem: Attention, index: int, heads: Array, rows: Array, columns: Array) -> Array | None:
    batch, queries, keys = problem.sequences[index]
    if problem.bias is not None:
        whole = np.broadcast_to(problem.bias, (*problem.lse_shape, problem.key_columns))
        return np.asarray(whole[batch][heads[:, None], queries.start + rows[:, None], columns])
    if problem.alibi is None:
        return None
    centres = alibi_centres(problem.mask, queries.length, keys.length)[rows, None]
    distances: Array = np.abs(centres - columns)
    return alibi_sign(problem.mask) * problem.alibi[index, heads, None].astype(np.float64) * distances
