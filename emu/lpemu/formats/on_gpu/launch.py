"""Prepares what the kernels need, and launches them. Nothing here waits for the GPU."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch

from lpemu.base.checks import whole_number
from lpemu.formats.narrowing import rotation_of
from lpemu.formats.on_gpu.kernels import Program, draw_words, narrow
from lpemu.formats.rotation import sign_vector
from lpemu.formats.scheme import Scheme
from lpemu.formats.storing import seed_of
from lpemu.formats.tiling import tile_counts

# The values of one program and of one warp, and the most that a program holds so as to find a tile's extremes itself.
_VALUES, _VALUES_PER_WARP, _MOST_VALUES = 1 << 11, 1 << 9, 1 << 14
_COLUMNS, _MOST_WARPS, _PAIRS = 256, 16, 512
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def narrowed_on_gpu(x: Any, scheme: Scheme, draw: int, undo_rotation: bool, dtype: Any) -> Any:
    """A tile that holds Inf or NaN becomes NaN throughout."""
    # torch has few operations on fp8.
    x = x.float() if x.element_size() == 1 else x
    if scheme.along == -1:
        return _along_last_axis(x, scheme, draw, undo_rotation, dtype)
    axis = whole_number("axis", scheme.along, -x.ndim, x.ndim - 1)
    return _along_last_axis(x.swapaxes(axis, -1), scheme, draw, undo_rotation, dtype).swapaxes(axis, -1)


def _along_last_axis(x: Any, scheme: Scheme, draw: int, undo_rotation: bool, dtype: Any) -> Any:
    length = x.shape[-1]
    program, shape = _program(scheme, x.shape, undo_rotation)
    extremes = peak = words = None
    if program.tile_rows:
        if scheme.rotate:
            x = _along_last_axis(x, rotation_of(scheme.replace(axis=-1)), 0, False, torch.float32)
        extremes = _extremes(x, scheme)
    if scheme.tensor_scale == "auto" and program.levels:
        peak = torch.zeros(1, dtype=torch.int32, device=x.device)
        _launch(_finding_peak(program), shape, x, peak)
        peak = peak.view(torch.float32)
    elif scheme.tensor_scale == "auto":
        peak = torch.linalg.vector_norm(x, math.inf)
    if scheme.is_random:
        unswapped = torch.empty(shape, device="meta").swapaxes(scheme.along, -1).shape
        words = _words(unswapped, seed_of(scheme, draw), x.device).swapaxes(scheme.along, -1).contiguous()
    out = torch.empty(shape, dtype=dtype, device=x.device)
    _launch(program, shape, x, out, extremes, peak, words)
    return out[..., :length] if undo_rotation and length < shape[-1] else out


def _launch(
    program: Program, shape: Any, x: Any, out: Any, extremes: Any = None, peak: Any = None, words: Any = None
) -> None:
    if x.ndim not in (2, 3):
        x = x.reshape(-1, *(1, *x.shape)[-2:])
    launcher = _launcher(program, shape, x.shape, x.stride(), x.device, x.dtype, out.dtype, x.data_ptr() % 16)
    # Triton launches on the current device, and a model may lie on several.
    with torch.cuda.device_of(x):
        launcher(x, out, extremes, peak, words)


class _Launcher:
    """Keeps the compiled kernel, as Triton takes longer to find it than the GPU takes to run it."""

    def __init__(self, program: Program, shape: Any, given: Any, strides: Any, device: Any, *_: Any) -> None:
        """The further arguments are all else that Triton compiles for: the types, and the alignment."""
        (rows, columns), scheme = given[-2:], program.scheme
        count = math.prod(shape[:-2]) * -(-rows // program.rows) * -(-shape[-1] // program.columns)
        signs = (
            torch.tensor(sign_vector(scheme.rotate, scheme.signs), device=device) if scheme.rotate else None
        )
        self._grid, self._rest = (
            (count, 1, 1),
            (signs, rows, columns, shape[-1], *(0, *strides)[-3:], program),
        )
        self._warps = min(program.rows * program.columns // _VALUES_PER_WARP, _MOST_WARPS) or 1
        self._run: Any = None

    def __call__(self, *tensors: Any) -> None:
        if self._run:
            self._run(*tensors, *self._rest)
        else:
            kernel = narrow[self._grid](*tensors, *self._rest, num_warps=self._warps, enable_fp_fusion=False)
            # Triton's interpreter compiles none.
            self._run = kernel and kernel[self._grid]


_launcher = functools.lru_cache(maxsize=1024)(_Launcher)


@functools.lru_cache(maxsize=1024)
def _program(scheme: Scheme, given: tuple[int, ...], undo_rotation: bool) -> tuple[Program, tuple[int, ...]]:
    """Also the shape of the output."""
    run = scheme.rotate or 1
    shape = (*given[:-1], -(-given[-1] // run) * run)
    matrices = (1, *shape)
    *leading, tile_rows, tile_columns = (
        (1,) * len(matrices) if scheme.block == "none" else (1, *scheme.tile(shape))
    )
    # A tile that covers its axis may as well reach beyond it.
    tile = [
        _power_above(extent) if extent == size else extent
        for extent, size in zip((tile_rows, tile_columns), matrices[-2:], strict=True)
    ]
    is_local = math.prod(leading) == 1 and all(x.bit_count() == 1 for x in tile)
    is_local = is_local and tile[0] * max(tile[1], run) <= _MOST_VALUES
    columns = max(min(_COLUMNS, _power_above(shape[-1])), run, tile[1] if is_local else 1)
    if is_local and tile[0] * columns > _VALUES:
        columns = max(_VALUES // tile[0], tile[1], run)
    rows = max(_VALUES // columns, tile[0] if is_local else 1, 1)
    levels = run.bit_length() - 1
    program = _shared(
        # The seed is no part of the code.
        scheme.replace(seed=None),
        rows,
        columns,
        math.gcd(tile[0], rows),
        math.gcd(tile[1], columns),
        *((0, 0, levels) if is_local else (*tile, 0)),
        levels * undo_rotation,
    )
    return program, shape


# Triton tells programs apart by their identity, which is quicker than by their fields.
_shared = functools.cache(Program)


@functools.cache
def _finding_peak(program: Program) -> Program:
    return dataclasses.replace(program, finds_peak=True)


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _extremes(x: Any, scheme: Scheme) -> Any:
    """[matrices, tiles down, tiles across, 1]: the largest magnitude; or with 2, those above and below zero."""
    tile = scheme.tile(x.shape)
    counts, within = tile_counts(x.shape, tile), tuple(range(1, 2 * x.ndim, 2))
    lacking = [n for size, extent in zip(x.shape, tile, strict=True) for n in (-size % extent, 0)][::-1]
    padded = torch.nn.functional.pad(x, lacking) if any(lacking) else x
    tiles = padded.reshape([size for pair in zip(counts, tile, strict=True) for size in pair])
    if scheme.has_zero_point:
        found = torch.stack([tiles.amax(within), -tiles.amin(within)], -1).clamp(min=0)
    else:
        found = torch.linalg.vector_norm(tiles, math.inf, within)
    for axis, (size, extent) in enumerate(zip(x.shape[:-2], tile, strict=False)):
        if extent > 1:
            found = found.repeat_interleave(extent, axis).narrow(axis, 0, size)
    return found.contiguous()


def _words(shape: tuple[int, ...], seed: int | None, device: Any) -> Any:
    count = math.prod(shape)
    pairs, start = (count + 1) // 2, np.random.PCG64(seed).state["state"]
    numbers, times, plus = [start["state"]], _PCG_MULTIPLIER, start["inc"]
    for _ in range(levels := pairs.bit_length()):
        numbers += [times, plus]
        times, plus = times * times % 2**128, (times + 1) * plus % 2**128
    table = torch.frombuffer(bytearray().join(x.to_bytes(16, "little") for x in numbers), dtype=torch.int64)
    words = torch.empty(pairs, dtype=torch.int64, device=device)
    with torch.cuda.device_of(words):
        draw_words[(-(-pairs // _PAIRS),)](
            words, table.to(device, non_blocking=True), pairs, levels, _PAIRS, enable_fp_fusion=False
        )
    return words.view(torch.int32)[:count].view(shape)
