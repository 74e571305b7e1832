"""Attention in float64, a band of rows at a time so that memory stays linear in the length."""

import numpy as np

from lpemu.base import progress
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import to_float32
from lpemu.problems.alibi import alibi_centres, alibi_sign
from lpemu.problems.attention import Attention, heads_first
from lpemu.problems.mask import Visible, visible
from lpemu.problems.result import Result

_LOGITS_PER_BAND = 1 << 18
_LEAST_ROWS_PER_BAND = 64


def softmax_with_sink(logits: Array, values: Array, sink: Array) -> tuple[Array, Array, Array]:
    """The sink is one more logit, whose weight is then discarded. A row with no weight gives 0 and −Inf."""
    peak = np.maximum(logits.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    peak[peak == -np.inf] = 0
    weights = np.exp(np.subtract(logits, peak, out=logits), out=logits)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
    out = weights @ values
    out /= np.where(total == 0, 1, total)
    return out, (peak + np.log(total))[..., 0], peak[..., 0]


def truth(problem: Attention) -> Result:
    return truth_and_peaks(problem)[0]


def truth_and_peaks(problem: Attention) -> tuple[Result, Array]:
    """The answer, and each row's largest logit."""
    peaks = np.zeros(problem.lse_shape)
    out, lse = np.zeros(problem.out_shape), np.full(problem.lse_shape, -np.inf)
    out_by_head, group = heads_first(out, problem.out_layout), problem.heads // problem.kv_heads
    sink = np.full(problem.heads, -np.inf) if problem.sink is None else problem.sink.astype(np.float64)
    for index, (batch, queries, keys) in enumerate(problem.sequences):
        q, k, v = (real_values(problem, name, index) for name in "qkv")
        q *= problem.softmax_scale
        seen = visible(problem.mask, queries.length, keys.length)
        band = max(_LEAST_ROWS_PER_BAND, _LOGITS_PER_BAND // max(keys.length, 1))
        heads_at_once = group if group * queries.length <= band else 1
        for first in range(0, queries.length, band):
            rows = slice(first, min(first + band, queries.length))
            band_seen = Visible(*(bound[rows] for bound in seen))
            columns = _keys_in_reach(band_seen)
            hidden = None if problem.mask is None else ~band_seen.allows(np.arange(keys.length)[columns])
            for head in range(0, problem.heads, heads_at_once):
                heads = slice(head, head + heads_at_once)
                logits = q[heads, rows] @ k[head // group, columns].T
                if problem.softcap is not None:
                    logits = problem.softcap * np.tanh(logits / problem.softcap)
                if problem.bias is not None or problem.alibi is not None:
                    logits += _bias(problem, index, heads, rows, columns)
                if hidden is not None:
                    np.copyto(logits, -np.inf, where=hidden)
                place = (batch, heads, slice(queries.start + rows.start, queries.start + rows.stop))
                values = v[head // group, columns]
                out_by_head[place], lse[place], peaks[place] = softmax_with_sink(
                    logits, values, sink[heads, None, None]
                )
            if queries.length > band:
                progress.advance("computing the truth", rows.stop, queries.length)
    return Result(out, lse), peaks


def real_values(problem: Attention, name: str, index: int) -> Array:
    """One sequence of "q", "k" or "v" with its scales applied, as float64 [heads, length, dim]."""
    tensor, sequence = getattr(problem, name), problem.sequences[index]
    place = (sequence.batch, slice(None), (sequence.queries if name == "q" else sequence.keys).slice)
    if isinstance(tensor, Quantized):
        return heads_first(tensor.dequantize(np.float64), problem.layout)[place]
    elements = heads_first(tensor, problem.layout)[place]
    values = (elements if elements.dtype == np.float64 else to_float32(elements)).astype(np.float64)
    if getattr(problem, f"{name}_descale") is not None:
        values *= problem.descale_along(name, index)[..., None].astype(np.float64)
    return values


def _keys_in_reach(seen: Visible) -> slice | Array:
    prefix_end, first, end = int(seen.prefix_end.max()), int(seen.first.min()), int(seen.end.max())
    if first <= prefix_end or not prefix_end:
        return slice(0 if prefix_end else first, end)
    return np.concatenate([np.arange(prefix_end), np.arange(first, end)])


def _bias(problem: Attention, index: int, heads: slice, rows: slice, columns: slice | Array) -> Array:
    batch, queries, keys = problem.sequences[index]
    if problem.bias is not None:
        whole = np.broadcast_to(problem.bias, (*problem.lse_shape, problem.key_columns))
        return whole[batch, heads, queries.slice][:, rows, columns]
    assert problem.alibi is not None
    centres = alibi_centres(problem.mask, queries.length, keys.length)[rows, None]
    distances: Array = np.abs(centres - np.arange(keys.length)[columns])
    return alibi_sign(problem.mask) * problem.alibi[index, heads, None, None].astype(np.float64) * distances
