"""How far coarse matrix units move this problem's scores, measured on a sample of them."""

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.problems.attention import Attention
from lpemu.targets.matmul import Operand, multiply
from lpemu.targets.record import Unit
from lpemu.verdict.witnesses import NARROW_BITS

_QUERIES, _KEYS = 16, 8
# Over the worst of the sample.
_MARGIN = 2.0


def float32_error(problem: Attention) -> float:
    """A bound on any float32 sum's error, per unit of max|q|·max|k|, for sums that do not grow with dim."""
    return problem.dim * 2.0**-22


def score_errors(problem: Attention, units: list[Unit]) -> Array:
    """[batch, heads]: the most that these units move a score, per unit of max|q|·max|k|."""
    errors = np.zeros(problem.lse_shape[:2])
    if problem.descales == "mx":
        return errors + problem.dim * 2.0**-NARROW_BITS * bool(units)
    q, k = (
        _sample(problem, 0, _QUERIES),
        _sample(problem, 1, _KEYS).repeat(problem.heads // problem.kv_heads, axis=1),
    )
    wide_q, wide_k = (to_float32(x).astype(np.float64) for x in (q, k))
    exact = wide_k @ wide_q.mT
    sizes = np.abs(wide_k).max(axis=-1)[..., None] * np.abs(wide_q).max(axis=-1)[..., None, :]
    for unit in units:
        scores = multiply(unit, Operand(k, problem.formats[1]), Operand(q.mT, problem.formats[0]))
        errors = np.fmax(errors, np.fmax.reduce(np.abs(scores - exact) / sizes, axis=(2, 3)))
    return _MARGIN * errors


def _sample(problem: Attention, which: int, count: int) -> Array:
    """Evenly spaced rows of q or k that are not padding, as [batch, heads, count, dim]."""
    codes = problem.codes[which]
    live: list[list[Array]] = [[] for _ in codes]
    for batch, *spans in problem.sequences:
        live[batch].append(np.arange(spans[which].start, spans[which].start + spans[which].length))
    rows = [np.concatenate(parts) for parts in live]
    picks = [part[np.arange(count) * len(part) // count] if len(part) else [0] * count for part in rows]
    return np.stack([entry[:, pick] for entry, pick in zip(codes, picks, strict=True)])
