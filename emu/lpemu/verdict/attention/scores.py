"""How far coarse matrix units move this problem's scores, measured on a sample of them.

A unit's error grows with the largest product of a score. For any positive κ, that is at most
max(|q|·κ)·max(|k|/κ): the score's size. With K's typical magnitudes as κ, outlier channels do not inflate it.
"""

from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import to_float32
from lpemu.problems.attention import Attention, heads_first
from lpemu.targets.matmul import Operand, multiply
from lpemu.targets.record import Unit
from lpemu.targets.rules import AlignedSum
from lpemu.verdict.witnesses import STRAY_TERMS

_QUERIES, _KEYS, _KEYS_FOR_CHANNELS = 16, 16, 64
_LEAST_CHANNEL = 0.25
# Over the worst of the sample.
_MARGIN = 1.75


class ScoreErrors(NamedTuple):
    # κ, as float32 [batch, KV heads, dim].
    channels: Array
    # [batch, heads]: the most that the coarse units move a score, per unit of its size.
    coarse: Array
    # The same for any float32 sum, and for stray terms.
    fine: float

    def at(self, share: float) -> Array:
        errors: Array = share * self.coarse + self.fine
        return errors


def score_errors(problem: Attention, units: list[Unit]) -> ScoreErrors:
    channels = np.ones((len(problem.codes[1]), problem.kv_heads, problem.dim), np.float32)
    coarse, fine = np.zeros(problem.lse_shape[:2]), problem.dim * 2.0**-22
    if not units:
        return ScoreErrors(channels, coarse, fine)
    group, keys = problem.heads // problem.kv_heads, _sample(problem, 1, _KEYS_FOR_CHANNELS)
    key_values = to_float32(keys)
    typical = np.full(_KEYS_FOR_CHANNELS, 1 / _KEYS_FOR_CHANNELS, np.float32) @ np.abs(key_values)
    channels = np.fmax(typical / typical.mean(axis=-1, keepdims=True), np.float32(_LEAST_CHANNEL))
    q, k = _sample(problem, 0, _QUERIES), keys[:, :, :: _KEYS_FOR_CHANNELS // _KEYS]
    # The query heads of one KV head stand side by side.
    q = q.reshape(*k.shape[:2], group * _QUERIES, -1)
    q_values, k_values = to_float32(q), key_values[:, :, :: _KEYS_FOR_CHANNELS // _KEYS]
    exact = k_values.astype(np.float64) @ q_values.astype(np.float64).mT
    key_sizes = np.abs(k_values / channels[:, :, None]).max(axis=-1, keepdims=True)
    sizes = key_sizes * np.abs(q_values * channels[:, :, None]).max(axis=-1)[..., None, :].astype(np.float64)
    for unit in units:
        scores = multiply(unit, Operand(k, format_of(k)), Operand(q.mT, format_of(q)))
        by_query = np.fmax.reduce(np.abs(scores - exact) / sizes, axis=2)
        coarse = np.fmax(coarse, np.fmax.reduce(by_query.reshape(*coarse.shape, _QUERIES), axis=-1))
    last_place = max(2.0**-unit.rule.bits for unit in units if isinstance(unit.rule, AlignedSum))
    return ScoreErrors(
        channels, _MARGIN * coarse + 2 * STRAY_TERMS * last_place, fine + STRAY_TERMS * last_place
    )


def _sample(problem: Attention, which: int, count: int) -> Array:
    """Evenly spaced rows of q or k that are not padding, as [batch, heads, count, dim]."""
    tensor = problem.inputs[which]
    codes = heads_first(tensor.dequantize() if isinstance(tensor, Quantized) else tensor, problem.layout)
    live: list[list[Array]] = [[] for _ in codes]
    for batch, *spans in problem.sequences:
        live[batch].append(np.arange(spans[which].start, spans[which].start + spans[which].length))
    rows = [np.concatenate(parts) for parts in live]
    picks = [part[np.arange(count) * len(part) // count] if len(part) else [0] * count for part in rows]
    return np.stack([entry.take(pick, axis=1) for entry, pick in zip(codes, picks, strict=True)])
