"""The hardware's 2^x in integers, on float32 bits.

The tables are data that no formula gives, so the caller hands them in. AMD's checksums of its silicon
and our capture of Hopper vouch for them.
"""

import decimal
import math
from fractions import Fraction

from reference.exact import bits_of, f32, flushed, from_bits

ONE, INFINITY = 0x3F800000, 0x7F800000


def _nearest(value, shift):
    return round(Fraction(value, 2**shift))


def rdna(bits, coefficients):
    """`v_exp_f32` as AMD's rocjitsu models it: a cubic on each of 32 intervals, rounded in stages."""
    x = from_bits(bits)
    if math.isnan(x):
        return bits | 1 << 22
    if abs(x) < 2.0**-24:
        return ONE
    if x >= 128 or x < -126:
        return INFINITY if x > 0 else 0
    t = math.floor(abs(x) * 2**29)
    t = -t - 1 if x < 0 else t
    c0, c1, c2, c3 = coefficients[t // 2**24 % 32]
    f = t % 2**24
    u = f // 64
    p = c1 * f
    linear = _nearest(p, 24) if p >= 2**47 else _nearest(p, 23) // 2
    w = _nearest(128 * c2 + c3 * u, 7) * (u * u // 2**12)
    curved = 2 * _nearest(w, 24) if w >= 2**47 else _nearest(w, 23)
    return (t // 2**29 + 126) * 2**23 + _nearest(256 * (c0 + linear) + curved, 13)


def nvidia(bits, result_in_unit_interval):
    """`ex2.approx.ftz.f32`, given the function from i to the result's bits for x = i·2^-23 in [0, 1)."""
    x = from_bits(bits)
    if math.isnan(x):
        return 0x7FFFFFFF
    t = math.floor(min(abs(flushed(x)), 200) * 2**23)
    if x < 0:
        t = -t if t % 2**23 == 0 else -t - 1
    return bits_of(flushed(f32(math.ldexp(from_bits(result_in_unit_interval(t % 2**23)), t // 2**23))))


def rounded(bits):
    """The correctly rounded value, without subnormal results."""
    x = from_bits(bits)
    if math.isnan(x):
        return bits | 1 << 22
    power = decimal.Context(prec=40).power(2, decimal.Decimal(max(min(x, 200), -200)))
    return bits_of(flushed(f32(float(power))))
