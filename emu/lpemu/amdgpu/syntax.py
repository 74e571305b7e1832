"""Reads one line of LLVM's assembly."""

import functools
import re
import struct
from typing import NamedTuple

from lpemu.amdgpu import state
from lpemu.amdgpu.errors import UnknownInstruction

_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))+")
_ENCODING = re.compile(r"(_e32|_e64|_dpp|_sdwa)+$")
_WRAPPED = re.compile(r"(neg|abs|sext|lit|lit64)\((.*)\)|(-)([^\d].*)|(\|)(.*)\|")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+|\d+\.\d+)")
_NAMED = {"vcc": state.VCC, "exec": state.EXEC, "m0": state.M0, "scc": state.SCC, "src_scc": state.SCC}
_NAMED |= {
    f"{name}_{half}": _NAMED[name] + n for name in ("vcc", "exec") for n, half in enumerate(("lo", "hi"))
}
_CONSTANTS = {
    "src_shared_base": state.SHARED_APERTURE << 32,
    "src_private_base": state.PRIVATE_APERTURE << 32,
    "src_flat_scratch_base_lo": state.PRIVATE_APERTURE << 32,
    "src_flat_scratch_base_hi": state.PRIVATE_APERTURE,
}
_SCALAR_REGISTERS = 128
# These are data to a handler, so that instructions which differ only in them share one.
NUMBERED_MODIFIERS = ("offset", "offset0", "offset1")


class Shape(NamedTuple):
    """What an operand's handler depends on. `kind` is "vector", "scalar" or "off"."""

    kind: str
    negated: bool = False
    absolute: bool = False
    extends_sign: bool = False
    half: str = ""


class Operand(NamedTuple):
    shape: Shape
    # The first and the last register, or the text of a constant.
    first: int = 0
    last: int = 0
    constant: str = ""


class Form(NamedTuple):
    """An instruction without its register numbers, constants and offsets."""

    name: str
    shapes: tuple[Shape, ...]
    modifiers: tuple[tuple[str, str], ...]


class Instruction(NamedTuple):
    form: Form
    operands: tuple[Operand, ...]
    numbers: dict[str, int]


@functools.lru_cache(maxsize=1 << 14)
def _operand(token: str) -> Operand | None:
    if wrapped := _WRAPPED.fullmatch(token):
        how, inner = (x for x in wrapped.groups() if x is not None)
        if (operand := _operand(inner)) is None or how == "lit":
            return operand
        if how == "lit64":
            return operand._replace(constant=str(int(inner, 0)))
        field = {"-": "negated", "neg": "negated", "sext": "extends_sign"}.get(how, "absolute")
        return operand._replace(shape=operand.shape._replace(**{field: True}))  # type: ignore[arg-type]
    if register := _REGISTER.fullmatch(token):
        file, only, first, last, half = register.groups()
        base = {"a": state.FIRST_ACCUMULATOR, "ttmp": state.TTMP}.get(file, 0)
        shape = Shape("vector" if file in "va" else "scalar", half=half or "")
        operand = Operand(shape, base + int(only or first), base + int(only or last))
        return operand if file in "va" or operand.last < _SCALAR_REGISTERS else None
    if token in _NAMED:
        return Operand(Shape("scalar"), _NAMED[token], _NAMED[token])
    if token in ("off", "null"):
        return Operand(Shape("off"))
    if token in _CONSTANTS or _NUMBER.fullmatch(token):
        return Operand(Shape("scalar"), constant=str(_CONSTANTS.get(token, token)))
    return None


def _parse_one(text: str) -> Instruction:
    name, *tokens = _TOKEN.findall(text)
    operands, modifiers, numbers = [], [], {}
    for token in tokens:
        key, _, value = token.replace("hwreg(", "hwreg:(").partition(":")
        if operand := _operand(token):
            operands.append(operand)
        elif key in NUMBERED_MODIFIERS and _NUMBER.fullmatch(value) and "swizzle" not in name:
            numbers[key] = int(value, 0)
        else:
            modifiers.append((key, value))
    form = Form(_ENCODING.sub("", name), tuple(x.shape for x in operands), tuple(modifiers))
    return Instruction(form, tuple(operands), numbers)


@functools.lru_cache(maxsize=1 << 16)
def parse(text: str) -> tuple[Instruction, ...]:
    """One instruction, or the two of a dual issue."""
    return tuple(map(_parse_one, text.split("::")))


def constant_bits(text: str, type: str) -> int:
    """The 64 bits that a constant stands for, where an operand of this type is wanted."""
    if "." not in text:
        number = int(text, 0)
        # A 32-bit literal is a float64's upper half.
        is_half = type == "f64" and text.startswith("0x") and number < 1 << 32
        if not -(1 << 63) <= number < 1 << 64:
            raise UnknownInstruction(f"the constant {text}")
        return number << 32 if is_half else number % (1 << 64)
    # 1/2π is printed with too few digits for a float64.
    value = 0.15915494309189532 if text.startswith("0.159") else float(text)
    packed = struct.pack({"f16": "<e", "f64": "<d", "u64": "<d", "i64": "<d"}.get(type, "<f"), value)
    return int.from_bytes(packed[2:] * 2 if type == "bf16" else packed, "little")
