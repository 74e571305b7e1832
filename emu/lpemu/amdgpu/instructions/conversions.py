"""Conversions. gfx942's fp8 is FNUZ, and the others' is OCP's, under the same names."""

import math
import re

from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.floats import FORMATS, narrowed, power_of_two, widened
from lpemu.amdgpu.operands import Operands
from lpemu.amdgpu.table import arithmetic, bits_of, define, inserted, source_bits, value_of
from lpemu.amdgpu.values import Value, joined, saturated, where, width_of
from lpemu.formats.record import E2M1, E2M3, E3M2, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, Format
from lpemu.targets.catalogue import get_target

_SMALL, _WIDE = "{fp8,bf8,fp6,bf6,fp4}", "{f32,f16,bf16}"


def small_format(on: Operands, name: str) -> Format:
    fp8 = (E4M3FNUZ, E5M2FNUZ) if on.arch.name == "gfx942" else (E4M3FN, E5M2)
    return dict(zip(("fp8", "bf8", "fp6", "bf6", "fp4"), (*fp8, E2M3, E3M2, E2M1), strict=True))[name]


def e8m0_values(codes: Value) -> Value:
    """As float64."""
    return where(codes == 255, math.nan, power_of_two(codes.to("i32") - 127))


arithmetic("{s,v}_cvt_{f32,f64}_{i32,u32} v_cvt_f16_{i16,u16}", "R = T", lambda a: a.to("f64"))
arithmetic("{s,v}_cvt_{i32,u32}_{f32,f64} v_cvt_{i16,u16}_f16", "R = T", lambda a: a)
arithmetic("{s,v}_cvt_f32_{f16,bf16,f64} v_cvt_f64_f32 v_cvt_{i32_i16,u32_u16}", "R = T", lambda a: a)
arithmetic("s_cvt_hi_f32_f16", "f32 = on u32", lambda on, a: value_of(on, (a >> 16).to("u16"), "f16"))
for _byte in range(4):
    arithmetic(f"v_cvt_f32_ubyte{_byte}", "f32 = u32", lambda a, n=_byte: a.field(8 * n, 8).to("f32"))
arithmetic(
    "v_cvt_pk_{u16_u32,i16_i32}",
    "u32 = T T",
    lambda a, b: joined(*(saturated(x, x.type[0] + "16") for x in (a, b))),
)
for _half in ("i16", "u16"):
    arithmetic(
        f"v_cvt_pk_{_half}_f32",
        "u32 = f32 f32",
        lambda a, b, half=_half: joined(*(saturated(x.to("i32"), half) for x in (a, b))),
    )
arithmetic(
    "v_pack_b32_f16", "u32 = on f16 f16", lambda on, a, b: joined(*(bits_of(on, x, "f16") for x in (a, b)))
)
arithmetic("{s,v}_cvt_f16_f32", "f16 = f32", lambda a: a)
for _name, _type, _rounding in (
    ("pk_f16", "f16", ""),
    ("pk_bf16", "bf16", "nearest_even"),
    ("{pkrtz,pk_rtz}_f16", "f16", "toward_zero"),
):
    arithmetic(
        f"{{s,v}}_cvt_{_name}_f32",
        "u32 = on f32 f32",
        lambda on, a, b, type=_type, rounding=_rounding: joined(
            *(bits_of(on, x, type, rounding) for x in (a, b))
        ),
    )


def unpacked(words: list[Value], bits: int, count: int) -> list[Value]:
    """Fields that are packed from the low bits of the first word up."""
    pairs = (divmod(n * bits, 32) for n in range(count))
    return [
        (words[word] if first + bits <= 32 else joined(*words[word : word + 2]))
        .field(first, bits)
        .to(f"u{max(bits, 8) + 7 & ~7}")
        for word, first in pairs
    ]


def packed(fields: list[Value], bits: int) -> list[Value]:
    words = [fields[0].to("u32").like(0)] * -(-len(fields) * bits // 32)
    for n, field in enumerate(fields):
        word, first = divmod(n * bits, 32)
        words[word] |= field.to("u32") << first
        if first + bits > 32:
            words[word + 1] |= field.to("u32") >> 32 - first
    return words


def _parts(on: Operands) -> tuple[int, str, str]:
    """From the name: the count of values, and the types of the result and the source."""
    *_, result, source = on.name.split("_")
    found = re.search(r"(2x)?pk(\d*)", on.name)
    on.rests_on(get_target(on.arch.name).conversions.evidence)
    return (1 if found is None else int(found[2] or 2) * (2 if found[1] else 1)), result, source


def _scale(on: Operands) -> Value:
    """Only the exponent of a float32 scale counts."""
    return e8m0_values(on.registers(-1, 1, "f32")[0].field(23, 8))


def _selected(on: Operands, bits: int, op_sel: list[int]) -> int:
    """The first bit of the byte or half of a register that the modifiers choose."""
    return bits * int(on.modifier("byte_sel") or op_sel[0] + 2 * op_sel[1] * (bits == 8))


@define(
    f"v_cvt_pk_{{fp8,bf8}}_f32 v_cvt_sr_{{fp8,bf8}}_f32 v_cvt_scalef32_{{pk,pk8,pk16,pk32}}_{_SMALL}_{_WIDE} "
    "v_cvt_scalef32_2xpk16_{fp6,bf6}_f32 v_cvt_scalef32_sr_{fp8,bf8}_f32"
)
def _narrow(on: Operands) -> None:
    """To nearest even in any mode. Only under FP16_OVFL does fp8 saturate."""
    count, result, source = _parts(on)
    format, width, noise = small_format(on, result), width_of(source), None
    if source == "f32" and count <= 2:
        codes = [source_bits(on, 1 + n, source, n) for n in range(count)]
    elif "2x" in on.name:
        codes = [x for pair in zip(on.registers(1, 16), on.registers(2, 16), strict=True) for x in pair]
    else:
        codes = unpacked(on.registers(1, count * width // 32, source), width, count)
    if "_sr_" in on.name:
        on.rests_on("assumed")
        noise = on.read(2) & -1 << 9 + format.mantissa_bits
    fields = []
    for code in codes:
        x = widened(code, FORMATS[source]).spread(on.lanes)
        x = x.to("wide") / _scale(on) if "scale" in on.name else x
        field = narrowed(on, x, format, saturate=on.mode.saturates, noise=noise)
        nan = {"ieee": field | 0x7F, "none": field.like(0)}.get(format.specials, field)
        fields.append(where(x != x, nan, field))
    words, bits = packed(fields, format.bits), count * format.bits
    if bits < 32:
        op_sel = on.listed("op_sel")
        chosen = op_sel[2:4] if bits == 8 else op_sel[len(on.shapes) - 1 :]
        first = 16 if on.shapes[0].half == "h" else _selected(on, bits, chosen)
        words = [inserted(on.registers(0, 1)[0], words[0], first, bits)]
    on.set_registers(0, words)


@define(
    f"v_cvt{{,_pk}}_f32_{{fp8,bf8}} v_cvt_pk_f16_{{fp8,bf8}} v_cvt_scalef32_f32_{{fp8,bf8}} "
    f"v_cvt_scalef32_{{pk,pk32}}_{_WIDE}_{_SMALL} v_cvt_scale_{{pk8,pk16}}_{_WIDE}_{_SMALL}"
)
def _widen(on: Operands) -> None:
    count, result, source = _parts(on)
    format = small_format(on, source)
    words = on.registers(1, -(-count * format.bits // 32))
    if on.has("src0_sel"):
        words = [source_bits(on, 1, "u32", 0)]
    elif count * format.bits < 32:
        words = [
            words[0]
            >> (16 if on.shapes[1].half == "h" else _selected(on, count * format.bits, on.listed("op_sel")))
        ]
    values = [widened(code, format).spread(on.lanes) for code in unpacked(words, format.bits, count)]
    if "scale" in on.name:
        scale = _scale(on) if "scalef32" in on.name else e8m0_values(_scale_bytes(on, format))
        values = [x.to("wide") * scale for x in values]
    fields = [x.to("f32").bits if result == "f32" else narrowed(on, x, FORMATS[result]) for x in values]
    on.set_registers(0, packed(fields, width_of(result)))


def _scale_bytes(on: Operands, format: Format) -> Value:
    """gfx1250's choice of a scale for each lane, as MLIR documents amdgpu.scaled_ext_packed_matrix, in blocks of 32."""
    selection, scales = int(on.modifier("scale_sel") or 0), on.read(2).spread(on.lanes)
    if selection >= (8 if format.bits == 8 else 4):
        raise UnknownInstruction(f"{on.name} with scale_sel:{selection}")
    scales = scales.shuffled([lane % 16 + 16 * (selection & 1) for lane in range(on.lanes)])
    byte = on.lane.like(selection >> 2) if format.bits == 8 else on.lane >> 4
    byte += selection & 2
    return scales >> byte * 8 & 255
