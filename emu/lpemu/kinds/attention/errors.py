"""The error of a careful attention kernel. docs/verdict.md derives the formulas.

A row is o = Σ wⱼ·vⱼ. Each weight errs by δⱼ, from P's rounding and from its float32 logit, so the row errs by
Σ δⱼ·vⱼ. Split each vⱼ into bⱼ·o and a rest: Σ δⱼ·bⱼ is the row's gain, and the rests make its noise.
"""

import functools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpemu.core.prediction import Form, Gain, Prediction, by_shortcut
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, Tensor, library_of, on_host, rounded
from lpemu.formats.record import FP32, Format
from lpemu.judge import constants
from lpemu.judge.noise import finite, row_sums, sigmas
from lpemu.judge.sums import cut_by_matrix_unit, product_and_running
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.shortcuts import (
    STATED_P,
    Softmax,
    forms_for,
    output,
    softmax,
    underflow_step,
    weight_format,
)
from lpemu.kinds.attention.truth import Band, bands, real_values, sequence_of_rows, weighted_sum

# Waves are sampled in pairs. The first pair tells whether any more are needed.
_WAVE_PAIRS, _PRINT_WIDTH = 8, 32


class _Terms(NamedTuple):
    """A band's share of the fields of a Prediction, and of its Gain."""

    centre: Tensor
    variance: Tensor
    drift: Tensor
    expected: Tensor
    products: Tensor
    prints: Tensor
    roundings: Tensor
    lse: Tensor
    lse_limit: Tensor
    lse_rounding: Tensor
    direction: Tensor
    sigma: Tensor
    limit: Tensor
    gain_drift: Tensor
    gain_sample: Tensor


class AttentionErrors:
    def __init__(self, problem: Attention, device: Device) -> None:
        self.problem, self.device = problem, device

    def forms(self, rows: Array, values: Array, among: Container[str]) -> Iterable[Form]:
        return forms_for(self.problem)

    def replay(self, forms: Sequence[Form], rows: Array) -> tuple[Array, Array]:
        out, lse = _joined(
            (band.places, output(self.problem, band, by_shortcut(forms), self.device))
            for band in bands(self.problem, rows, self.device)
        )
        return out, lse

    def predict(self, forms: Sequence[Form], rows: Array) -> Prediction:
        problem, how, z = self.problem, by_shortcut(forms), sigmas(math.prod(self.problem.lse_shape))
        terms = _Terms(
            *_joined(
                (band.places, _terms(problem, band, softmax(problem, band, how, self.device), how, z))
                for band in bands(problem, rows, self.device, "predicting the error")
            )
        )

        def variance_along(places: Array, unit: Array) -> Array:
            # The noise has no part along the row itself.
            unit = unit - terms.direction[places] * row_sums(unit, finite(terms.centre[places]))
            return _joined(
                (band.places, [self._variance_along(band, how, self.device.put(unit[band.places]))])
                for band in bands(problem, rows[places], self.device)
            )[0]

        return Prediction(
            centre=terms.centre,
            variance=terms.variance,
            drift=terms.drift,
            gain=Gain(
                finite(terms.centre),
                terms.direction,
                terms.sigma,
                terms.limit,
                terms.gain_drift,
                terms.gain_sample,
            ),
            expected=terms.expected,
            prints=terms.prints,
            unknown_products=terms.products,
            roundings=terms.roundings,
            variance_along=variance_along,
            tainted=self._tainted[rows],
            summary=terms.lse,
            summary_limit=terms.lse_limit,
            summary_rounding=terms.lse_rounding,
        )

    def _variance_along(self, band: Band, how: Mapping[str, Any], unit: Tensor) -> Tensor:
        state, format = softmax(self.problem, band, how, self.device), weight_format(self.problem, how)
        terms = weight_errors(self.problem, state, how)[0] * (unit @ _finite(state.v).T)
        waves = [_sums(terms * wave) ** 2 for wave in _waves(state.logits - state.lse, format)]
        return library_of(unit).maximum(_sums(terms**2), sum(waves) / len(waves))

    @functools.cached_property
    def _tainted(self) -> Array:
        """A kernel that multiplies a hidden key by a weight of zero spreads its Inf or NaN. Padding must not."""
        problem, owners = self.problem, sequence_of_rows(self.problem)
        tainted = np.zeros((*problem.lse_shape, problem.v_dim), bool)
        if problem.mask is not None or problem.bias is not None:
            for index in range(len(problem.sequences)):
                k, v = (
                    np.asarray(~np.isfinite(real_values(problem, name, index)).all(axis=1)) for name in "kv"
                )
                columns = (v | k.any(axis=1, keepdims=True)).repeat(problem.heads // problem.kv_heads, axis=0)
                if columns.any():
                    tainted |= (owners == index)[..., None] & columns[:, None]
        return tainted.reshape(-1, problem.v_dim)


def _joined(pieces: Iterable[tuple[Array, Sequence[Tensor]]]) -> list[Array]:
    """Each band's arrays, put together in the order of the rows."""
    places, arrays = zip(*((at, list(map(on_host, tensors))) for at, tensors in pieces), strict=True)
    order = np.argsort(np.concatenate(places))
    return [np.concatenate(field)[order] for field in zip(*arrays, strict=True)]


def _sums(x: Tensor) -> Tensor:
    return x.sum(axis=1, keepdims=True)


def _finite(x: Tensor) -> Tensor:
    xp = library_of(x)
    return x if xp.isfinite(x.sum()) else xp.nan_to_num(x, nan=0, posinf=0, neginf=0)


def weight_errors(
    problem: Attention, state: Softmax, how: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """The RMS of each δⱼ; and for each row the RMS error of a logit, and the weight that may underflow."""
    xp, weights, format = library_of(state.lse), _finite(state.weights), weight_format(problem, how)
    largest_score = xp.sqrt(_sums(state.q**2)) * (weights @ _finite(xp.sqrt(_sums(state.k**2))))
    logit = _finite(abs(state.peak))
    sizes = largest_score + (xp.minimum(logit, largest_score) + 1) * math.sqrt(problem.dim) + 2 * logit
    # tanh may be the hardware's, which has 11 good bits.
    tanh = xp.clip(largest_score, 0, problem.softcap) * 2.0**13 / 4 if problem.softcap else 0
    logit_error = _finite(constants.LOGIT_ERROR * (sizes + tanh))
    errors, lost = (
        weights * xp.sqrt((constants.ROUNDING_RMS * format.epsilon) ** 2 + logit_error**2),
        0 * logit,
    )
    if STATED_P in how and how[STATED_P].largest_is_one:
        errors = xp.where(state.logits == state.peak, weights * logit_error, errors)
    if state.flips is not None:
        errors = errors + weights * xp.expm1(xp.clip(state.flips, 0, 1))
    if (least := underflow_step(problem, state, how)) is not None:
        errors = xp.maximum(errors, (state.logits < state.peak) * xp.minimum(weights, least / math.sqrt(12)))
        lost = _sums(weights * (weights < least / 2))
    return errors, logit_error, lost


def _waves(logits: Tensor, format: Format) -> Iterator[Tensor]:
    """Samples of δⱼ over its RMS.

    A rounding error is a sawtooth in the logit, with one tooth for each step of P, so keys whose logits are equal
    or close err together. The teeth's width depends on the kernel's scale; a sine and a cosine stand for each.
    """
    xp = library_of(logits)
    teeth = xp.asarray(xp.clip(logits, -1e30, 1e30) * 2.0 ** min(format.mantissa_bits, 10), dtype=xp.float32)
    for pair in range(_WAVE_PAIRS):
        # The golden ratio spreads the widths over a binade, with no two in a simple ratio.
        angles = teeth * (2 * math.pi * 2 ** ((0.5 + pair * (math.sqrt(5) - 1) / 2) % 1))
        yield from (_finite(wave(angles)) * math.sqrt(2) for wave in (xp.sin, xp.cos))


@functools.lru_cache(maxsize=4)
def _signs(keys: int) -> Array:
    return np.random.default_rng(0).integers(0, 2, (keys, _PRINT_WIDTH), np.int8).astype(np.float32) * 2 - 1


def _terms(problem: Attention, band: Band, state: Softmax, how: Mapping[str, Any], z: float) -> _Terms:
    xp, format = library_of(state.lse), weight_format(problem, how)
    w, v = _finite(state.weights), _finite(state.v)
    o, running = product_and_running(w, v)
    errors, logit_error, lost = weight_errors(problem, state, how)
    squares = errors**2
    relative = xp.sqrt((constants.ROUNDING_RMS * format.epsilon) ** 2 + logit_error**2)

    # Independent errors. Columns count by how little they err, so that an outlier channel does not set the gain.
    expected = squares @ v**2
    products = w**2 @ v**2 if STATED_P in how else expected / relative**2
    direction = _finite(o / expected) * (abs(o) >= FP32.min_positive)
    direction = _finite(direction / _sums(direction * o))
    b = direction @ v.T
    weighted = squares * b
    gain_variance, weight_variance = _sums(weighted * b), _sums(squares)
    variance = xp.clip(expected - 2 * o * (weighted @ v) + o**2 * gain_variance, 0, None)
    # A kernel that sums the rounded P has bⱼ − 1 in place of bⱼ. Its largest p is exact.
    shifted = xp.where(state.logits == state.peak, 0, b - 1)
    gain_variance = xp.maximum(gain_variance, _sums(squares * shifted**2))
    half_step = format.epsilon / 2 + z * logit_error

    # Errors that keys share, from samples. Most inputs have none, and the first pair of waves shows that.
    signs = xp.asarray(_signs(1 << (len(v) - 1).bit_length())[: len(v)], device=v.device)
    prints, coherence = [], xp.ones_like(lost)
    together, sum_together, noise_together = 0 * lost, 0 * lost, 0 * o
    for count, wave in enumerate(_waves(state.logits - state.lse, format), 1):
        deltas = errors * wave
        sample = deltas @ v
        gain = _sums(sample * direction)
        together, sum_together = together + gain**2, sum_together + _sums(deltas) ** 2
        noise_together = noise_together + (sample - gain * o) ** 2
        if count <= 2:
            unit = _finite(deltas / xp.sqrt(weight_variance))
            prints.append(xp.asarray(xp.asarray(unit, dtype=xp.float32) @ signs, dtype=xp.float64))
        excess = (
            xp.maximum(_finite(together / gain_variance), _finite(sum_together / weight_variance)) / count
        )
        coherence = _finite(noise_together / (variance + expected * 1e-9)).mean(axis=1, keepdims=True) / count
        excess = xp.maximum(excess, coherence)
        if (
            count == 2
            and len(w) >= 16
            and excess.mean() < 1 + 8 / math.sqrt(len(w))
            and xp.amax(excess) < z**2
        ):
            together, sum_together, noise_together, coherence = 0 * lost, 0 * lost, 0 * o, 0 * lost
            break
    # An estimate from so few samples is believed where it is well above the formula.
    coherence = xp.clip(coherence, 1, None)
    variance = xp.maximum(variance * coherence, noise_together / count / 2)
    sigma = xp.sqrt(xp.maximum(gain_variance * coherence, together / count))
    expected = xp.maximum(expected * coherence, (together / count - gain_variance) * o**2 + expected * 0.5)

    # Under its usual scale P loses weights that are next to nothing, which shows in a column that is too.
    least = format.min_positive / 2.0 ** (format.max_exponent * (format.bits <= 8))
    variance = variance + least**2 * (o**2).mean(axis=1, keepdims=True)

    # No δⱼ exceeds half a step. Equal keys can all reach that, but then add up to no more than one key does.
    reach = xp.maximum(_sums(errors * abs(b)), _sums(errors * abs(shifted)))
    chance = z * constants.WORST_BINADE
    limit = xp.minimum(chance * sigma, reach * half_step / relative)
    limit = xp.minimum(limit, half_step + chance * xp.sqrt(gain_variance * coherence))

    # Where the scores lie on a lattice, as integers do, p has the same few values and errors in every row.
    p_per_weight = _finite(xp.exp(state.lse - state.peak)) * 2.0 ** min(format.max_exponent, 64)
    p = w * p_per_weight
    # What equal keys share in one row, they may share in all.
    shared = xp.sqrt(xp.clip(together / count - 4 * gain_variance, 0, None))
    if problem.v_descale is not None and problem.v_descale.ndim == 3:
        # A kernel may fold each key's descale into P. The largest p then errs alike in every row that has that key.
        significands = _finite(band.v_descale / xp.exp2(xp.floor(xp.log2(band.v_descale)))).T
        folded = _finite(rounded(significands, format) / significands - 1)
        shared = shared + _sums(w * b * (state.logits == state.peak) * folded)

    keys = _sums(xp.ones_like(w) * (state.logits > -np.inf))
    # The sum of the weights is a float32 sum too, and the sink's logit is no more exact than the others.
    sum_error = constants.CUT_PER_PRODUCT * (keys / 4 + 8) + z * logit_error * _finite(
        xp.exp(band.sink - state.lse)
    )
    # A fast exp does not give exactly 1 for the largest weight, which then has one rounding error in every row.
    fast_exp = constants.FAST_EXP_ERROR * (format.bits <= 16) * xp.amax(w, axis=1, keepdims=True)
    bias = constants.ROUNDING_BIAS * format.epsilon**2 + fast_exp
    # Weights below float32's normal range may be flushed, and so may sums.
    flushed = FP32.min_normal * keys
    if (band.sink - xp.amax(state.logits, axis=1, keepdims=True) > -math.log(FP32.min_normal) / 2).any():
        flushed = flushed + FP32.min_normal * ((xp.ones_like(w) * (state.logits > -np.inf)) @ abs(v))
    drift = cut_by_matrix_unit(running, products, keys) + _finite(flushed)
    weight_sigma = xp.sqrt(xp.maximum(weight_variance, sum_together / count))
    rounded_sum = xp.minimum(chance * weight_sigma, _sums(errors) * half_step / relative) + bias + lost
    return _Terms(
        centre=o
        if w is state.weights and v is state.v
        else weighted_sum(state.weights, state.v, band.hidden),
        # Where float32 may overflow on the way, a careful kernel can give anything.
        variance=xp.where(
            xp.maximum(running * xp.exp(state.lse - state.peak), abs(state.peak)) < 2.0**110, variance, np.inf
        ),
        drift=drift,
        expected=expected,
        products=xp.sqrt(products),
        prints=xp.hstack(prints),
        roundings=1 - (logit_error / relative) ** 2,
        lse=state.lse,
        lse_limit=z * logit_error + sum_error,
        lse_rounding=-xp.log1p(-xp.clip(rounded_sum, 0, 1)),
        direction=direction,
        sigma=sigma,
        limit=limit,
        gain_drift=bias + lost + sum_error,
        gain_sample=_finite(_sums((rounded(p, format) - p) * b) / p_per_weight) + shared,
    )
