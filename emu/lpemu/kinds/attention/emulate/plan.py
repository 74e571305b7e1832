"""Everything about an emulation that is decided before the loop: the stages that a fault may replace."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import cast, to_float32
from lpemu.formats.operands import widened
from lpemu.formats.record import E8M0, Format, get_format
from lpemu.kinds.attention.alibi import alibi_centres, alibi_sign
from lpemu.kinds.attention.emulate.job import Positions, Rows
from lpemu.kinds.attention.emulate.units import Units, choose_units
from lpemu.kinds.attention.emulate.walk import Walk, walk
from lpemu.kinds.attention.mask import visible
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.recipe import ResolvedAttention

LOG2_E = 1.4426950408889634
_ONE = np.float32(1)
_FLOAT32_MIN_NORMAL = np.float32(2.0**-126)


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Attention
    recipe: ResolvedAttention
    units: Units
    # Arrays of [batch, heads, queries] and of [batch, queries].
    rows: Rows
    positions: Positions
    walk: Walk
    # The sink logits that a merge of splits adds, per row.
    merged_sink: Array | None


def is_biased(problem: Attention) -> bool:
    return not (problem.bias is None and problem.alibi is None and problem.softcap is None)


def in_log2_units(problem: Attention, recipe: ResolvedAttention) -> bool:
    """Whether scores become logits before the maximum is taken. Otherwise c is applied in the exponent."""
    return recipe.scale_scores or is_biased(problem)


def p_format(problem: Attention, recipe: ResolvedAttention) -> Format:
    return get_format(recipe.p_format or problem.widened.formats[2])


def p_factor(problem: Attention, recipe: ResolvedAttention) -> float:
    """The constant factor that P carries."""
    if recipe.p_scaling not in ("fixed", "offset"):
        return 1.0
    format = p_format(problem, recipe)
    return recipe.p_factor or min(
        format.max if recipe.p_scaling == "fixed" else 2.0**format.max_exponent, 2.0**64
    )


def _scale(problem: Attention, recipe: ResolvedAttention) -> np.float32:
    if problem.scale is None and recipe.default_scale == "float32":
        return np.float32(np.float32(1) / np.sqrt(np.float32(problem.dim)))
    return np.float32(problem.softmax_scale)


def _multiplier(scale: np.float32, recipe: ResolvedAttention, q: Any = _ONE, k: Any = _ONE) -> Any:
    if recipe.multiplier_order == "log2e_last":
        return q * k * scale * np.float32(LOG2_E)
    if recipe.multiplier_order == "scale_first":
        return (np.float64(LOG2_E) * (scale * q * k)).astype(np.float32)
    plain = np.float32(float(scale) * LOG2_E)
    return plain * q * k if recipe.multiplier_order == "in_turn" else plain * (q * k)


def base_multiplier(problem: Attention, recipe: ResolvedAttention, q: Any = _ONE, k: Any = _ONE) -> Any:
    """c, with these descales. What a prescaled Q already holds is left out."""
    if recipe.prescale_q == "scale_log2e":
        return q * k
    return _multiplier(_ONE if recipe.prescale_q == "scale" else _scale(problem, recipe), recipe, q, k)


def _as_multiplied(problem: Attention, recipe: ResolvedAttention) -> Attention:
    """With the operands that reach the matrix unit."""
    problem = problem.widened
    if recipe.prescale_q == "none" and not recipe.dequantize_kv:
        return problem
    if isinstance(problem.q, Quantized):
        raise ValueError(f"{recipe} has prescale_q or dequantize_kv, which take no MX inputs")
    format, fields = problem.formats[0], dict[str, Any]()
    if recipe.prescale_q != "none":
        scale = _scale(problem, recipe)
        factor = scale if recipe.prescale_q == "scale" else _multiplier(scale, recipe)
        fields["q"] = cast(to_float32(problem.q) * factor, format)
    for name in "kv" if recipe.dequantize_kv else "":
        fields[name] = widened(getattr(problem, name), format, problem.descales_of(name))
        fields[f"{name}_descale"] = None
    return dataclasses.replace(problem, **fields)


def times_log2_e(x: Array) -> Array:
    return (x.astype(np.float64) * LOG2_E).astype(np.float32)


def make_plan(problem: Attention, recipe: ResolvedAttention) -> Plan:
    problem = _as_multiplied(problem, recipe)
    _check_descales(problem, recipe)
    units = choose_units(problem, recipe, p_format(problem, recipe))
    rows = _rows(problem, recipe)
    merged_sink = None
    if recipe.splits > 1 and problem.sink is not None:
        merged_sink = np.broadcast_to(problem.sink[:, None], problem.lse_shape)
    return Plan(problem, recipe, units, rows, _positions(problem), walk, merged_sink)


def _is_per_block(descale: Array | None) -> bool:
    return descale is not None and descale.ndim == 3


def _check_descales(problem: Attention, recipe: ResolvedAttention) -> None:
    if (
        _is_per_block(problem.q_descale)
        and recipe.q_block_descale == "multiplier"
        and problem.q_block % recipe.row_tile
    ):
        raise ValueError(
            f"q_block is {problem.q_block}, but {recipe} applies one Q descale to a tile of {recipe.row_tile} "
            f"rows; use a multiple of {recipe.row_tile}"
        )
    if problem.v_descale is None or problem.v_descale.ndim < 3:
        return
    keys = recipe.p_group if recipe.v_block_descale == "e8m0" else recipe.key_tile
    if problem.kv_block % keys:
        raise ValueError(
            f"kv_block is {problem.kv_block}, but {recipe} applies one V descale to {keys} keys; "
            f"use a multiple of {keys}"
        )
    if recipe.v_block_descale == "e8m0":
        lossy = (np.frexp(problem.v_descale)[0] != 0.5) | (problem.v_descale < E8M0.min_positive * 2)
        if lossy.any():
            place = tuple(np.argwhere(lossy)[0].tolist())
            raise ValueError(
                f"v_descale{list(place)} is {problem.v_descale[place]!s}, not a power of two: {recipe} passes "
                "per-block V descales as E8M0 scale operands, which would silently truncate it; "
                "quantize V with powers of two, as --quantize bs does"
            )


def _rows(problem: Attention, recipe: ResolvedAttention) -> Rows:
    def settle(x: Array) -> Array:
        return x * (np.abs(x) >= _FLOAT32_MIN_NORMAL) if recipe.flush_subnormals else x

    rows = Rows(*np.ones((len(Rows._fields), *problem.lse_shape), np.float32))
    group, factor = problem.heads // problem.kv_heads, np.float32(p_factor(problem, recipe))
    q_factor, k_factor = np.ones((2, *problem.lse_shape), np.float32)
    for index, (batch, queries, _) in enumerate(problem.sequences):
        place = (batch, slice(None), queries.slice)
        if problem.q_descale is not None:
            on_scores = recipe.q_block_descale == "scores" and problem.q_descale.ndim == 3
            (rows.score_descale if on_scores else q_factor)[place] *= problem.descale_along("q", index)
        for descale, destination in (
            (problem.k_descale, k_factor),
            (problem.v_descale, rows.final_factor),
        ):
            if descale is not None and descale.ndim < 3:
                destination[place] *= descale if descale.ndim == 0 else descale[index].repeat(group)[:, None]
        if problem.alibi is not None:
            rows.alibi_slope[place] = alibi_sign(problem.mask) * times_log2_e(problem.alibi[index, :, None])
    rows.multiplier[...] = base_multiplier(problem, recipe, q_factor, k_factor)
    if not (rows.multiplier.min() >= _FLOAT32_MIN_NORMAL and rows.multiplier.max() < math.inf):
        raise ValueError(
            f"scale × q_descale × k_descale ranges from {rows.multiplier.min()} to {rows.multiplier.max()}; "
            f"{recipe} divides by it, so it must be a positive normal float32"
        )
    if recipe.p_scaling == "fixed":
        rows.final_factor[...] /= factor
    rows.final_factor[...] = settle(rows.final_factor)

    rows.first_max[...], rows.empty_lse[...], rows.first_sum[...] = -np.inf, -np.inf, 0
    if problem.sink is not None and recipe.splits == 1:
        in_score_units = settle(problem.sink[:, None] / rows.multiplier)
        rows.empty_lse[...] = settle(in_score_units * rows.multiplier)
        rows.first_max[...] = times_log2_e(rows.empty_lse if is_biased(problem) else in_score_units)
        if recipe.scale_scores:
            rows.empty_lse[...] = problem.sink[:, None]
            rows.first_max[...] = problem.sink[:, None] * np.float32(LOG2_E)
        rows.first_sum[...] = (in_score_units > -np.inf) * (factor if recipe.p_scaling == "offset" else 1)
    if in_log2_units(problem, recipe):
        rows.to_logit[...] = rows.multiplier
        if problem.softcap is not None:
            rows.to_logit[...] *= np.float32(1 / LOG2_E)
            rows.to_logit[...] *= np.float32(1) / np.float32(problem.softcap)
        rows.multiplier[...] = 1
    return rows


def _positions(problem: Attention) -> Positions:
    batch_size, _, extent = problem.lse_shape
    table = np.zeros((len(Positions._fields), batch_size, extent), np.int32)
    for batch, queries, keys in problem.sequences:
        table[:3, batch, queries.slice] = visible(problem.mask, queries.length, keys.length)
        if problem.alibi is not None:
            table[3, batch, queries.slice] = alibi_centres(problem.mask, queries.length, keys.length)
    return Positions(*table)
