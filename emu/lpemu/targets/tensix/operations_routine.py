"""Loops over the element-wise instructions, the packer and the block formats. An item is LANES values."""

from lpemu.formats.lanes import SIGN_BIT
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    convert,
    full,
    i32,
    load,
    load_some,
    pointer_to,
    store,
    store_some,
    u8,
    u16,
)
from lpemu.targets.routines.tensix_lanes import added, multiplied, product_of
from lpemu.targets.tensix.jobs import MULTIPLY, SUBTRACT, Elementwise, Packing, Sharing, Values
from lpemu.targets.tensix.pack_lanes import bfp_decoded, bfp_encoded, in_buffer


@compiled
def _read(values: Values, place: int, count: int) -> Block:
    if values.wide:
        return load_some(pointer_to(values.array, 0, i32), place, count)
    # Without AVX-512, a partial access to 16-bit values goes lane by lane.
    halves = pointer_to(values.array, 0, u16)
    return convert(load(halves, place) if count == LANES else load_some(halves, place, count), i32) << 16


@compiled
def _write(values: Values, place: int, bits: Block, count: int) -> None:
    if values.wide:
        store_some(pointer_to(values.array, 0, i32), place, bits, count)
    elif count == LANES:
        store(pointer_to(values.array, 0, u16), place, convert(bits >> 16, u16))
    else:
        store_some(pointer_to(values.array, 0, u16), place, convert(bits >> 16, u16), count)


def elementwise(job: Elementwise, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        count = min(job.size - place, LANES)
        a, b = _read(job.a, place, count), _read(job.b, place, count)
        dst = _read(job.dst, place, count) if job.accumulates else full(0, i32, 1)
        if job.operation != MULTIPLY:
            dst = added(job.mode, a, b ^ SIGN_BIT if job.operation == SUBTRACT else b, dst)
        elif job.accumulates or job.first_phase:
            dst = multiplied(job.mode, a, b, dst, job.first_phase)
        else:
            dst = product_of(job.mode, a, b)
        _write(job.dst, place, dst, count)


def pack(job: Packing, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        count = min(job.size - place, LANES)
        _write(job.out, place, in_buffer(_read(job.dst, place, count), job.width, job.dst_bits), count)


def encode(job: Sharing, start: int, stop: int) -> None:
    for row in range(start, stop):
        bits = _read(job.values, row * LANES, LANES)
        shared, codes = bfp_encoded(bits, job.width, job.route, 32 if job.values.wide else 16)
        job.exponents[row] = shared
        store(job.codes, row * LANES, convert(codes, u8))


def decode(job: Sharing, start: int, stop: int) -> None:
    for row in range(start, stop):
        codes = convert(load(job.codes, row * LANES), i32)
        _write(job.values, row * LANES, bfp_decoded(job.exponents[row], codes, job.width), LANES)
