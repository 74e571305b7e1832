"""The loop over tokens, heads and features, and the two arithmetics that it serves. Values travel as bits."""

from collections.abc import Callable
from typing import Any

from lpemu.formats.lanes import load_values, rounded
from lpemu.kinds.rope.job import OnGpu, OnTensix, Source, Staging
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    convert,
    f32,
    fma,
    full,
    gather,
    i32,
    load,
    pointer_to,
    store,
    store_some,
    u16,
    view,
    where,
)
from lpemu.targets.product import TensixMode
from lpemu.targets.routines.panel import with_nan_bits
from lpemu.targets.routines.tensix_lanes import product_of, sum_of
from lpemu.targets.tensix.pack_lanes import in_buffer

_QUIET_NAN = 0x7FC00000


@compiled
def _read(source: Source, place: int, count: int) -> Block:
    if count >= LANES and source.codec.mantissa_bits == 7:
        # The usual case, bf16, needs no mask, which without AVX-512 would be applied lane by lane.
        return convert(load(pointer_to(source.codes, 0, u16), place), i32) << 16
    return view(load_values(source.codes, place, count, source.codec), i32) & source.kept


def _token_loop(
    rotate: Callable[..., Block], pass_through: Callable[..., Block]
) -> Callable[[Any, int], None]:
    @compiled
    def rotate_token(job: Any, token: int) -> None:
        rotation, rows = job.rotation, job.rows
        rotated, dim = rotation.rotated, rotation.head_dim
        for j in range(0, rotated, LANES):
            store(rows.cos, j, _read(rotation.cos, token * rotated + j, rotated - j))
            store(
                rows.sin, j, _read(rotation.sin, token * rotated + j, rotated - j) ^ load(rotation.flips, j)
            )
        for head in range(rotation.heads):
            first = (token * rotation.heads + head) * dim
            for j in range(0, dim, LANES):
                store(rows.head, j, _read(rotation.partner, first + j, dim - j))
            for j in range(0, rotated, LANES):
                x = _read(rotation.x, first + j, rotated - j)
                if rotation.partners_are_runs:
                    partner = load(rows.head, rotation.partners[j])
                else:
                    partner = gather(rows.head, 0, load(rotation.partners, j))
                out = rotate(job, j, x, load(rows.cos, j), partner, load(rows.sin, j))
                store_some(rotation.out, first + j, out, rotated - j)
            for j in range(rotated, dim, LANES):
                store_some(
                    rotation.out, first + j, pass_through(job, _read(rotation.x, first + j, dim - j)), dim - j
                )

    return rotate_token


@compiled
def _step(job: OnGpu, value: Block) -> Block:
    return rounded(value, job.step_codec, job.step_rounding, False) if job.stepwise else value


@compiled
def _rotate_on_gpu(job: OnGpu, j: int, x: Block, cos: Block, partner: Block, sin: Block) -> Block:
    own, other = view(x, f32) * view(cos, f32), view(partner, f32) * view(sin, f32)
    if job.fused:
        total = where(
            load(job.fuses_sin, j) != 0,
            fma(view(partner, f32), view(sin, f32), own),
            fma(view(x, f32), view(cos, f32), other),
        )
    else:
        total = _step(job, own) + _step(job, other)
    # The host's own NaN bits differ between CPUs.
    return with_nan_bits(total, _QUIET_NAN)


@compiled
def _copy(job: OnGpu, x: Block) -> Block:
    return view(x, f32)


@compiled
def _staged_product(mode: TensixMode, a: Block, b: Block, staging: Staging) -> Block:
    return in_buffer(product_of(mode, a, b), staging.width, mode.dst_bits) & staging.kept


@compiled
def _rotate_on_tensix(job: OnTensix, j: int, x: Block, cos: Block, partner: Block, sin: Block) -> Block:
    own, other = (
        _staged_product(job.mode, x, cos, job.first),
        _staged_product(job.mode, partner, sin, job.second),
    )
    return view(sum_of(job.mode, own, other), f32)


@compiled
def _add_zero(job: OnTensix, x: Block) -> Block:
    return view(sum_of(job.mode, x, full(0, i32, 1)), f32)


_token_on_gpu = _token_loop(_rotate_on_gpu, _copy)
_token_on_tensix = _token_loop(_rotate_on_tensix, _add_zero)


def on_gpu(job: OnGpu, start: int, stop: int) -> None:
    for token in range(start, stop):
        _token_on_gpu(job, token)


def on_tensix(job: OnTensix, start: int, stop: int) -> None:
    for token in range(start, stop):
        _token_on_tensix(job, token)
