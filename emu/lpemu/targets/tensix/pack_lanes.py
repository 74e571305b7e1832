"""The packer and the block formats, on int32 blocks that hold float32 bits. One row is one shared exponent."""

from lpemu.formats.lanes import EXPONENT_FIELD, SIGN_BIT
from lpemu.native.compiler import compiled
from lpemu.native.simd import Block, convert, f32, i32, largest, minimum, view, where
from lpemu.targets.routines.tensix_lanes import BF16_BITS, MAGNITUDE, field_of, shifted_up, significand_of
from lpemu.targets.tensix.jobs import BY_HOST, BY_PACKER

_SMALLEST_NORMAL = 1 << 23
_NEGATIVE_INFINITY = SIGN_BIT | EXPONENT_FIELD


@compiled
def _rounded_away(bits: Block, dropped: int) -> Block:
    """NaN becomes Inf, and what rounds to less than the smallest normal becomes +0."""
    magnitude = (minimum(bits & MAGNITUDE, EXPONENT_FIELD) + (1 << (dropped - 1))) & (-1 << dropped)
    return where(magnitude < _SMALLEST_NORMAL, 0, magnitude | (bits & SIGN_BIT))


@compiled
def packed(dst: Block) -> Block:
    """Dst as Float16_b."""
    return _rounded_away(dst, 16)


@compiled
def _before_sharing(bits: Block, route: int, dst_bits: int) -> Block:
    if route == BY_HOST:
        return bits
    if route == BY_PACKER:
        return _rounded_away(where(field_of(bits) == 0, 0, bits) if dst_bits == 16 else bits, 17)
    return packed(bits) if dst_bits == 16 else bits & BF16_BITS


@compiled
def bfp_encoded(bits: Block, width: int, route: int, dst_bits: int) -> tuple[int, Block]:
    """The shared exponent and the codes of one face row."""
    bits = _before_sharing(bits, route, dst_bits)
    shared = largest(field_of(bits))
    gap = shared - field_of(bits)
    if route == BY_HOST:
        # Bits shifted out by the alignment are lost before the rounding, whose ties go to even.
        kept, dropped = significand_of(bits) >> minimum(gap, 31), 25 - width
        magnitude = (kept + ((1 << (dropped - 1)) - 1) + ((kept >> dropped) & 1)) >> dropped
        magnitude = minimum(magnitude, (1 << (width - 1)) - 1)
    else:
        magnitude = minimum(shifted_up(significand_of(bits) >> 16, gap + 1), 127) >> (8 - width)
    return shared, where((bits < 0) & (magnitude != 0), magnitude | (1 << (width - 1)), magnitude)


@compiled
def bfp_decoded(shared: int, codes: Block, width: int) -> Block:
    """A negative zero code is −Inf, and an exponent that falls below zero wraps."""
    negative, magnitude = codes >= 1 << (width - 1), codes & ((1 << (width - 1)) - 1)
    bits = (view(convert(magnitude, f32), i32) + ((shared - 125 - width) << 23)) & MAGNITUDE
    return where(
        magnitude == 0, where(negative, _NEGATIVE_INFINITY, magnitude), where(negative, bits | SIGN_BIT, bits)
    )


@compiled
def in_buffer(dst: Block, width: int, dst_bits: int) -> Block:
    """The values that the packer leaves in a buffer whose elements are `width` bits wide."""
    if width == 16 or (width == 32 and dst_bits == 16):
        return packed(dst)
    if width == 32:
        return dst
    shared, codes = bfp_encoded(dst, width, BY_PACKER, dst_bits)
    return bfp_decoded(shared, codes, width)
