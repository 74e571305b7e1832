"""The Triton kernels. After the rotation they compute in float64, as the CPU's routines do."""

from dataclasses import dataclass

import triton
import triton.language as tl

from lpemu.formats.scheme import Scheme

_EXPONENT_FIELD = tl.constexpr(0x7FF << 52)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """All that is fixed when `narrow` is compiled."""

    scheme: Scheme
    # The rows and columns of one program, and of the pieces of them that have one scale.
    rows: int
    columns: int
    piece_rows: int
    piece_columns: int
    # A tile's rows and columns, if its extremes come from a table; 0 if each piece is a whole tile.
    tile_rows: int = 0
    tile_columns: int = 0
    # The levels of the rotation before the rounding, and of that which undoes it.
    levels: int = 0
    levels_back: int = 0
    # Whether it only finds the rotated tensor's largest magnitude.
    finds_peak: bool = False

    def __repr__(self) -> str:
        """Triton's cache is keyed by this, and two formats of the user's may have one name."""
        return str(vars(self) | {"scheme": self.scheme.fields})


@triton.jit
def _wide(number: tl.constexpr) -> tl.tensor:
    return tl.full((), number, tl.float64)


@triton.jit
def _single(x: tl.tensor) -> tl.tensor:
    """A float64 product or quotient of float32 values, rounded again, is what float32 gives."""
    return x.to(tl.float32).to(tl.float64)


@triton.jit
def _binade(x: tl.tensor, carry: tl.constexpr = 0) -> tl.tensor:
    return ((x.to(tl.int64, bitcast=True) + carry) & _EXPONENT_FIELD).to(tl.float64, bitcast=True)


@triton.jit
def _rounded(
    size: tl.tensor, format: tl.constexpr, rounding: tl.constexpr, is_negative: tl.tensor, words: tl.tensor
) -> tl.tensor:
    """A magnitude, saturating. NaN stays."""
    size = tl.where(size > _wide(format.max), _wide(format.max), size)
    step = tl.maximum(_binade(size), _wide(format.min_normal)) * _wide(format.epsilon)
    # Adding a power of two whose last place is the step lets the adder round.
    anchor = step * _wide(2.0**52)
    found = (size + anchor) - anchor
    if rounding != "nearest_even":
        found = tl.where(found > size, found - step, found)
        rest = size - found
        if rounding == "nearest_away":
            found = tl.where(2 * rest >= step, found + step, found)
        if rounding == "up":
            found = tl.where((rest > 0) & ~is_negative, found + step, found)
        if rounding == "down":
            found = tl.where((rest > 0) & is_negative, found + step, found)
        if rounding == "stochastic":
            found = tl.where(rest >= step * (1 - words * _wide(2.0**-32)), found + step, found)
    return found


@triton.jit
def _tensor_scale(peak_pointer: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    if scheme.tensor_scale == "auto":
        ideal = tl.load(peak_pointer).to(tl.float64) / _wide(scheme.format.max * scheme.scale_format.max)
        return tl.where(ideal == 0, _wide(1), _single(tl.maximum(ideal, _wide(2.0**-126))))
    elif scheme.tensor_scale is None:
        return _wide(1)
    else:
        return _wide(scheme.tensor_scale)


@triton.jit
def _scales(peaks: tl.tensor, outer: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    """As in `formats/blocks.py`. Inf or NaN gives NaN."""
    rule: tl.constexpr = scheme.scale_rule
    if rule == "nearest" and scheme.reciprocal:
        ideal = _single(_single(peaks / _wide(scheme.format.max)) / outer)
    elif rule == "nearest" or rule == "rceil":
        ideal = peaks / (_wide(scheme.format.max) * outer)
    else:
        to_even: tl.constexpr = 1 << (51 - scheme.format.mantissa_bits)
        carry: tl.constexpr = 0 if rule == "floor" else (1 << 52) - 1 if rule == "ceil" else to_even
        ideal = _binade(peaks / outer, carry) * _wide(2.0**-scheme.format.max_exponent)
    format: tl.constexpr = scheme.scale_format
    least = _wide(format.min_positive if scheme.subnormal_scales else format.min_normal)
    rounding: tl.constexpr = "up" if rule == "rceil" else "nearest_even"
    return _rounded(tl.maximum(ideal, least), format, rounding, peaks < 0, 0) + peaks * 0


@triton.jit
def _butterflies(x: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    shape: tl.constexpr = x.shape
    for level in tl.static_range(levels):
        first, second = tl.split(
            tl.permute(tl.reshape(x, (x.numel >> (level + 1), 2, 1 << level)), (0, 2, 1))
        )
        x = tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), shape)
    return x * tl.full((), 1 / (1 << levels) ** 0.5, tl.float32)


@triton.jit
def _largest(pieces: tl.tensor) -> tl.tensor:
    """Of magnitudes that are not negative. As integers, NaN is the largest of them."""
    bits = tl.max(tl.max(pieces.to(tl.int32, bitcast=True), 3, keep_dims=True), 1, keep_dims=True)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def narrow(
    x_pointer: tl.tensor,
    out_pointer: tl.tensor,
    extremes_pointer: tl.tensor,
    peak_pointer: tl.tensor,
    words_pointer: tl.tensor,
    signs_pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_columns: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    program: tl.constexpr,
) -> None:
    """x is [matrices, rows, columns]. The output, the words and the table [matrices, tiles, 2] are contiguous."""
    scheme: tl.constexpr = program.scheme
    across, down = tl.cdiv(out_columns, program.columns), tl.cdiv(rows, program.rows)
    number = tl.program_id(0)
    matrix = (number // (across * down)).to(tl.int64)
    first_row, first_column = number // across % down * program.rows, number % across * program.columns
    row = (first_row + tl.arange(0, program.rows)[:, None]).to(tl.int64)
    column = first_column + tl.arange(0, program.columns)[None, :]
    places = matrix * matrix_stride + row * row_stride + column.to(tl.int64) * column_stride
    x = tl.load(x_pointer + places, (row < rows) & (column < columns), 0.0).to(tl.float32)
    if program.levels + program.levels_back > 0:
        signs = tl.load(signs_pointer + column % scheme.rotate)
    if program.levels > 0:
        x = _butterflies(x * signs, program.levels)

    places, inside = (matrix * rows + row) * out_columns + column, (row < rows) & (column < out_columns)
    counts: tl.constexpr = (program.rows // program.piece_rows, program.columns // program.piece_columns)
    shape: tl.constexpr = (counts[0], program.piece_rows, counts[1], program.piece_columns)
    x = tl.reshape(x, shape)
    if program.finds_peak:
        tl.atomic_max(out_pointer, tl.max(tl.abs(x).to(tl.int32, bitcast=True)))
    else:
        words = 0
        if scheme.is_random:
            words = tl.reshape(tl.load(words_pointer + places, inside, 0).to(tl.uint32).to(tl.float64), shape)
        if scheme.scale_format is None:
            x = _with_sign(x, tl.abs(x).to(tl.float64), words, scheme).to(tl.float32) + x * 0
        else:
            if program.tile_rows > 0:
                tiles_down, tiles_across = (
                    tl.cdiv(rows, program.tile_rows),
                    tl.cdiv(out_columns, program.tile_columns),
                )
                i = (first_row + tl.arange(0, counts[0]) * program.piece_rows) // program.tile_rows
                j = (first_column + tl.arange(0, counts[1]) * program.piece_columns) // program.tile_columns
                i, j = (
                    tl.minimum(i, tiles_down - 1)[:, None, None, None],
                    tl.minimum(j, tiles_across - 1)[None, None, :, None],
                )
                entry = extremes_pointer + ((matrix * tiles_down + i) * tiles_across + j) * (
                    1 + scheme.has_zero_point
                )
                high = tl.load(entry).to(tl.float32)
                low = tl.load(entry + scheme.has_zero_point).to(tl.float32)
            elif scheme.has_zero_point:
                high, low = _largest(tl.where(x <= 0, 0.0, tl.abs(x))), _largest(tl.where(x < 0, -x, 0.0))
            else:
                high = _largest(tl.abs(x))
                low = high
            x = _scaled(x, high, low, _tensor_scale(peak_pointer, scheme), words, scheme)
        x = tl.reshape(x, (program.rows, program.columns))
        if program.levels_back > 0:
            x = _butterflies(x, program.levels_back) * signs
        tl.store(out_pointer + places, x.to(out_pointer.dtype.element_ty), inside)


@triton.jit
def _with_sign(x: tl.tensor, quotients: tl.tensor, words: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    """The rounded magnitudes, with the signs of x."""
    format: tl.constexpr = scheme.format
    rounding: tl.constexpr = scheme.rounding
    is_negative = x.to(tl.int32, bitcast=True) < 0
    found = _rounded(quotients, format, rounding, is_negative, words)
    if format.specials == "fnuz":
        is_negative = is_negative & (found != 0)
    return found * tl.where(is_negative, _wide(-1), _wide(1))


@triton.jit
def _scaled(
    x: tl.tensor, high: tl.tensor, low: tl.tensor, outer: tl.tensor, words: tl.tensor, scheme: tl.constexpr
) -> tl.tensor:
    """As in `formats/storing.py`. `high` is the largest magnitude; with a zero point, `low` is that below zero."""
    sizes, peaks = tl.abs(x).to(tl.float64), (high + low if scheme.has_zero_point else high).to(tl.float64)
    scales = _scales(peaks, outer, scheme)
    if scheme.reciprocal:
        factors = tl.minimum(_single(_single(1 / outer) / scales), _wide((2 - 2.0**-23) * 2.0**127))
        quotients = (tl.abs(x) * factors.to(tl.float32)).to(tl.float64)
    elif scheme.has_zero_point or scheme.scale_format.bits == 32:
        scales = tl.where(peaks == 0, _wide(1), scales)
        quotients = tl.math.div_rn(tl.abs(x), scales.to(tl.float32)).to(tl.float64)
    elif scheme.scale_format.mantissa_bits == 0 and scheme.tensor_scale is None:
        quotients = sizes * (1 / scales)
    else:
        quotients = sizes / (scales * outer)
    found = _with_sign(x, quotients, words, scheme)
    if scheme.has_zero_point:
        format: tl.constexpr = scheme.format
        points = _rounded(_single(low.to(tl.float64) / scales), format, "nearest_even", low < 0, 0)
        found = tl.minimum(tl.maximum(found + points, _wide(0)), _wide(scheme.format.max)) - points
    return (found * (scales * outer)).to(tl.float32)


@triton.jit
def draw_words(
    words_pointer: tl.tensor,
    table_pointer: tl.tensor,
    pairs: tl.tensor,
    levels: tl.tensor,
    size: tl.constexpr,
) -> None:
    """numpy's PCG64, where each lane leaps to its own place in the stream. O'Neill (2014), and Brown (1994).

    The table holds the first state, and then the multiplier and the increment of 1, 2, 4, ... steps; low half first.
    """
    index = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    zeros = tl.zeros((size,), tl.uint64)
    low, high = zeros + _entry(table_pointer, 0), zeros + _entry(table_pointer, 1)
    for level in range(levels):
        at = 2 + 4 * level
        times, plus = _entry(table_pointer, at), _entry(table_pointer, at + 2)
        next_low = low * times + plus
        next_high = tl.umulhi(low, zeros + times) + low * _entry(table_pointer, at + 1) + high * times
        next_high += _entry(table_pointer, at + 3) + (next_low < plus).to(tl.uint64)
        leaps = ((index + 1) >> level) & 1 != 0
        low, high = tl.where(leaps, next_low, low), tl.where(leaps, next_high, high)
    mixed, turn = low ^ high, high >> 58
    pair = (mixed >> turn) | (mixed << ((64 - turn) & 63))
    tl.store(words_pointer + index, pair.to(tl.int64, bitcast=True), index < pairs)


@triton.jit
def _entry(table_pointer: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load(table_pointer + at).to(tl.uint64, bitcast=True)
