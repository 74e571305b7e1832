"""MFMA and WMMA. The target's unit does the arithmetic; here is where the operands lie. They ignore EXEC."""

import re

import numpy as np

from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.instructions.conversions import e8m0_values, small_format
from lpemu.amdgpu.operands import Address, Operands
from lpemu.amdgpu.state import MatrixOperand, MatrixStep
from lpemu.amdgpu.table import define, signed_as
from lpemu.amdgpu.values import Value, where
from lpemu.formats.codec import codec_for
from lpemu.formats.convert import decode
from lpemu.formats.record import BF16, E8M0, FP16, FP32, TF32, UE4M3, UE5M3, Format
from lpemu.native.cpu import LANES, round_up
from lpemu.native.routine import Routine
from lpemu.targets.catalogue import get_target
from lpemu.targets.product import bind, scratch_size
from lpemu.targets.record import Unit
from lpemu.targets.rules import FmaChain

_NUMBERED = ("fp8", "bf8", "fp6", "bf6", "fp4")
_WIDE = {"f16": FP16, "bf16": BF16, "f32": FP32, "xf32": TF32}
_SCALES = {"E8": E8M0, "E5M3": UE5M3, "E4M3": UE4M3}
_FP8 = "{fp8,bf8}_{fp8,bf8}"
# As on CDNA2, for which it is published.
_FLOAT32 = Unit(("fp32",), FmaChain(), "assumed")


def _formats(on: Operands, names: list[str]) -> list[Format]:
    if names == ["f8f6f4"] and on.arch.is_cdna:
        names = [_NUMBERED[int(on.modifier(field) or 0)] for field in ("cbsz", "blgp")]
    elif names == ["f8f6f4"]:
        names = [(on.modifier(f"matrix_{x}_fmt") or "fp8").rpartition("_")[2].lower() for x in "ab"]
    return [_WIDE.get(name) or small_format(on, name) for name in (names * 2)[:2]]


def _places(on: Operands, size: int, depth: int, bits: int) -> np.ndarray:
    """The lanes that share a line take turns at runs of k. A run has at most 16 bytes, or 32 narrower elements."""
    sharers = on.lanes // size
    run = min(depth // sharers, 32 if bits < 8 else 128 // bits)
    return np.arange(depth, dtype=np.int32).reshape(-1, sharers, run).swapaxes(0, 1).ravel()


def _sum_places(on: Operands, size: int) -> np.ndarray:
    """A lane holds one column. Those that share it take turns at runs of rows."""
    sharers, run = on.lanes // size, 4 if on.arch.is_cdna else 8
    register, first = np.divmod(np.arange(0, size * size, LANES, dtype=np.int32), on.lanes)
    row = (register // run * sharers + first // size) * run + register % run
    return np.asarray((first % size // LANES * size + row) * LANES)


def _scale_values(on: Operands, codes: Value, format: Format) -> Value:
    if format == E8M0:
        return e8m0_values(codes).to("f32")
    values = decode((np.arange(256) % (1 << format.bits)).astype(np.uint8), format)
    return on.code.constant(values.tolist(), "f32").picked(codes)


def _scales(on: Operands, side: int, size: int, blocks: int, format: Format) -> str:
    """A's as [block, line], and B's as [panel, block, line]."""
    index = 4 + side
    if on.arch.is_cdna:
        # Lane i + size·n holds line i's block n. Of a scalar, the hardware takes the exponent.
        byte = on.listed("op_sel")[side] + 2 * on.listed("op_sel_hi")[side]
        codes = on.read(index).field(8 * byte if on.is_vector(index) else 23, 8).spread(on.lanes)
        order = np.arange(on.lanes).reshape(blocks, -1, LANES).swapaxes(0, side)
        return on.spilled(_scale_values(on, codes.shuffled(order.ravel().tolist()), format))
    # Lane i, of the chosen half, holds all of line i's.
    first = size * (on.modifier(f"matrix_{'ab'[side]}_scale") or "").endswith("ROW1")
    words = [
        word.spread(on.lanes).shuffled(range(first, first + size))
        for word in on.registers(index, blocks // 4)
    ]
    values = [_scale_values(on, words[n // 4].field(n % 4 * 8, 8), format) for n in range(blocks)]
    # A scalar zero stands for 1, by AMD's emulator.
    return on.spilled(*(values if on.is_vector(index) else [where(words[0] == 0, 1, x) for x in values]))


@define(
    "v_mfma_f32_{16x16x4_f32,32x32x2_f32,16x16x8_xf32,32x32x4_xf32} "
    "v_mfma_f32_{16x16x16,32x32x8,16x16x32,32x32x16}_{f16,bf16} "
    f"v_mfma_f32_{{16x16x32,32x32x16}}_{_FP8} v_mfma{{,_scale}}_f32_{{16x16x128,32x32x64}}_f8f6f4 "
    "v_mfma_i32_{16x16x32,32x32x16,16x16x64,32x32x32}_i8 "
    f"v_wmma_f32_16x16x{{4_f32,32_f16,32_bf16}} v_wmma_f32_16x16x{{64,128}}_{_FP8} "
    "v_wmma{,_scale,_scale16}_f32_16x16x128_f8f6f4 v_wmma_i32_16x16x64_iu8"
)
def _multiply(on: Operands) -> None:
    (size, depth, types), integers = re.findall(r"(\d+)x\d+x(\d+)_(.*)", on.name)[0], "_i32_" in on.name
    size, depth = int(size), int(depth)
    formats = [FP16] * 2 if integers else _formats(on, types.split("_"))
    block = None if "scale" not in on.name else 16 if "scale16" in on.name else 32
    scale_formats = [_SCALES[(on.modifier(f"matrix_{x}_scale_fmt") or "E8").rpartition("_")[2]] for x in "ab"]
    try:
        unit = _FLOAT32
        if not integers and formats[0] != FP32:
            unit = get_target(on.arch.name).unit(
                formats[0], formats[1], FP32, block, tuple(scale_formats) if block else ()
            )
    except ValueError as error:
        raise UnknownInstruction(f"{on.name} ({error})") from None
    on.rests_on("published" if integers else unit.evidence)
    # Zeros that pad a short instruction change nothing.
    signs, padded = on.listed("neg_lo"), depth if unit is _FLOAT32 else round_up(depth, unit.depth)
    if not integers and any(signs[:2] + on.listed("neg_hi")[:2]):
        raise UnknownInstruction(f"{on.name} with a negated operand")

    def operand(side: int) -> MatrixOperand:
        bits = 8 if integers else 32 if formats[side] == TF32 else formats[side].bits
        scales = _scales(on, side, size, depth // block, scale_formats[side]) if block else "null"
        signed = on.arch.is_cdna or bool(signs[side])
        return MatrixOperand(
            on.place(1 + side), bits, codec_for(formats[side]), signed, _places(on, size, depth, bits), scales
        )

    count, c = size * size // on.lanes, on.place(3, "f32")
    if not on.is_vector(3) or signs[2] or on.listed("neg_hi")[2]:
        words = on.registers(3, count) if on.is_vector(3) else on.registers(3, 1, "f32") * count
        c = on.spilled(
            *(signed_as(x, bool(signs[2]), bool(on.listed("neg_hi")[2])).spread(on.lanes) for x in words)
        )
    zeros = [on.code.constant([0] * size * padded, "f32")] * (padded > depth)
    bound = bind(unit, formats[0], formats[1], max(scale_formats, key=lambda format: format.mantissa_bits))
    step = MatrixStep(
        unit=bound._replace(address=Address(bound.address)),
        integers=integers,
        lanes=on.lanes,
        size=size,
        depth=depth,
        padded_depth=padded,
        a=operand(0),
        b=operand(1),
        c=c,
        d=on.place(0, writes=True),
        sum_places=_sum_places(on, size),
        rows=on.spilled(*zeros, size=4 * size * padded),
        columns=on.spilled(*zeros, size=4 * size * padded),
        sums=on.code.allocate(4 * size * size),
        scratch=on.code.allocate(8 * scratch_size(size, padded)),
    )
    on.call(Routine("lpemu.amdgpu.routines.matrix", "multiply"), step)
