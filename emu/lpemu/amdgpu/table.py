"""The table of instructions, and what all arithmetic among them shares: modifiers, packing and the float modes."""

import functools
import importlib
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from lpemu.amdgpu import state
from lpemu.amdgpu.dpp import through_dpp
from lpemu.amdgpu.floats import FLOAT_TYPES, FORMATS, flushed, narrowed, widened
from lpemu.amdgpu.operands import Operands, words_of
from lpemu.amdgpu.values import Value, joined, larger, saturated, smaller, where, width_of
from lpemu.targets.record import Evidence

Meaning: TypeAlias = Callable[[Operands], None]

_MEANINGS: dict[str, Meaning | None] = {}
_MODULES = ("control", "integers", "floating", "conversions", "lanes", "memory", "matrix")
_TYPE = re.compile(r"(?<=_)(?:[uifb]|bf)(?:16|32|64)(?=_|$)")
_SELECTIONS = {
    "DWORD": (0, 32),
    "WORD_0": (0, 16),
    "WORD_1": (16, 16),
    **{f"BYTE_{n}": (8 * n, 8) for n in range(4)},
}
_IMPLICIT = ("scc", "vcc", "exec", "old")


def _expanded(patterns: str) -> list[str]:
    """Patterns are separated by spaces, and their braces expand as in a shell."""
    choices = ([part.split(",") for part in re.split("[{}]", pattern)] for pattern in patterns.split())
    return ["".join(parts) for each in choices for parts in itertools.product(*each)]


def define(patterns: str) -> Callable[[Meaning], Meaning]:
    def enter(meaning: Meaning) -> Meaning:
        _MEANINGS.update(dict.fromkeys(_expanded(patterns), meaning))
        return meaning

    return enter


def without_effect(patterns: str) -> None:
    _MEANINGS.update(dict.fromkeys(_expanded(patterns)))


@functools.cache
def meanings() -> dict[str, Meaning | None]:
    """By name, or by "cdna:" and the name where CDNA differs. None is for an instruction that changes nothing here."""
    for module in _MODULES:
        importlib.import_module(f"lpemu.amdgpu.instructions.{module}")
    return _MEANINGS


def arithmetic(
    patterns: str, signature: str, function: Callable[..., Any], evidence: Evidence = "published"
) -> None:
    """Enters instructions whose results are `function` of their sources, lane by lane.

    A signature reads "results = sources". T is the last type in the name and R the first; U is T without a sign. A
    `mask` has a bit for each lane, and `scc`, `vcc` and `exec` are those registers. `old` is the destination as a
    source, and `on` hands the function the operands themselves. `pairs` applies it to both halves of packed operands.
    """

    @define(patterns)
    def meaning(on: Operands) -> None:
        types = [re.sub(r"^b(?!f)", "u", x) for x in _TYPE.findall(on.name)] or [""]
        named = {"T": types[-1], "R": types[0], "U": "u" + types[-1][1:]}
        results, sources = ([named.get(x, x) for x in side.split()] for side in signature.split("="))
        on.rests_on(evidence)
        if results[0] == "pairs":
            _compute_pairs(on, results[1], sources, function)
        else:
            _compute(on, results, sources, function)


def _working_type(on: Operands, result: str) -> str:
    """In what type floats are computed. Only a float32 that rounds to nearest is left to the CPU."""
    if result == "f64":
        on.stop_if(on.code.constant([on.mode.rounding(result) != "nearest_even"], "bool"), state.UNMODELLED)
        return result
    return (
        "wide"
        if result in FORMATS and (result != "f32" or on.mode.rounding(result) != "nearest_even")
        else ""
    )


def value_of(on: Operands, bits: Value, type: str, working: str = "") -> Value:
    if type not in FLOAT_TYPES:
        return bits.to(type)
    bits = flushed(bits, type) if on.mode.flushes(type, result=False) else bits
    value = widened(bits, FORMATS[type]) if width_of(type) == 16 else bits.view(type)
    return value.to(working) if working else value


def bits_of(on: Operands, value: Value, type: str, rounding: str = "") -> Value:
    """A result, after the output's modifiers and the mode."""
    if type not in FLOAT_TYPES:
        if on.has("clamp") and not value.is_float and value.width > width_of(type):
            value = saturated(value, type)
        return value.to(type).bits
    for name, power in (("mul", 1), ("div", -1)):
        value = value * float(factor) ** power if (factor := on.modifier(name)) else value
    if on.has("clamp"):
        kept = value if on.arch.is_cdna and not on.mode.clamps_nan else value.like(0)
        value = where(value != value, kept, larger(smaller(value, 1), 0))
    rounding = rounding or on.mode.rounding(type)
    if type == "f64" or (type == "f32" and (rounding == "nearest_even" or value.type == "f32")):
        bits = value.to(type).bits
    else:
        bits = narrowed(on, value, FORMATS[type], rounding)
    if type == "f16" and on.mode.saturates:
        bits = where((bits & 0x7FFF == 0x7C00) & (abs(value) < float("inf")), bits - 1, bits)
    return flushed(bits, type) if on.mode.flushes(type, result=True) else bits


def signed_as(bits: Value, negated: bool, absolute: bool) -> Value:
    sign = 1 << bits.width - 1
    bits = bits & sign - 1 if absolute else bits
    return bits ^ sign if negated else bits


def source_bits(on: Operands, index: int, type: str, number: int) -> Value:
    """Operand `index`, which is source `number`, after DPP, the selection of its part, and abs and neg."""
    shape, width = on.shapes[index], width_of(type)
    words = on.registers(index, 2 if width == 64 else 1, type)
    words = through_dpp(on, words) if number == 0 and on.is_vector(index) else words
    bits = joined(*words) if width == 64 else words[0]
    if selection := on.modifier(f"src{number}_sel"):
        first, count = _SELECTIONS[selection]
        bits = (bits << 32 - first - count).to("i32" if shape.extends_sign else "u32") >> 32 - count
    elif width == 16 and (shape.half == "h" or on.listed("op_sel")[number]):
        bits = bits >> 16
    return signed_as(bits.to(f"u{width}"), shape.negated, shape.absolute)


def inserted(old: Value, bits: Value, first: int, count: int) -> Value:
    mask = (1 << count) - 1 << first
    return old & ~mask | bits.to("u32") << first & mask


def _store(on: Operands, index: int, bits: Value, source_count: int) -> None:
    unused, selection = on.modifier("dst_unused"), on.modifier("dst_sel") or "DWORD"
    if selection != "DWORD":
        first, count = _SELECTIONS[selection]
        if unused == "UNUSED_SEXT":
            bits = bits.to(f"i{count}").to("u32") << first
        else:
            old = on.registers(index, 1)[0]
            bits = inserted(old if unused == "UNUSED_PRESERVE" else old.like(0), bits, first, count)
    elif bits.width == 16 and on.is_vector(index):
        # CDNA's older encodings clear the other half.
        has_op_sel = (source_count > 2 and "legacy" not in on.name) or re.fullmatch(
            "v_(add|sub)_i16", on.name
        )
        if has_op_sel or not on.arch.is_cdna:
            high = on.shapes[index].half == "h" or on.listed("op_sel")[source_count]
            bits = inserted(on.registers(index, 1)[0], bits, 16 * high, 16)
    on.write(index, bits)


def _compute(on: Operands, results: list[str], sources: list[str], function: Callable[..., Any]) -> None:
    working = _working_type(on, results[0])
    saturates = results[0][0] in "ui" and not any(x in FLOAT_TYPES for x in sources) and on.has("clamp")
    written = [x for x in results if x not in _IMPLICIT]
    indices, values = itertools.count(len(written)), list[Any]()
    for type in sources:
        if type == "on":
            values.append(on)
        elif type == "scc":
            values.append(on.special(state.SCC) != 0)
        elif type == "exec":
            values.append(on.special(state.EXEC, results[0]))
        elif type == "old":
            high = on.shapes[0].half == "h"
            words = on.registers(0, 2 if width_of(results[0]) == 64 else 1)
            bits = (
                joined(*words) if len(words) > 1 else (words[0] >> 16 * high).to(f"u{width_of(results[0])}")
            )
            values.append(value_of(on, bits, results[0], working))
        elif type in ("mask", "vcc"):
            # A dual issue may leave vcc unsaid.
            index = next(indices) if type == "mask" else len(on.shapes)
            mask = (
                on.read(index, on.mask_type)
                if index < len(on.shapes)
                else on.special(state.VCC, on.mask_type)
            )
            values.append(mask.view("bool"))
        else:
            index = next(indices)
            value = value_of(on, source_bits(on, index, type, index - len(written)), type, working)
            values.append(value.to("i64") if saturates else value)
    computed, places = function(*values), itertools.count()
    for type, value in zip(results, computed if isinstance(computed, tuple) else (computed,), strict=True):
        if type == "scc":
            on.set_special(state.SCC, value.to("u32"))
        elif type in ("mask", "exec"):
            mask = (on.active & value).view(on.mask_type) if value.type == "bool" else value
            if type == "exec":
                on.set_special(state.EXEC, mask)
            else:
                on.write(next(places), mask)
        else:
            _store(on, next(places), bits_of(on, value, type), len([x for x in sources if x != "on"]))


def _compute_pairs(on: Operands, type: str, sources: list[str], function: Callable[..., Any]) -> None:
    width, working, halves = width_of(type), _working_type(on, type), []
    registers = []
    context, sources = [on] * ("on" in sources), [x for x in sources if x != "on"]
    for index, source in enumerate(sources, 1):
        words = on.registers(
            index if source != "old" else 0, width // 16, type if source == "old" else source
        )
        # gfx1250 reads only 32 bits of a scalar.
        words = words[:1] * 2 if width == 32 and words[0].lanes == 1 and not on.arch.is_cdna else words
        registers.append(words if width == 32 else [words[0].to("u16"), (words[0] >> 16).to("u16")])
    for chosen, negated in (
        (on.listed("op_sel"), on.listed("neg_lo")),
        (on.listed("op_sel_hi", 1), on.listed("neg_hi")),
    ):
        values = [
            value_of(
                on,
                signed_as(parts[chosen[n]], bool(negated[n]), False),
                type if source == "old" else source,
                working,
            )
            for n, (parts, source) in enumerate(zip(registers, sources, strict=True))
        ]
        values = [x.to("i32") for x in values] if type not in FLOAT_TYPES and on.has("clamp") else values
        halves.append(bits_of(on, function(*context, *values), type))
    on.set_registers(0, words_of(joined(*halves)))
