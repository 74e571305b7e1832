"""AlignedSum and ExactSum with every parameter free, as their records describe them.

A probe can fit combinations that no known GPU has, and this is what the compiled kernels are held to there.
"""

import math
from functools import partial

from reference.exact import F32, POINT, add, cut, f32, fixed, flushed, from_bits, lead, narrow
from reference.matrix_units import (
    Instruction,
    Number,
    exponent_in,
    ieee_special,
    products_of,
    rdna_special,
    runs,
)


def _top(rule, exponents):
    return max([-POINT if rule.lowest_exponent is None else rule.lowest_exponent, *exponents])


def _with_early_c(rule, products, c):
    grid = (
        _top(rule, [p.exponent for p in products if p.value] + [exponent_in(F32, c)] * (c != 0)) - rule.bits
    )
    return sum(cut(fixed(term), grid, rule.cut) for term in [c, *(p.value for p in products)])


def _with_late_c(rule, products, c):
    late, count, c_exponent = rule.late_c, rule.groups, exponent_in(F32, c)
    groups = (
        [products[n::count] for n in range(count)] if rule.interleaved else runs(products, rule.step // count)
    )
    tops = [_top(rule, [p.exponent for p in group if p.value]) for group in groups]
    sums = [
        sum(cut(fixed(p.value), top - rule.bits, rule.cut) for p in group)
        for group, top in zip(groups, tops, strict=True)
    ]
    if late.join_bits:
        merged = 0
        for count, part in enumerate(sums, 1):
            grid = max(tops[:count]) - late.join_bits
            merged = cut(merged, grid, late.cut) + cut(part, grid, late.cut)
        total = cut(merged, c_exponent - late.sum_bits, late.cut)
    elif late.merge_groups:
        merged = sum(cut(part, max(tops) - rule.bits, late.cut) for part in sums)
        total = cut(merged, c_exponent - late.sum_bits, late.cut)
    else:
        total = sum(
            cut(part, max(max(tops) - rule.bits, c_exponent - late.sum_bits), late.cut) for part in sums
        )
    if late.c_drop is None or c_exponent >= max(tops) - late.c_drop:
        total += cut(fixed(c), max(tops) - late.c_bits, late.cut)
    if late.total_bits is None or total == 0:
        return total
    return cut(total, max(lead(total), -126) - late.total_bits, late.cut)


def _step(unit, products, c):
    rule, nan = unit.rule, from_bits(unit.nan)
    if getattr(rule, "products_overflow", False):
        products = [p._replace(value=p.value * math.inf) if abs(p.value) >= 2.0**128 else p for p in products]
    if unit.operand_nan is None:
        special = ieee_special([c, *(p.value for p in products)], nan)
    else:
        special = rdna_special(products, c, nan, from_bits(unit.operand_nan))
    if special:
        return special
    c = flushed(c) if unit.flush_sums else c
    if rule.family == "exact":
        total = fixed(c) + sum(fixed(p.value) for p in products)
    else:
        total = (_with_late_c if rule.late_c else _with_early_c)(rule, products, c)
    result = narrow(
        total, F32._replace(fraction_bits=getattr(rule, "result_bits", None) or 23), rule.rounding
    )
    result = flushed(result) if unit.flush_sums else result
    return result if unit.negative_zero else result or 0.0


def _operand(unit, x, scale):
    if unit.widen_to == "fp16" and x.value:
        x = Number(x.value, max(math.frexp(x.value)[1] - 1, -14))
    if x.is_subnormal and unit.subnormal_operands != "keep":
        x = x._replace(value=0.0)
    return (
        Number(x.value * scale.value, x.exponent + scale.exponent)
        if unit.scaling == "products" and scale
        else x
    )


def _run(unit, products, c, scales=None):
    """One partial sum, or one step if the unit has none."""
    pairs = scales or [None] * len(products)
    a = [_operand(unit, p.a, pair and pair.a) for p, pair in zip(products, pairs, strict=True)]
    b = [_operand(unit, p.b, pair and pair.b) for p, pair in zip(products, pairs, strict=True)]
    total = 0.0 if unit.partial_k else c
    for members in runs(products_of(a, b), unit.rule.step):
        total = _step(unit, members, total)
    if not unit.partial_k:
        return total
    if scales and unit.scaling != "products":
        first, second = scales[0].a.value, scales[0].b.value
        total = (
            f32(f32(total * first) * second) if unit.scaling == "a_then_b" else f32(total * first * second)
        )
    total = add(total, c)
    return from_bits(unit.nan) if math.isnan(total) else total


def instruction(unit):
    """For `matrix_units.dot`. The accumulator is float32, and terms are single products."""
    order = unit.order or tuple(range(unit.depth))
    return Instruction(partial(_run, unit), unit.partial_k or unit.rule.step, order)
