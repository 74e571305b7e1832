"""An fp8 flash attention in plain numpy, which shares nothing with the emulator: a stranger's kernel to judge."""

import ml_dtypes
import numpy as np


def floored_product(a, b):
    """a @ b with each product floored as CK reports of MI450: to 2^(e − 13), e from frexp of the largest."""
    products = a[:, :, None] * b[None]
    grid = np.ldexp(1.0, np.frexp(np.abs(products).max(axis=1, keepdims=True))[1] - 13)
    return (np.floor(products / grid) * grid).sum(axis=1)


def flash(
    problem,
    tile=128,
    reverse=False,
    p_scale="group",
    product=np.matmul,
    sum_rounded=False,
    late_sink=False,
    **wrong,
):
    """For batch mode, per-tensor descales and a bottom-right window. `wrong` changes sink, left or truncate."""
    q, k, v = (x.astype(np.float64) for x in problem.inputs)
    qd, kd, vd = (
        1.0 if x is None else float(x) for x in (problem.q_descale, problem.k_descale, problem.v_descale)
    )
    sinks = wrong.get("sink", problem.sink)
    queries, keys = q.shape[2], k.shape[2]
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    seen = np.ones_like(behind, bool)
    if problem.mask is not None:
        left = wrong.get("left", problem.mask.left)
        seen = (behind >= 0) & ((behind <= left) | (left < 0))
    out = np.zeros(problem.out_shape)
    for batch, head in np.ndindex(q.shape[:2]):
        kv = batch, head // (q.shape[1] // k.shape[1])
        logits = np.where(seen, product(q[batch, head], k[kv].T) * qd * kd * problem.softmax_scale, -np.inf)
        peak = np.full((queries, 1), -1e30 if sinks is None or late_sink else float(sinks[head]))
        total = np.full((queries, 1), float(sinks is not None and not late_sink))
        unrounded = np.zeros((queries, 1))
        for start in range(0, keys, tile)[:: -1 if reverse else 1]:
            scores = logits[:, start : start + tile]
            new_peak = np.maximum(peak, scores.max(axis=1, keepdims=True))
            p, rescale = np.exp(scores - new_peak), np.exp(peak - new_peak)
            rounded = _round_p(p, p_scale, wrong.get("truncate", False))
            total = total * rescale + (rounded if sum_rounded else p).sum(axis=1, keepdims=True)
            unrounded = unrounded * rescale + p.sum(axis=1, keepdims=True)
            out[batch, head] = out[batch, head] * rescale + product(rounded, v[kv][start : start + tile])
            peak = new_peak
        if late_sink:
            total *= 1 + np.exp(float(sinks[head]) - peak) / unrounded
        out[batch, head] *= vd / total
    return out.astype(np.float32).astype(ml_dtypes.bfloat16)


def _round_p(p, scale, truncate):
    if scale == "group":
        largest = np.maximum.reduceat(p, np.arange(0, p.shape[1], 32), axis=1).repeat(32, axis=1)[
            :, : p.shape[1]
        ]
        scale = 2.0 ** -np.ceil(np.log2(np.maximum(largest, 1e-30) / 448))
    if truncate:
        step = np.ldexp(1.0, np.maximum(np.frexp(p * scale)[1], -5) - 4)
        return np.floor(p * scale / step) * step / scale
    return (p * scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / scale
