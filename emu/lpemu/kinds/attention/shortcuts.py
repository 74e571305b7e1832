"""Attention's shortcuts: the forms that each takes, and their replay on a band of rows."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpemu.core.prediction import Form, Statement
from lpemu.formats.blocks import Quantized
from lpemu.formats.devices import Device, Tensor, library_of, on_host, rounded, step
from lpemu.formats.operands import is_integer
from lpemu.formats.panels import Panels
from lpemu.formats.record import BF16, FP16, FP32, TF32, Format
from lpemu.judge import constants
from lpemu.judge.noise import finite, row_sums
from lpemu.judge.sums import coarse_error, coarse_forms, coarse_statement, sixteen_bit_formats
from lpemu.kinds.attention.emulate.plan import LOG2_E, make_plan, p_factor, p_format
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.recipe import ResolvedAttention
from lpemu.kinds.attention.truth import Band, logits_of, softmax_with_sink, weighted_sum

# Not a shortcut: the size of a recipe's own rounding of P.
STATED_P = "stated P"
# The running maximum of a replay moves after this many keys. A kernel's moves at nearly the same ones.
_KEY_TILE = 64


class StatedP(NamedTuple):
    format: Format
    # The factor that P carries, if P can underflow.
    factor: float | None
    # Whether the largest p of a row is always 1, which no last bit of a score can change.
    largest_is_one: bool


class Prescale(NamedTuple):
    # The scale, with or without log2(e); and the format that it is held in.
    factor: float
    held_in: Format


class Scores(NamedTuple):
    format: Format
    # Whether the product is rounded before it is scaled; and the logit again, after its maximum is taken off.
    rounds_product: bool
    rounds_difference: bool = False
    # A kernel that uses exp2 may hold the logits times log2(e).
    factor: float = 1.0
    # False where the product is widened to float32 at once.
    rounds_logits: bool = True


class RoundedP(NamedTuple):
    factor: float
    # P is relative to the running maximum of tiles in rising order (1), in falling order (−1), or to the LSE (0).
    order: int
    sums_rounded: bool


def formats_of(problem: Attention) -> tuple[Format, Format, Format]:
    """Those of Q, K and V. A kernel can do no better with float64 inputs than to round them to float32."""
    q, k, v = (
        x.format if isinstance(x, Quantized) else FP32 if x.itemsize > 2 else problem.formats[n]
        for n, x in enumerate(problem.inputs)
    )
    return q, k, v


def weight_format(problem: Attention, forms: Mapping[str, Any]) -> Format:
    """P is an operand of the second product. A V that is narrower than Q is widened for it."""
    q, _, v = formats_of(problem)
    widens = q.bits > v.bits and not is_integer(problem.q)
    format: Format = forms[STATED_P].format if STATED_P in forms else q if widens else v
    return TF32 if format == FP32 and "tf32" in forms else format


def forms_for(problem: Attention) -> Iterator[Form]:
    (q, k, v), p = formats_of(problem), weight_format(problem, {})
    halves = sixteen_bit_formats(q, problem.out_format)
    if q != FP32 and not is_integer(problem.q):
        for factor in (problem.softmax_scale, problem.softmax_scale * LOG2_E):
            if math.frexp(factor)[0] != 0.5:
                yield from (Form("prescaled-q", Prescale(factor, held_in)) for held_in in {FP32: 0, q: 0})
        if problem.k_descale is not None or problem.v_descale is not None:
            yield Form("dequantized-kv")
    for half in halves:
        scores = (
            Scores(half, True),
            Scores(half, False),
            Scores(half, False, factor=LOG2_E),
            Scores(half, True, True),
            Scores(half, True, rounds_logits=False),
        )
        yield from (Form("scores-16-bit", how) for how in scores)
        yield from (
            Form("accumulator-16-bit", (half, tile), False, half.epsilon / 4) for tile in (16, 32, 64, 128)
        )
        yield Form("splits-16-bit", half, False)
    if FP32 in (q, k, v):
        yield from (Form("tf32", truncate) for truncate in (False, True))
    if p.bits < 32:
        yield from (
            Form("p-truncated", RoundedP(2.0**p.max_exponent, order, False), False) for order in (1, -1)
        )
    if p.exponent_bits < 8:
        for factor in (1, 2.0 ** (p.max_exponent - 1), 2.0**p.max_exponent) if p.bits <= 8 else (1,):
            for order, sums_rounded in ((1, False), (-1, False), (1, True), (0, False)):
                yield Form("unscaled-p", RoundedP(factor, order, sums_rounded), False)
    if q.bits <= 8 and k.bits <= 8:
        yield from coarse_forms(max(problem.dim, problem.key_columns), may_fall=True)


def _shortcuts_of(recipe: ResolvedAttention) -> dict[str, bool]:
    return {
        "prescaled-q": recipe.prescale_q != "none",
        "dequantized-kv": recipe.dequantize_kv,
        "scores-16-bit": recipe.score_format != "fp32",
        "accumulator-16-bit": recipe.accumulator_format != "fp32",
        "splits-16-bit": recipe.split_format != "fp32",
    }


def statement(problem: Attention, recipe: ResolvedAttention) -> Statement:
    format = p_format(problem, recipe)
    underflows = recipe.p_scaling != "group" and format.exponent_bits < 8
    stated = StatedP(format, p_factor(problem, recipe) if underflows else None, not recipe.lazy_rescale)
    statement = Statement(
        rounding=recipe.out_rounding,
        forms=(Form(STATED_P, stated),),
        accepts=frozenset(name for name, is_taken in _shortcuts_of(recipe).items() if is_taken),
        unsteady=bool(recipe.lazy_rescale),
        marks_empty_rows=recipe.marks_empty_rows,
    )
    return (
        coarse_statement(statement, make_plan(problem, recipe).units.qk, 0)
        if problem.formats[0].bits <= 8
        else statement
    )


class Softmax(NamedTuple):
    # With their descales, and Q with the scale too.
    q: Tensor
    k: Panels
    v: Panels
    logits: Tensor
    weights: Tensor
    lse: Tensor
    peak: Tensor
    # [rows, keys]: how far each logit moves if a rounding that lies at a tie goes the other way.
    flips: Tensor | None


def norms(rows: Tensor) -> Tensor:
    return library_of(rows).sqrt(row_sums(rows, rows))


def _through_float32(x: Tensor, format: Format) -> Tensor:
    return rounded(rounded(x, FP32), format)


def softmax(problem: Attention, band: Band, forms: Mapping[str, Any], device: Device) -> Softmax:
    """The weights of a kernel that takes these shortcuts on the way to them."""
    xp, formats, scale = library_of(band.q), formats_of(problem), problem.softmax_scale
    q, k, v = band.q, band.k.real, band.v.real
    if "prescaled-q" in forms:
        factor, held_in = forms["prescaled-q"]
        held = float(rounded(np.array([factor]), held_in)[0])
        q = _through_float32(q * held, formats[0]) / factor
    if "dequantized-kv" in forms:
        k, v = (x.mapped(_through_float32, formats[0]) for x in (k, v))
    if "tf32" in forms:
        q = rounded(q, TF32, forms["tf32"])
        k, v = (x.mapped(rounded, TF32, forms["tf32"]) for x in (k, v))
    q = q * band.q_descale * scale
    scores, flips = k.dots(q), None
    if "coarse-accumulator" in forms:
        held_q, held_k = _operand_formats(problem, *formats[:2])
        rising = forms["coarse-accumulator"]._replace(falling=False)
        error = band.k.elements.each(lambda keys: coarse_error(band.q, keys.T, (held_q, held_k), rising), 1)
        scores = scores + device.put(error) * band.q_descale * band.k.descale.T * scale
    if "scores-16-bit" in forms:
        sizes = norms(q) * k.mapped(norms).whole().T
        error = 8 * constants.LOGIT_ERROR * (sizes + abs(scores) * math.sqrt(problem.dim))
        low, logits, high = (
            _narrow_logits(problem, band, scores + side * error, forms["scores-16-bit"])
            for side in (-1, 0, 1)
        )
        flips = xp.nan_to_num(xp.maximum(abs(high - logits), abs(logits - low)), nan=0, posinf=0)
    else:
        logits = logits_of(problem, band, scores)
    return Softmax(q, k, v, logits, *softmax_with_sink(logits, band.sink), flips)


def _narrow_logits(problem: Attention, band: Band, scores: Tensor, how: Scores) -> Tensor:
    xp, scale = library_of(scores), problem.softmax_scale
    if how.rounds_product:
        scores = rounded(rounded(scores / scale, how.format) * float(np.float32(scale)), FP32)
    if not how.rounds_logits:
        return logits_of(problem, band, scores)
    scores = rounded(scores * how.factor, how.format) / how.factor
    logits = rounded(logits_of(problem, band, scores) * how.factor, how.format) / how.factor
    if not how.rounds_difference:
        return logits
    peak = xp.nan_to_num(xp.maximum(xp.amax(logits, axis=1, keepdims=True), band.sink), neginf=0)
    return rounded(logits - peak, how.format) + peak


def _operand_formats(problem: Attention, first: Format, second: Format) -> tuple[Format, Format]:
    """bf16 holds any narrow element with its block scale."""
    return (BF16, BF16) if problem.descales == "mx" else (first, second)


def output(problem: Attention, band: Band, forms: Mapping[str, Any], device: Device) -> tuple[Tensor, Tensor]:
    """The output and the LSE of a kernel that takes these shortcuts, and otherwise rounds nothing."""
    state, format = softmax(problem, band, forms, device), weight_format(problem, forms)
    xp, weights, lse = library_of(state.lse), state.weights, state.lse
    for name in forms.keys() & {"unscaled-p", "p-truncated"}:
        unit = _unit_weight(band, state, forms[name].order, _KEY_TILE, device) / forms[name].factor
        p = xp.where(unit > 0, weights / unit, 0)
        coarse = rounded(p, format, truncate=name == "p-truncated") * unit
        # Rounding a normal p to nearest is a careful kernel's own noise.
        changed = coarse if name == "p-truncated" else xp.where(p < format.min_normal, coarse, weights)
        total = 1 + (changed - weights).sum(axis=1, keepdims=True) * forms[name].sums_rounded
        weights, lse = changed / total, lse + xp.log(total)
    out, v = weighted_sum(weights, state.v, band.hidden), state.v.mapped(finite)
    # A kernel's accumulators hold sums of p·v with p relative to the largest, and V without its descale.
    largest_descale = xp.clip(xp.amax(band.v.descale), FP32.min_positive, None)
    unit = xp.nan_to_num(xp.exp(state.peak - state.lse), posinf=1) * largest_descale
    # Scaled by groups, no p underflows; and a unit that floors takes a whole place from each tiny product.
    unbounded = dataclasses.replace(FP32, mantissa_bits=format.mantissa_bits)
    if "coarse-accumulator" in forms and format.bits <= 8:
        p = xp.nan_to_num(weights * largest_descale / unit)
        codes = rounded(p, unbounded) * band.v.descale.T / largest_descale
        held = BF16, _operand_formats(problem, format, formats_of(problem)[2])[1]
        out = out + device.put(coarse_error(codes, band.v.elements, held, forms["coarse-accumulator"])) * unit
    if "accumulator-16-bit" in forms:
        half, tile = forms["accumulator-16-bit"]
        units, total = xp.nan_to_num(_unit_weight(band, state, 1, tile, device)), 0 * out
        codes = rounded(xp.nan_to_num(weights / units), unbounded) * units
        for first in range(0, len(v), tile):
            keys, held = slice(first, first + tile), units[:, first, None] * largest_descale
            total = rounded(xp.nan_to_num((total + v.part(keys).after(codes[:, keys])) / held), half) * held
        out = out + total - v.after(codes)
    if "splits-16-bit" in forms:
        for half in (slice(0, len(v) // 2), slice(len(v) // 2, None))[len(v) < 2 :]:
            share = weights[:, half].sum(axis=1, keepdims=True)
            part = xp.nan_to_num(v.part(half).after(weights[:, half]) / share)
            out = out + (rounded(part, forms["splits-16-bit"]) - part) * share
    return out, lse


def _unit_weight(band: Band, state: Softmax, order: int, tile: int, device: Device) -> Tensor:
    """The weight of a key whose p is 1 when the kernel reaches it. `order` is as in RoundedP."""
    if not order:
        return library_of(state.lse).ones_like(state.lse)
    logits = on_host(state.logits)
    tiles = np.maximum.reduceat(logits, np.arange(0, logits.shape[1], tile), axis=1)
    running = np.maximum.accumulate(tiles[:, ::order], axis=1)[:, ::order]
    peaks = np.maximum(running, on_host(band.sink)).repeat(tile, axis=1)[:, : logits.shape[1]]
    return device.put(np.exp(peaks - on_host(state.lse)))


class Underflow(NamedTuple):
    # The step between subnormal values of P, as a weight.
    step: Tensor
    # Whether the sum of the weights that vanish may be missing too. Where scales by groups could save them, that
    # is the shortcut unscaled-p, and only the noise of the rounding is a careful kernel's.
    loses_weight: bool


def underflow(problem: Attention, state: Softmax, forms: Mapping[str, Any]) -> Underflow | None:
    """Unless a recipe says otherwise, P has the largest scale that its format holds. No kernel scales fp16."""
    xp, format = library_of(state.lse), weight_format(problem, forms)
    factor = forms[STATED_P].factor if STATED_P in forms else 1 if format == FP16 else None
    is_avoidable = factor is None and format.exponent_bits >= 4
    if is_avoidable and (STATED_P in forms or format.bits > 8):
        return None
    least = step(xp.zeros_like(state.lse), format) / (factor or format.max / 2)
    # A sink's logit has no place in P, so it need not set the scale.
    peak = xp.amax(state.logits, axis=1, keepdims=True) if is_avoidable else state.peak
    return Underflow(least * xp.nan_to_num(xp.exp(peak - state.lse), posinf=0), not is_avoidable)
