"""Each published matrix-unit algorithm, one output element at a time, and which GPU uses which.

The algorithms are the findings of Xie et al. (MMA-Sim), Khattak and Mikaitis, and AMD's rocjitsu. The
parameters are tabulated here a second time, so that a slip in a target's record shows too.

A step takes products and the accumulator c, and returns the next accumulator as a float.
"""

import functools
import math
from functools import partial
from typing import NamedTuple

from reference import rounding
from reference.exact import (
    F16,
    F32,
    POINT,
    add,
    cut,
    f32,
    fixed,
    floor,
    flushed,
    from_bits,
    lead,
    narrow,
    trunc,
)

NVIDIA_NAN = from_bits(0x7FFFFFFF)
INVALID = from_bits(0xFFC00000)
RDNA_OPERAND_NAN = from_bits(0xFFC00A3D)


class Number(NamedTuple):
    """A value, and the exponent that its own format gives it."""

    value: float
    exponent: int

    @property
    def is_subnormal(self):
        return 0 < abs(self.value) < 2.0**self.exponent


ZERO, ONE = Number(0.0, 0), Number(1.0, 0)


class Product(NamedTuple):
    """Exact, and not normalised."""

    value: float
    exponent: int
    a: Number
    b: Number


@functools.lru_cache(maxsize=1 << 17)
def number(code, format):
    field = (code >> (format.padding_bits + format.mantissa_bits)) % 2**format.exponent_bits
    return Number(float(rounding.decode(code, format)), max(field, format.subnormals) - format.bias)


def products_of(a, b):
    return [Product(x.value * y.value, x.exponent + y.exponent, x, y) for x, y in zip(a, b, strict=True)]


def exponent_in(accumulator, x):
    return max(math.frexp(x)[1] - 1, accumulator.least_exponent) if x else accumulator.least_exponent


def runs(items, length):
    return [items[start : start + length] for start in range(0, len(items), length)]


def ieee_special(values, nan):
    """The result if any term is not finite, and otherwise None."""
    special = sum(x for x in values if not math.isfinite(x))
    return None if special == 0 else nan if math.isnan(special) else special


def rdna_special(products, c, invalid, operand_nan=RDNA_OPERAND_NAN):
    if any(math.isnan(p.a.value) or math.isnan(p.b.value) for p in products):
        return operand_nan
    if math.isnan(ieee_special([p.value for p in products], math.nan) or 0):
        return invalid
    return c if math.isnan(c) else ieee_special([c, *(p.value for p in products)], invalid)


def nvidia(products, c, bits, lowest, accumulator=F32):
    """Algorithm N: c and the products are truncated together."""
    if special := ieee_special([c, *(p.value for p in products)], NVIDIA_NAN):
        return special
    exponents = [p.exponent for p in products if p.value] + [exponent_in(accumulator, c)] * (c != 0)
    grid = max([lowest, *exponents]) - bits
    total = trunc(fixed(c), grid) + sum(trunc(fixed(p.value), grid) for p in products)
    if accumulator == F16:
        return narrow(total, F16) or 0.0
    return narrow(total, F32._replace(fraction_bits=min(bits, 23)), "toward_zero") or 0.0


def nvidia_through_fp16(products, c, accumulator=F32):
    """An fp8 `mma.sync` on Hopper and B200: two chained fp16 steps from zero, and an ordinary addition."""
    widened = [Number(x.value, exponent_in(F16, x.value)) for p in products for x in (p.a, p.b)]
    products, total = products_of(widened[::2], widened[1::2]), 0.0
    for half in ((0, 1), (2, 3)):
        chosen = [p for k, p in enumerate(products) if k % 4 in half]
        total = nvidia(chosen, total, 25, -21 if accumulator == F16 else -133, accumulator)
    result = add(total, c, accumulator)
    return NVIDIA_NAN if math.isnan(result) else result


def nvidia_scaled(products, c, scales):
    """Blackwell's mxf8f6f4: the scales move the products before they are aligned."""
    moved = [
        p._replace(value=p.value * s.value, exponent=p.exponent + s.exponent)
        for p, s in zip(products, scales, strict=True)
    ]
    return nvidia(moved, c, 25, -133)


def nvidia_fp4(products, c, scales):
    """Blackwell's mxf4 and mxf4nvf4: exact sums of 16, aligned by their scales alone."""
    if special := ieee_special([c, *(s.value * 0 for s in scales)], NVIDIA_NAN):
        return special
    live = [
        (fixed(scale.value * sum(p.value for p in group)), scale.exponent)
        for group, scale in zip(runs(products, 16), scales[::16], strict=True)
        if scale.value and any(p.value for p in group)
    ]
    grid = max([-139, *(exponent for _, exponent in live)] + [exponent_in(F32, c)] * (c != 0)) - 35
    total = trunc(fixed(c), grid) + sum(trunc(term, grid) for term, _ in live)
    return narrow(total, F32, "toward_zero") or 0.0


def cdna1(products, c):
    values = [c, *(p.value for p in products)]
    return ieee_special(values, math.nan) or narrow(sum(map(fixed, values)))


def cdna2(products, c):
    def operand(x):
        return 0.0 if x.is_subnormal else x.value

    level = [flushed(f32(operand(p.a) * operand(p.b))) for p in products]
    while len(level) > 1:
        level = [flushed(add(x, y)) for x, y in runs(level, 2)]
    return flushed(add(0.0 if 0 < abs(c) < 2.0**-126 else c, level[0]))


def aligned_group(products, direction, bits=24):
    """The sum of a group's products, each cut below the largest exponent; and that exponent."""
    top = max((p.exponent for p in products if p.value), default=-POINT)
    return sum(cut(fixed(p.value), top - bits, direction) for p in products), top


def cdna3(products, c, fp8=False):
    values = [p.value * math.inf if abs(p.value) >= 2.0**128 else p.value for p in products]
    if special := ieee_special([c, *values], INVALID):
        return special
    sets = [products[::2], products[1::2]] if fp8 else [products]
    sums = [aligned_group(members, "toward_zero") for members in sets]
    products_top = max(top for _, top in sums)
    products_sum = sum(floor(total, products_top - 24) for total, _ in sums)
    return cdna_accumulate(products_sum, products_top, c, fp8)


def cdna_accumulate(products_sum, products_top, c, drops_c):
    top = max(products_top, exponent_in(F32, c))
    kept_c = 0 if drops_c and exponent_in(F32, c) < top - 25 else floor(fixed(c), top - 24)
    total = floor(products_sum, top - 32) + kept_c
    return narrow(floor(total, max(lead(total), -126) - 31)) if total else 0.0


def cdna4_wide(products, c):
    return cdna3(products, c) or 0.0


def cdna4_narrow(products, c, scales=None):
    scale = scales[0] if scales else ONE
    if special := ieee_special([c, scale.value, *(p.value for p in products)], INVALID):
        return special
    total, top = 0, -POINT
    for members in runs(products, 8):
        moved = [
            p._replace(value=p.value * scale.value, exponent=p.exponent + scale.exponent) for p in members
        ]
        part, own_top = aligned_group(moved, "toward_zero", 13)
        top = max(top, own_top)
        total = floor(total, top - 24) + floor(part, top - 24)
    return cdna_accumulate(total, top, c, drops_c=True) or 0.0


def rdna4(products, c, invalid):
    if special := rdna_special(products, c, invalid):
        return special
    sums = [aligned_group(group, "down") for group in runs(products, len(products) // 2)]
    grid = max(exponent_in(F32, c) - 26, *(top - 24 for _, top in sums))
    kept_c = 0 if abs(c) < 2.0**grid and grid > -126 else floor(fixed(c), grid)
    return narrow(kept_c + sum(floor(total, grid) for total, _ in sums)) or 0.0


def rdna3(products, c, bf16=False):
    def operand(x):
        return x._replace(value=x.value * 0) if bf16 and x.is_subnormal else x

    products, c = products_of([operand(p.a) for p in products], [operand(p.b) for p in products]), flushed(c)
    if special := rdna_special(products, c, INVALID):
        return special
    terms = [c, *(p.value for p in products)]
    if not any(terms):
        return 0.0
    grid = max([p.exponent - 24 for p in products if p.value] + [lead(fixed(t)) - 26 for t in terms if t])
    sign, count = math.copysign(1, c), 0
    for term in terms:
        units = fixed(abs(term)) >> (grid + POINT)
        count += units if math.copysign(1, term) == sign else -units - 1
    result = narrow(int(sign) * count << (grid + POINT), F32._replace(least_exponent=-POINT))
    return flushed(result) or 0.0


def fma_chain(products, c):
    for product in products:
        c = add(product.value, c)
    return c


def emulated_block(products, c, scales=None):
    """rocjitsu's stand-in for gfx1250."""
    total = fma_chain(products, 0.0)
    if scales:
        scale = scales[0]
        total = f32(f32(total * scale.a.value) * scale.b.value)
    return add(total, c)


class Instruction(NamedTuple):
    step: object
    length: int
    order: tuple = tuple(range(16))
    # Whether anything establishes the bits of a NaN result.
    nan_is_known: bool = True


def _nvidia(length, bits, lowest, accumulator):
    floor_of = {F32: lowest[0], F16: lowest[1]}
    return Instruction(
        partial(nvidia, bits=bits, lowest=floor_of[accumulator], accumulator=accumulator), length
    )


def _nvidia_instruction(gpu, kind, accumulator, block):
    if gpu == "sm70":
        return _nvidia(4, 23, (-POINT, -19), accumulator)
    if gpu in ("sm75", "sm80", "sm89"):
        length, bits = {"tf32": (4, 24), "narrow": (16, 13)}.get(kind, (8, 24))
        return _nvidia(length, bits, (-132, -20), accumulator)
    if kind != "narrow":
        return _nvidia(8 if kind == "tf32" else 16, 25, (-133, -21), accumulator)
    if gpu.endswith("-mma"):
        return Instruction(partial(nvidia_through_fp16, accumulator=accumulator), 32)
    if block:
        return Instruction(nvidia_scaled, 32)
    return _nvidia(32, 13 if gpu == "sm90" else 25, (-133, -21), accumulator)


def _amd_instruction(gpu, kind, block, bits):
    if kind == "fp32":
        return Instruction(fma_chain, 1, nan_is_known=False)
    if gpu == "gfx1250":
        return Instruction(emulated_block, block or 32, nan_is_known=False)
    if gpu == "gfx950":
        return Instruction(cdna4_wide, 8) if bits > 8 else Instruction(cdna4_narrow, 16 if bits == 8 else 32)
    if gpu == "gfx908":
        return Instruction(cdna1, 4 if kind == "fp16" else 2, nan_is_known=False)
    if gpu == "gfx90a":
        return Instruction(cdna2, 4, nan_is_known=False)
    if gpu == "gfx942":
        return Instruction(partial(cdna3, fp8=kind == "narrow"), {"tf32": 4, "narrow": 16}.get(kind, 8))
    if gpu == "gfx1100":
        return Instruction(partial(rdna3, bf16=kind == "bf16"), 2)
    if kind == "narrow":
        return Instruction(partial(rdna4, invalid=RDNA_OPERAND_NAN), 8)
    wave32 = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)
    order = {"gfx1201": tuple(range(16)), "gfx1201-wave32": wave32}[gpu]
    return Instruction(partial(rdna4, invalid=INVALID), 4, order)


def instruction(gpu, a_format, b_format, accumulator=F32, block=None):
    """How a GPU multiplies these formats, with a scale per `block` elements if that is given."""
    kind = "narrow" if a_format.bits <= 8 else a_format.name
    if gpu.startswith("gfx"):
        return _amd_instruction(gpu, kind, block, max(a_format.bits, b_format.bits))
    if block and a_format.name == b_format.name == "e2m1":
        return Instruction(nvidia_fp4, 64)
    return _nvidia_instruction(gpu, kind, accumulator, block)


def dot(instruction, a, b, c=0.0, scales=None):
    """c + Σ a·b through a chain of steps. `scales` are A's and B's scale for each k.

    K is padded with zeros to whole instructions, which take 16 elements or one step, whichever is more.
    """
    padding = -len(a) % math.lcm(instruction.length, len(instruction.order))

    def steps(products):
        ordered = [run[k] for run in runs(products, len(instruction.order)) for k in instruction.order]
        return runs(ordered, instruction.length)

    product_steps = steps(products_of([*a, *[ZERO] * padding], [*b, *[ZERO] * padding]))
    if scales is None:
        for products in product_steps:
            c = instruction.step(products, c)
        return c
    scale_steps = steps(products_of(*([*side, *side[-1:] * padding] for side in scales)))
    for products, step_scales in zip(product_steps, scale_steps, strict=True):
        c = instruction.step(products, c, scales=step_scales)
    return c
