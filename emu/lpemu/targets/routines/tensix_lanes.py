"""The Tensix matrix unit's element-wise arithmetic, on int32 blocks that hold float32 bits.

A term (t, e) is a signed integer and a biased exponent, worth t·2^(e − 150). docs/tensix.md gives the rules.
"""

from lpemu.formats.lanes import EXPONENT_FIELD, SIGN_BIT
from lpemu.native.compiler import compiled
from lpemu.native.simd import Block, any_lane, convert, f32, fma, full, i32, maximum, minimum, view, where
from lpemu.targets.product import TensixMode

MAGNITUDE = 0x7FFFFFFF
BF16_BITS = -1 << 16
_FRACTION = 0x7FFFFF
# SrcA keeps ten bits of significand: the last bit of a tf32 never reaches the multiplier.
_SRC_A_BITS, _SRC_B_BITS = -1 << 14, -1 << 13
_HIGH_A_BITS, _HIGH_B_BITS = -1 << 19, -1 << 17
# Between these sums of two exponent fields, the last phase stays above zero and an anchor stays finite.
_LEAST_TAME_FIELDS, _MOST_TAME_FIELDS = 140, 360
# A partial product has 12 bits, so this share of it breaks a tie and moves nothing else across one.
HAIR = 2.0**-14
# Every term lies below 2^29, so a longer shift gives zero as well.
_LONGEST_SHIFT = 30
# The places that an 11-bit significand lies above the last place of a 24-bit one.
TERM_SHIFT = 13


@compiled
def field_of(bits: Block) -> Block:
    """The exponent field."""
    return (bits >> 23) & 0xFF


@compiled
def significand_of(bits: Block) -> Block:
    """24 bits with the hidden one, or zero for a zero or a subnormal."""
    return where(bits & EXPONENT_FIELD == 0, 0, (bits & _FRACTION) | (_FRACTION + 1))


@compiled
def shifted_up(n: Block, places: Block) -> Block:
    """n / 2^places to nearest, with ties toward +infinity."""
    places = minimum(places, _LONGEST_SHIFT)
    return (n + ((1 << places) >> 1)) >> places


@compiled
def signed(magnitude: Block, bits: Block) -> Block:
    return where(bits < 0, -magnitude, magnitude)


@compiled
def phase_drop(phase: int) -> int:
    """How far a phase's products lie below those of phase 0, in bits."""
    return 5 * (phase & 1) + 7 * (phase >> 1)


@compiled
def _to_narrow_grid(n: Block) -> Block:
    return (n + (1 << (TERM_SHIFT - 1))) & (-1 << TERM_SHIFT)


@compiled
def aligned(mode: TensixMode, term: Block, places: Block) -> Block:
    """A term as the accumulator adds it, `places` below the largest exponent."""
    units = shifted_up(term, places)
    return _to_narrow_grid(units) if mode.dst_bits == 16 else units


@compiled
def aligned_dst(mode: TensixMode, dst: Block, top: Block) -> Block:
    """Dst's own ties go away from zero, so its magnitude is what is rounded."""
    return signed(aligned(mode, significand_of(dst), top - field_of(dst)), dst)


@compiled
def _encoded(total: Block, field: Block, bits: Block) -> Block:
    """The sign of `total` and the fraction of `bits`. The result is never NaN, subnormal or −0."""
    bits = where(field >= 255, EXPONENT_FIELD, (bits & _FRACTION) | (field << 23))
    return where((total == 0) | (field <= 0), 0, bits | (total & SIGN_BIT))


@compiled
def normalised(mode: TensixMode, total: Block, top: Block) -> Block:
    """The new Dst for the term (total, top)."""
    magnitude = abs(total)
    # Where this conversion rounds up to a power of two, so does the rounding that follows.
    length = field_of(view(convert(magnitude, f32), i32)) - 126
    dropped = maximum(length - (mode.dst_bits - 8), 0)
    bits = view(convert(shifted_up(magnitude, dropped) << dropped, f32), i32)
    field = (bits >> 23) + (top - 150)
    if mode.minus_one_defect:
        field = where(total == -1, top + 4, field)
    return _encoded(total, field, bits)


@compiled
def accumulated(mode: TensixMode, term: Block, exponent: Block, dst: Block) -> Block:
    top = maximum(exponent, field_of(dst))
    return normalised(mode, aligned(mode, term, top - exponent) + aligned_dst(mode, dst, top), top)


@compiled
def src_a_part(significand: Block, low: int) -> Block:
    """The five bits of a 24-bit significand that the multiplier takes from SrcA."""
    return (significand >> 14) & 31 if low else significand >> 19


@compiled
def src_b_part(significand: Block, low: int) -> Block:
    """The seven bits that it takes from SrcB."""
    return (significand >> 10) & 0x78 if low else significand >> 17


@compiled
def multiplied(mode: TensixMode, a: Block, b: Block, dst: Block, first_phase: int) -> Block:
    """ELWMUL, once for each phase from `first_phase` to the mode's last."""
    a_bits, b_bits = significand_of(a), significand_of(b)
    exponent = where((a_bits == 0) | (b_bits == 0), 0, field_of(a) + field_of(b) - 127)
    for phase in range(first_phase, mode.phases):
        product = src_a_part(a_bits, phase & 1) * src_b_part(b_bits, phase >> 1)
        lowered = maximum(exponent - phase_drop(phase), 0)
        dst = accumulated(mode, where(lowered == 0, 0, signed(product << TERM_SHIFT, a ^ b)), lowered, dst)
    return dst


@compiled
def _narrowed(x: Block) -> Block:
    """To bf16, ties away from zero."""
    return view((view(x, i32) + 0x8000) & BF16_BITS, f32)


@compiled
def _plus_phase(mode: TensixMode, dst: Block, product: Block, hair: Block) -> Block:
    if mode.dst_bits == 32:
        return dst + product
    # The anchor's last place lies ten bits below Dst's leading one, and the hair sends ties upward.
    anchor = view((view(dst, i32) & EXPONENT_FIELD) + (TERM_SHIFT << 23 | 1 << 22), f32)
    return _narrowed(dst + (fma(product, hair, anchor) - anchor))


@compiled
def _tame_product(mode: TensixMode, a: Block, b: Block) -> Block:
    """Where no phase under- or overflows, float32 holds each partial product and each sum exactly."""
    whole_a, whole_b = view(a & _SRC_A_BITS, f32), view(b & _SRC_B_BITS, f32)
    if mode.phases == 4 and mode.dst_bits == 32:
        return whole_a * whole_b
    high_a, high_b = view(a & _HIGH_A_BITS, f32), view(b & _HIGH_B_BITS, f32)
    low_a, low_b = whole_a - high_a, whole_b - high_b
    hair = where((a ^ b) < 0, full(1 - HAIR, f32, 1), 1 + HAIR)
    dst = high_a * high_b if mode.dst_bits == 32 else _narrowed(high_a * high_b)
    if mode.phases > 1:
        dst = _plus_phase(mode, dst, low_a * high_b, hair)
    if mode.phases > 2:
        dst = _plus_phase(mode, dst, high_a * low_b, hair)
    if mode.phases > 3:
        dst = _plus_phase(mode, dst, low_a * low_b, hair)
    return dst


@compiled
def product_of(mode: TensixMode, a: Block, b: Block) -> Block:
    """All phases of ELWMUL on a cleared Dst."""
    a_field, b_field = field_of(a), field_of(b)
    zero, fields = minimum(a_field, b_field) == 0, a_field + b_field
    wild = (fields < _LEAST_TAME_FIELDS) | (fields > _MOST_TAME_FIELDS) | (maximum(a_field, b_field) == 255)
    if any_lane(wild & ~zero):
        return multiplied(mode, a, b, full(0, i32, 1), 0)
    return where(zero, 0, view(_tame_product(mode, a, b), i32))


@compiled
def _adder(a: Block, b: Block) -> tuple[Block, Block]:
    """The sum of two 11-bit significands, in units of the larger operand's last place, and its exponent."""
    top = maximum(field_of(a), field_of(b))
    left = signed(shifted_up(significand_of(a) >> TERM_SHIFT, top - field_of(a)), a)
    right = signed(shifted_up(significand_of(b) >> TERM_SHIFT, top - field_of(b)), b)
    return left + right, top


@compiled
def added(mode: TensixMode, a: Block, b: Block, dst: Block) -> Block:
    """ELWADD."""
    total, top = _adder(a, b)
    return accumulated(mode, total << TERM_SHIFT, top, dst)


@compiled
def sum_of(mode: TensixMode, a: Block, b: Block) -> Block:
    """ELWADD on a cleared Dst, where nothing needs aligning."""
    total, top = _adder(a, b)
    magnitude = convert(abs(total), f32)
    bits = view(magnitude if mode.dst_bits == 32 else _narrowed(magnitude), i32)
    return _encoded(total, (bits >> 23) + (top - 137), bits)


@compiled
def as_dst(mode: TensixMode, bits: Block) -> Block:
    """What Dst holds when it is loaded with a float32. A 16-bit Dst takes the nearest bf16, ties to even."""
    if mode.dst_bits == 32:
        return bits
    magnitude = minimum(bits & MAGNITUDE, MAGNITUDE & BF16_BITS)
    return ((magnitude + 0x7FFF + ((magnitude >> 16) & 1)) & BF16_BITS) | (bits & SIGN_BIT)
