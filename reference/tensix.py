"""The Tensix matrix unit, packer and block formats, one value at a time in Python integers.

Values are float32 bit patterns; a bf16 is one whose low half is zero. A term (t, e) is worth t·2^(e − 150).
The rules are those of Tenstorrent's simulator, ttsim, as docs/tensix.md states them.
"""

from fractions import Fraction
from typing import NamedTuple

SIGN, INFINITY = 1 << 31, 0x7F800000
PHASES = {0: 1, 2: 2, 3: 3, 4: 4}


class Core(NamedTuple):
    wormhole: bool
    fidelity: int
    dst_bits: int


def up(n, k):
    """n / 2^k to nearest, ties toward +infinity."""
    return n * 2**-k if k <= 0 else (2 * n + 2**k) // 2 ** (k + 1)


def away(n, k):
    return -up(-n, k) if n < 0 else up(n, k)


def fields(bits):
    return -1 if bits & SIGN else 1, bits >> 23 & 255, bits % 2**23


def operand(bits):
    """Sign, exponent field and 11-bit significand."""
    sign, exponent, fraction = fields(bits)
    return sign, exponent, 1024 + fraction // 2**13 if exponent else 0


def accumulate(core, terms, dst):
    sign, dst_exponent, fraction = fields(dst)
    top = max(dst_exponent, *(exponent for _, exponent in terms))
    units = [up(term, top - exponent) for term, exponent in terms]
    kept = away(sign * (2**23 + fraction), top - dst_exponent) if dst_exponent else 0
    if core.dst_bits == 16:
        units, kept = [2**13 * up(term, 13) for term in units], 2**13 * away(kept, 13)
    total = kept + sum(units)
    if top == 0 or total == 0:
        return 0
    precision, length = 24 if core.dst_bits == 32 else 8, abs(total).bit_length()
    significand, exponent = up(abs(total), length - precision), top + length - 24
    if significand == 2**precision:
        significand, exponent = significand // 2, exponent + 1
    if core.wormhole and total == -1:
        exponent = top + 4
    if exponent <= 0:
        return 0
    magnitude = exponent * 2**23 + significand * 2 ** (24 - precision) - 2**23
    return (SIGN if total < 0 else 0) | min(magnitude, INFINITY)


def partial_product(a, b, phase):
    """For a in SrcA and b in SrcB: the product of the phase's parts, and its exponent."""
    (a_sign, a_exponent, a_bits), (b_sign, b_exponent, b_bits) = operand(a), operand(b)
    if a_exponent == 0 or b_exponent == 0:
        return 0, 0
    a_part = a_bits // 2 % 32 if phase in (1, 3) else a_bits // 64
    b_part = 8 * (b_bits % 16) if phase in (2, 3) else b_bits // 16
    return a_sign * b_sign * a_part * b_part, a_exponent + b_exponent - 127 - (0, 5, 7, 12)[phase]


def multiply(core, a, b, dst=0, phases=None):
    for phase in range(PHASES[core.fidelity]) if phases is None else phases:
        product, exponent = partial_product(a, b, phase)
        dst = accumulate(core, [(product * 2**13, exponent) if exponent > 0 else (0, 0)], dst)
    return dst


def add(core, a, b, dst=0):
    operands = operand(a), operand(b)
    top = max(exponent for _, exponent, _ in operands)
    total = sum(away(sign * bits, top - exponent) for sign, exponent, bits in operands)
    return accumulate(core, [(total * 2**13, top)], dst)


def dot(core, left, right, dst=0):
    """A row of the left matrix, which goes to SrcB, with a column of the right one."""
    pairs = [*zip(right, left, strict=True), *[(0, 0)] * (-len(left) % 32)]
    for tile in range(0, len(pairs), 32):
        for phase in range(PHASES[core.fidelity]):
            for half in (tile, tile + 16):
                groups = pairs[half : half + 8], pairs[half + 8 : half + 16]
                dst = accumulate(core, [_group_term(group, phase) for group in groups], dst)
    return dst


def _group_term(pairs, phase):
    products = [partial_product(a, b, phase) for a, b in pairs]
    top = max(exponent for _, exponent in products)
    return (2**13 * sum(away(n, top - exponent) for n, exponent in products), top) if top > 0 else (0, 0)


def pack(dst, dropped=16):
    magnitude = up(min(dst % SIGN, INFINITY), dropped) * 2**dropped
    return 0 if magnitude < 2**23 else magnitude | dst & SIGN


def bfp_encode(row, width, route, dst_bits):
    """The shared exponent and the codes of 16 values."""
    if route == "packer":
        row = [0 if dst_bits == 16 and fields(bits)[1] == 0 else pack(bits, 17) for bits in row]
    elif route == "precise":
        row = [pack(bits) if dst_bits == 16 else bits - bits % 2**16 for bits in row]
    shared, codes = max(fields(bits)[1] for bits in row), []
    for sign, exponent, fraction in map(fields, row):
        if exponent == 0:
            magnitude = 0
        elif route == "host":
            aligned = (2**23 + fraction) // 2 ** (shared - exponent)
            magnitude = min(round(Fraction(aligned, 2 ** (25 - width))), 2 ** (width - 1) - 1)
        else:
            magnitude = min(127, up(128 + fraction // 2**16, shared - exponent + 1)) // 2 ** (8 - width)
        codes.append(magnitude + (2 ** (width - 1) if sign < 0 and magnitude else 0))
    return shared, codes


def bfp_decode(shared, code, width):
    negative, magnitude = divmod(code, 2 ** (width - 1))
    if magnitude == 0:
        return SIGN | INFINITY if negative else 0
    widened = magnitude * 2 ** (8 - width)
    zeros = 7 - widened.bit_length()
    return negative * SIGN + (shared - zeros) % 256 * 2**23 + (widened * 2 ** (zeros + 1) - 128) * 2**16


def tile_index(row, column):
    return 512 * (row // 16) + 256 * (column // 16) + 16 * (row % 16) + column % 16


def _through_bfp(values, format, route, dst_bits):
    width = int(format[3])
    rows = [bfp_encode(values[j : j + 16], width, route, dst_bits) for j in range(0, len(values), 16)]
    return [bfp_decode(shared, code, width) for shared, codes in rows for code in codes]


def _from_dst(core, values, format):
    if format.startswith("Bfp"):
        return _through_bfp(values, format, "packer", core.dst_bits)
    return values if format == "Float32" and core.dst_bits == 32 else [pack(bits) for bits in values]


def rope_head(core, x, cos, sin, formats):
    """One head of one token. The sine is unsigned, and `formats` names each circular buffer's by its index.

    The host writes an input into a Float16_b buffer as it is, so such an input must be bf16.
    """
    as_tf32 = core.dst_bits == 32 and set(formats.values()) == {"Float32"}

    def unpacked(values):
        return [bits - bits % 2 ** (13 if as_tf32 else 16) for bits in values]

    def written(values, index):
        shares = formats[index].startswith("Bfp")
        return unpacked(_through_bfp(values, formats[index], "host", 32) if shares else values)

    def staged(left, right, index):
        products = [multiply(core, a, b) for a, b in zip(left, right, strict=True)]
        return unpacked(_from_dst(core, products, formats[index]))

    rotated, half = len(cos), len(cos) // 2
    own, partner = written(x, 0), written(x[half:rotated] + x[:half], 1)
    signed_sin = [bits ^ SIGN for bits in sin[:half]] + sin[half:]
    first, second = staged(own[:rotated], written(cos, 2), 4), staged(partner, written(signed_sin, 3), 5)
    sums = [add(core, u, v) for u, v in zip(first, second, strict=True)]
    return _from_dst(core, sums + [add(core, bits, 0) for bits in own[rotated:]], formats[16])
