"""Hypothesis strategies for values and tensors of any format, aimed at the places where rounding goes wrong.

A tensor is drawn as a few choices and a seed, from which numpy fills it. That is fast at any size, and the
choices still shrink.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, code_dtype
from lpemu.formats.blocks import Quantized, quantize
from lpemu.formats.convert import cast, decode
from lpemu.formats.record import Format, FormatLike, get_format
from lpemu.native.float_mode import ieee_mode

T = TypeVar("T")
Shape: TypeAlias = Sequence[int] | st.SearchStrategy[tuple[int, ...]]

# Where a value lies from a code: in steps of the format toward the next code, then in ulps of its own dtype.
_OFFSETS = np.array([(0, 0), (0.5, 0), (0.5, -1), (0.5, 1), (0, -1), (0, 1), (0.25, 0), (0.75, 0)])
_SPECIALS = (math.inf, -math.inf, math.nan)
_FAR_AWAY = 3**25
FILLS = ("normal", "integers", "wide", "sparse", "edges")


def _up_to(most: int) -> st.SearchStrategy[int]:
    """Whole numbers from 0, drawn from a range where no constant lies.

    Hypothesis mixes in numbers that it finds in the source of imported modules. A seed would then give other
    cases after any edit or import.
    """
    return st.integers(_FAR_AWAY, _FAR_AWAY + most).map(lambda number: number - _FAR_AWAY)


def generators() -> st.SearchStrategy[np.random.Generator]:
    """Freshly seeded numpy generators."""
    return _up_to(2**16 - 1).map(np.random.default_rng)


def weighted(*choices: tuple[T, int]) -> st.SearchStrategy[T]:
    """Each choice in proportion to its weight. Shrinks toward the first."""
    return st.sampled_from([choice for choice, weight in choices for _ in range(weight)])


@st.composite
def lengths(draw: st.DrawFn, most: int, edges: Sequence[int], multiple: int = 1, least: int = 1) -> int:
    """Multiples of `multiple` from `least` to `most`; half of them lie on or next to a multiple of an edge."""
    low, high = -(-least // multiple), most // multiple
    if high < low:
        raise ValueError(f"no multiple of {multiple} lies from {least} to {most}")
    length = (low + draw(_up_to(high - low))) * multiple
    edge = draw(st.sampled_from([0] * len(edges) + list(edges)))
    if edge:
        length = max(round(length / edge), 1) * edge + draw(st.sampled_from([0, 1, -1])) * multiple
    return min(max(length // multiple, low), high) * multiple


def _edge_codes(format: Format) -> list[int]:
    """Zero, the ends of the subnormals and of the normals, and the codes around 1, all without padding."""
    first_normal, one = 1 << format.mantissa_bits, format.bias << format.mantissa_bits
    edges = (0, 1, first_normal - 1, first_normal, one - 1, one, format.max_code - 1, format.max_code)
    return sorted({min(max(code, 0), format.max_code) for code in edges})


def _decoded(format: Format, codes: Array) -> Array:
    return decode((codes << format.padding_bits).astype(code_dtype(format)), format).astype(np.float64)


@ieee_mode
def _near(format: Format, codes: Array, offsets: Array, dtype: npt.DTypeLike) -> Array:
    value, fraction, ulps = _decoded(format, codes), *_OFFSETS[offsets].T
    exponent = np.where(value == 0, format.min_exponent, np.frexp(value)[1] - 1).clip(format.min_exponent)
    with np.errstate(over="ignore", under="ignore"):
        point = (value + fraction * np.ldexp(format.epsilon, exponent)).astype(dtype)
        moved = np.nextafter(point, np.where(ulps > 0, np.inf, 0).astype(dtype))
    return np.asarray(np.where(ulps == 0, point, moved).clip(max=np.finfo(point.dtype).max))


@st.composite
def numbers(
    draw: st.DrawFn, format: FormatLike, *, specials: bool = True, dtype: npt.DTypeLike = np.float32
) -> float:
    """Numbers to round to `format`, each of them a `dtype`.

    They are its own values, the ties between them, and the neighbours of both, most often among the
    subnormals and at the overflow threshold. `specials` adds the infinities and NaN.
    """
    format = get_format(format)
    if specials and draw(weighted((False, 9), (True, 1))):
        return draw(st.sampled_from(_SPECIALS))
    code = draw(st.sampled_from(_edge_codes(format)) | _up_to(format.max_code))
    value = float(
        _near(format, np.array([code]), np.array([draw(st.integers(0, len(_OFFSETS) - 1))]), dtype)[0]
    )
    return -value if format.signed and draw(st.booleans()) else value


def _random_codes(rng: np.random.Generator, format: Format, count: int) -> Array:
    anywhere = rng.integers(0, format.max_code, count, endpoint=True)
    return np.where(rng.random(count) < 0.5, rng.choice(_edge_codes(format), count), anywhere)


def _signed(rng: np.random.Generator, format: Format, magnitudes: Array) -> Array:
    return np.where(format.signed & (rng.random(magnitudes.shape) < 0.5), -magnitudes, magnitudes)


def _sprinkle(rng: np.random.Generator, x: Array, specials: Sequence[float]) -> None:
    if x.size and specials:
        x.flat[rng.integers(0, x.size, 3)] = rng.choice(specials, 3)


def _drawn_shape(draw: st.DrawFn, shape: Shape) -> tuple[int, ...]:
    extents = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    return tuple(whole_number("an extent of shape", extent, 0) for extent in extents)


@st.composite
def number_arrays(
    draw: st.DrawFn,
    format: FormatLike,
    shape: Shape,
    *,
    specials: bool = True,
    dtype: npt.DTypeLike = np.float32,
) -> Array:
    """Arrays of what `numbers` draws."""
    format, extents, rng = get_format(format), _drawn_shape(draw, shape), draw(generators())
    count = math.prod(extents)
    magnitudes = _near(
        format, _random_codes(rng, format, count), rng.integers(0, len(_OFFSETS), count), dtype
    )
    x = _signed(rng, format, magnitudes).reshape(extents)
    if specials and draw(st.booleans()):
        _sprinkle(rng, x, _SPECIALS)
    return x


@ieee_mode
def filled(rng: np.random.Generator, fill: str, format: Format, shape: tuple[int, ...]) -> Array:
    """Finite float32 numbers of one of the `FILLS`. All but "edges" are of the order of 1."""
    if fill == "edges":
        magnitudes = _decoded(format, _random_codes(rng, format, math.prod(shape)))
        return _signed(rng, format, magnitudes).reshape(shape).astype(np.float32)
    x: Array = rng.standard_normal(shape, np.float32)
    if fill == "integers":
        x = np.rint(x * 1.5)
    elif fill == "wide":
        x = np.ldexp(x, rng.integers(-10, 3, shape, np.int32))
    elif fill == "sparse":
        x = x * 2 * (rng.random(shape, np.float32) < 0.25)
    return x


@st.composite
def tensors(
    draw: st.DrawFn, format: FormatLike, shape: Shape, *, specials: bool = False, fills: Sequence[str] = FILLS
) -> Array:
    """Arrays in `format`: Gaussian, small integers, of wide range, sparse, or of codes at its edges.

    With `specials`, some hold a few of the infinities and NaNs that the format has.
    """
    format, extents, rng = get_format(format), _drawn_shape(draw, shape), draw(generators())
    x = filled(rng, draw(st.sampled_from(fills)), format, extents)
    array = cast(x if format.signed else abs(x), format, saturate=True)
    if specials and draw(weighted((False, 3), (True, 1))):
        _sprinkle(rng, array, {"ieee": _SPECIALS, "none": ()}.get(format.specials, (math.nan,)))
    return array


@st.composite
def block_scaled(
    draw: st.DrawFn,
    format: FormatLike,
    shape: Shape,
    *,
    block: int = 32,
    axis: int = -1,
    scale_format: FormatLike = "e8m0",
    specials: bool = False,
    most_spread: int = 24,
) -> Quantized:
    """Results of `lp.quantize` whose blocks differ in size by up to 2^±`most_spread`, some of them all zero.

    With `specials`, some have a few blocks with a NaN scale.
    """
    format, extents, rng = get_format(format), _drawn_shape(draw, shape), draw(generators())
    x = np.moveaxis(filled(rng, draw(st.sampled_from(FILLS[:-1])), format, extents), axis, -1)
    spread = min(draw(st.sampled_from([2, 0, 6, most_spread])), most_spread)
    per_block = (*x.shape[:-1], -(-x.shape[-1] // block))
    sizes = np.ldexp(np.float32(1), rng.integers(-spread, spread + 1, per_block, np.int32))
    if draw(st.booleans()):
        sizes[rng.random(per_block) < 0.25] = 0
    x = np.moveaxis(x * sizes.repeat(block, -1)[..., : x.shape[-1]], -1, axis)
    if specials and draw(weighted((False, 3), (True, 1))):
        _sprinkle(rng, x, _SPECIALS)
    return quantize(x, format, block, axis, scale_format)
