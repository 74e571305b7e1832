"""Matrix products as a target's matrix unit computes them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from lpemu.base.terminal_progress import shown
from lpemu.formats.arrays import Array, as_array, dtype_of, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.codec import Codec, codec_for
from lpemu.formats.convert import decode
from lpemu.formats.record import E8M0, FP32, TF32, Format, FormatLike, get_format
from lpemu.native.arguments import Bytes, F32s, F64s
from lpemu.native.cpu import LANES, round_up
from lpemu.native.float_mode import ieee_mode
from lpemu.native.routine import Routine, scratch
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.product import ROW_MULTIPLE, BoundUnit, bind, scratch_size
from lpemu.targets.record import Target, Unit
from lpemu.targets.rules import FmaChain

# A panel of B stays in the first-level cache, and a tile of A and of the sums in the second.
_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH = 128, 256, 128
_ROUTINE = Routine("lpemu.targets.routines.matmul", "multiply_tiles")
_UNUSED = np.zeros(1, np.float32)


class Matmul(NamedTuple):
    unit: BoundUnit
    row_count: int
    column_count: int
    depth: int
    padded_depth: int
    a: Bytes
    a_codec: Codec
    a_scales: F32s
    b: Bytes
    b_codec: Codec
    b_scales: F32s
    d: F32s
    has_c: bool
    tile_rows: int
    tile_columns: int
    tile_depth: int
    rows: F32s
    lanes: F32s
    row_scales: F32s
    lane_scales: F32s
    sums: F32s
    scratch: F64s


class Operand(NamedTuple):
    """Codes in any array type of their width, and float32 block scales along k if there are any."""

    codes: Array
    format: Format
    scales: Array | None = None
    scale_format: Format = E8M0


def unit_cost(unit: Unit) -> float:
    """Roughly how many plain multiply-adds one of the unit's takes as long as."""
    return 1 if isinstance(unit.rule, FmaChain) else 3 + 32 / unit.rule.step


def multiply(unit: Unit, a: Operand, b: Operand, c: Array | None = None, task: str = "") -> Array:
    """a[..., M, K] @ b[..., K, N] + c as float32. Leading axes must be equal; nothing else is checked."""
    *batch, rows, depth = a.codes.shape
    columns = b.codes.shape[-1]
    d = np.empty((*batch, rows, columns), np.float32)
    if c is not None:
        d[...] = c
    tile_rows = min(_TILE_ROWS, round_up(max(rows, 1), ROW_MULTIPLE))
    tile_columns = min(_TILE_COLUMNS, round_up(max(columns, 1), LANES))
    tile_depth = round_up(min(_TILE_DEPTH, max(depth, 1)), unit.depth)
    blocks = -(-depth // (unit.scale_block or 1))
    job_with = functools.partial(
        Matmul,
        unit=bind(
            unit, a.format, b.format, max(a.scale_format, b.scale_format, key=lambda f: f.mantissa_bits)
        ),
        row_count=rows,
        column_count=columns,
        depth=depth,
        padded_depth=round_up(depth, unit.depth),
        a=np.ascontiguousarray(a.codes),
        a_codec=codec_for(a.format),
        a_scales=_scales(unit, a, (*batch, rows, blocks)),
        b=np.ascontiguousarray(b.codes),
        b_codec=codec_for(b.format),
        b_scales=_scales(unit, b, (*batch, blocks, columns)),
        d=d,
        has_c=c is not None,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        tile_depth=tile_depth,
    )

    def with_scratch() -> Matmul:
        return job_with(
            rows=scratch(tile_rows * (tile_depth + LANES)),
            lanes=scratch(tile_columns * (tile_depth + 1)),
            row_scales=scratch(tile_rows * tile_depth // LANES),
            lane_scales=scratch(tile_columns * tile_depth // LANES),
            sums=scratch(tile_rows * tile_columns),
            scratch=scratch(scratch_size(tile_rows, tile_depth), np.float64),
        )

    tiles = math.prod(batch) * -(-rows // tile_rows) * -(-columns // tile_columns)
    _ROUTINE.run(with_scratch, tiles, d.size * depth * unit_cost(unit), task)
    return d


def _scales(unit: Unit, operand: Operand, shape: tuple[int, ...]) -> Array:
    if not unit.scale_block:
        return _UNUSED
    return np.full(shape, 1 if operand.scales is None else operand.scales, np.float32)


def as_operand(value: Any, what: str, k_axis: int, target: Target) -> tuple[Operand, int | None]:
    """An array or the result of `quantize` as an operand, and its scale block. `k_axis` is −1 or −2."""
    if not isinstance(value, Quantized):
        array = as_array(value, what)
        format = format_of(array, what)
        return Operand(array, TF32 if format == FP32 and "fp32" not in target.formats else format), None
    if value.axis != value.codes.ndim + k_axis:
        raise ValueError(
            f"{what} is scaled along axis {value.axis}; its blocks must run along K, axis {k_axis}"
        )
    if value.tensor_scale not in (None, 1):
        raise ValueError(f"{what} has a tensor scale, which no instruction applies; use lp.Gemm")
    scales = decode(value.scales, value.scale_format)
    return Operand(value.codes, value.format, scales, value.scale_format), value.block


def choose_unit(
    target: Target, a: Any, b: Any, b_k_axis: int, accumulator: Format
) -> tuple[Unit, Operand, Operand]:
    (left, a_block), (right, b_block) = as_operand(a, "a", -1, target), as_operand(b, "b", b_k_axis, target)
    if a_block and b_block and a_block != b_block:
        raise ValueError(f"a has a scale per {a_block} and b per {b_block}; one instruction needs them equal")
    block = a_block or b_block
    scale_formats = (left.scale_format, right.scale_format) if block else ()
    return target.unit(left.format, right.format, accumulator, block, scale_formats), left, right


def _accumulator_input(c: Any, accumulator: Format, shape: tuple[int, ...]) -> Array | None:
    if c is None:
        return None
    array = as_array(c, "c").astype(dtype_of(accumulator), copy=False)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"c has shape {array.shape}, which does not broadcast to the result's {shape}"
        ) from None


def _broadcast(operand: Operand, batch: tuple[int, ...]) -> Operand:
    if operand.codes.shape[:-2] == batch:
        return operand
    return operand._replace(codes=np.broadcast_to(operand.codes, batch + operand.codes.shape[-2:]))


@shown("multiplying")
@ieee_mode
def matmul(
    a: Any, b: Any, c: Any = None, target: TargetLike = "sm90", accumulator: FormatLike = "fp32"
) -> Array:
    """a[M, K] @ b[K, N] + c as one chain of the target's instructions in rising k. Leading axes broadcast.

    An operand's dtype gives its format; float32 is read as tf32 by a unit without a float32 mode. The
    result of `quantize`, with blocks along K, selects the block-scaled instruction. K is padded with
    zeros. c is rounded to the accumulator's format, which is also the result's. Inf and NaN follow the
    target, NaN bits included.
    """
    result_format = get_format(accumulator, "accumulator")
    unit, left, right = choose_unit(get_target(target), a, b, -2, result_format)
    a_shape, b_shape = left.codes.shape, right.codes.shape
    mismatch = ValueError(f"a has shape {a_shape} and b {b_shape}; they must be [..., M, K] and [..., K, N]")
    if min(len(a_shape), len(b_shape)) < 2 or a_shape[-1] != b_shape[-2]:
        raise mismatch
    try:
        batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    except ValueError:
        raise mismatch from None
    start = _accumulator_input(c, result_format, (*batch, a_shape[-2], b_shape[-1]))
    d = multiply(unit, _broadcast(left, batch), _broadcast(right, batch), start, "multiplying")
    return d.astype(dtype_of(result_format), copy=False)


@ieee_mode
def dot(
    a: Any, b: Any, c: Any = None, target: TargetLike = "sm90", accumulator: FormatLike = "fp32"
) -> Array:
    """Σ_k a[n, k]·b[n, k] + c[n] for each n, with the arithmetic of `matmul`."""
    result_format = get_format(accumulator, "accumulator")
    unit, left, right = choose_unit(get_target(target), a, b, -1, result_format)
    if left.codes.ndim != 2 or left.codes.shape != right.codes.shape:
        raise ValueError(f"a has shape {left.codes.shape} and b {right.codes.shape}; both must be [n, K]")
    start = _accumulator_input(c, result_format, left.codes.shape[:1])
    return multiply_pairs(unit, left, right, start).astype(dtype_of(result_format), copy=False)


def multiply_pairs(unit: Unit, a: Operand, b: Operand, c: Array | None = None) -> Array:
    """Row-by-row dot products, taken from the diagonals of small matrix products."""
    count = len(a.codes)

    def squares(array: Array) -> Array:
        padded = np.zeros((round_up(count, ROW_MULTIPLE), *array.shape[1:]), array.dtype)
        padded[:count] = array
        return padded.reshape(len(padded) // ROW_MULTIPLE, ROW_MULTIPLE, *array.shape[1:])

    left = a._replace(codes=squares(a.codes), scales=None if a.scales is None else squares(a.scales))
    right = b._replace(codes=squares(b.codes).mT, scales=None if b.scales is None else squares(b.scales).mT)
    d = multiply(unit, left, right, None if c is None else squares(c)[..., None])
    return np.diagonal(d, axis1=1, axis2=2).ravel()[:count]
