"""Applies a scheme on the CPU, and gives the codes and scales."""

from typing import Any, NamedTuple

import numpy as np

from lpemu.formats.arrays import Array, as_array, checked_axis, dtype_of
from lpemu.formats.blocks import Quantized, quantize
from lpemu.formats.convert import decode, encode, routine_input, to_float32, words_for
from lpemu.formats.record import DTYPE_NAMES, FP32
from lpemu.formats.rotation import rotated
from lpemu.formats.scheme import Scheme
from lpemu.formats.tiling import Tile, grouped, spread, ungrouped
from lpemu.native.float_mode import ieee_mode

# Odd, and so every draw gets another seed.
_SEED_STEP = 0x9E3779B97F4A7C15


class Stored(NamedTuple):
    """A tensor's tiles. Shapes are those of the tensor with the scheme's axis and the last swapped."""

    scheme: Scheme
    shape: tuple[int, ...]
    tile: Tile
    # [*counts, a tile's elements], and [*counts].
    codes: Array
    scales: Array | None = None
    tensor_scale: float | None = None
    zero_points: Array | None = None

    def _whole(self, groups: Array) -> Array:
        return ungrouped(groups, self.tile, self.shape).swapaxes(self.scheme.along, -1)

    def _elements(self) -> Array:
        values = decode(self.codes, self.scheme.format)
        if self.zero_points is None:
            return values
        return np.asarray(np.clip(values + self.zero_points[..., None], 0, self.scheme.format.max))

    @ieee_mode
    def values(self) -> Array:
        """In float32, each rounded once."""
        values = self._elements()
        if self.zero_points is not None:
            values -= self.zero_points[..., None]
        if self.scales is not None:
            factors = (
                self.scales if self.tensor_scale is None else self.scales * np.float64(self.tensor_scale)
            )
            np.multiply(values, factors[..., None], out=values, casting="same_kind")
        return self._whole(values)

    @ieee_mode
    def descaled(self) -> tuple[Array, Array | None, Array | None]:
        """The elements in their own type, and a float32 descale and a zero point for each tile."""
        format, axis = self.scheme.format, self.scheme.along
        if self.scheme.is_integer:
            elements = self._elements().astype(np.uint8 if self.scheme.has_zero_point else np.int8)
        else:
            elements = self.codes.view(dtype_of(format)) if format in DTYPE_NAMES else self._elements()
        descales = None if self.scales is None else self.scales * np.float32(self.tensor_scale or 1)
        descales, points = (None if x is None else x.swapaxes(axis, -1) for x in (descales, self.zero_points))
        return self._whole(elements), descales, points

    def as_quantized(self) -> Quantized:
        scheme, extent = self.scheme, self.scheme.extents(1)[0]
        if scheme.is_integer or scheme.scale_format is None or self.scales is None:
            raise ValueError(
                f"quantize gives the codes of floats with scales, and not of {scheme}; call the scheme for its values"
            )
        by_row = spread(self.scales, (*self.tile[:-1], 1), (*self.shape[:-1], self.scales.shape[-1]))
        return Quantized(
            np.ascontiguousarray(self._whole(self.codes)),
            encode(by_row.swapaxes(scheme.along, -1), scheme.scale_format),
            scheme.format,
            scheme.scale_format,
            max(extent, self.tile[-1]),
            scheme.along,
            self.tensor_scale,
        )


def seed_of(scheme: Scheme, draw: int) -> int | None:
    """Tensors that one scheme narrows must not share their random numbers, so each is another draw."""
    return ((scheme.seed or 0) + draw * _SEED_STEP) % 2**64 if scheme.is_random else None


def real_array(x: Any) -> Array:
    """In float32, unless that cannot hold it."""
    array = as_array(x)
    if array.dtype in (np.float32, np.float64):
        return array
    array = routine_input(array)
    return array if array.itemsize > 2 else to_float32(array)


@ieee_mode
def stored(x: Any, scheme: Scheme, draw: int = 0, least_descale: float = 0) -> Stored:
    """A rotation fills the axis up to a multiple of its size. A float32 scale is 1 where its tile is all zeros."""
    values = real_array(x)
    axis = checked_axis(scheme.along, values, "x")
    values = values.swapaxes(axis, -1)
    if scheme.rotate:
        values = rotated(values, scheme.rotate, scheme.signs)
    tile, format = scheme.tile(values.shape), scheme.format
    tiles, words = grouped(values, tile), None
    if scheme.is_random:
        shape = values.swapaxes(axis, -1).shape
        words = grouped(words_for(shape, "stochastic", seed_of(scheme, draw), None).swapaxes(axis, -1), tile)
    found = Stored(scheme, values.shape, tile, tiles)
    if scheme.scale_format is None:
        _check_finite(tiles, scheme)
        return found._replace(codes=encode(tiles, format, scheme.rounding, True, random_words=words))
    if not scheme.has_zero_point and (scheme.scale_format != FP32 or scheme.reciprocal):
        tiles = tiles.astype(np.float32, copy=False) if scheme.reciprocal else tiles
        made = _quantized(tiles, scheme, rounding=scheme.rounding, random_words=words)
        scales = _check_finite(decode(made.scales[..., 0], made.scale_format), scheme)
        return found._replace(codes=made.codes, scales=scales, tensor_scale=made.tensor_scale)
    high, low = tiles.max(-1, initial=0), tiles.min(-1, initial=0)
    reach = high - low if scheme.has_zero_point else np.maximum(high, -low)
    scales = descales_for(_check_finite(reach, scheme), scheme, least_descale)
    codes = encode(tiles / scales[..., None], format, scheme.rounding, True, random_words=words)
    points = (
        np.clip(np.rint(-low / scales), 0, format.max).astype(np.float32) if scheme.has_zero_point else None
    )
    return found._replace(codes=codes, scales=scales, zero_points=points)


def descales_for(peaks: Array, scheme: Scheme, least: float = 0) -> Array:
    """The scale, as float32, of each group that has this largest magnitude."""
    made = _quantized(peaks[..., None], scheme)
    scales = np.maximum(decode(made.scales[..., 0], made.scale_format), np.float32(least))
    return np.where(peaks == 0, np.float32(1), scales)


def _quantized(tiles: Array, scheme: Scheme, **options: Any) -> Quantized:
    same = {name: getattr(scheme, name) for name in ("tensor_scale", "reciprocal", "subnormal_scales")}
    return quantize(
        tiles, scheme.format, tiles.shape[-1], -1, scheme.scale_format or FP32, scheme.rule, **same, **options
    )


def check_unscaled(name: str, peak: float, scheme: Scheme) -> None:
    """A generator refuses to saturate a tensor that has no scales."""
    format = scheme.format
    if scheme.block == "none" and peak > format.max * (1 + format.epsilon / 4):
        raise ValueError(f"{name} reaches {peak:g}, beyond {format}'s {format.max:g}; give it scales")


def _check_finite(values: Array, scheme: Scheme) -> Array:
    if not np.isfinite(values).all():
        raise ValueError(f"a tensor holds Inf or NaN; only finite values can be stored as {scheme}")
    return values
