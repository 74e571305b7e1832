"""Formats as plain-text code tables and rounding vectors, for C++ and RTL test benches."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import numpy as np

from lpemu.base.atomic import replacing
from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.codec import ROUNDINGS
from lpemu.formats.convert import decode, encode, words_for
from lpemu.formats.describe import code_text, facts
from lpemu.formats.record import FORMATS, FP32, Format, FormatLike, Rounding, get_format
from lpemu.native.float_mode import ieee_mode

_SIGNATURE = "Written by `lpemu formats export`"
_PAGE = f"""<!-- {_SIGNATURE}. -->
# Number formats as data

Code tables and rounding vectors for test benches. Every field is hexadecimal and comments start with `//`,
so Verilog's `$readmemh` reads the files as they are, and so does a C++ stream once comments are cut off.

{{table}}

`bits` counts sign, exponent and mantissa. `Inf` and `NaN` are the positive codes that encoding produces.

## NAME.codes.txt

One code a line: the code, the bits of its float32 value, and that value in decimal as a comment. Every NaN is
listed as the quiet NaN with the code's sign. A tf32 code is the float32 word that holds it.

Formats of up to 8 bits are complete. Wider ones list the first and last codes of the lowest, middle and
highest exponents; `--full` lists every code of the 16-bit ones.

## NAME.rounding.txt

One input a line, with 14 fields:

| Field | Holds |
|---|---|
| 1 | The input's float32 bits (float64 bits where the format is as precise as float32) |
| 2 | A random word, for stochastic rounding |
| 3 to 8 | The code under {", ".join(ROUNDINGS)} |
| 9 to 14 | The same with saturation |

The inputs are each listed value, the midpoint above it, and the floats on both sides of that midpoint, with
zero, the smallest and largest floats, Inf and NaN, in both signs. NaN is left out where the format has none,
and an unsigned format gets only a few negative inputs.

| Case | Result |
|---|---|
| Overflow, and Inf | Inf; NaN without Inf; the largest value without either, or with saturation |
| A finite input rounded toward zero | Never overflows |
| Stochastic | word / 2^32 of a step is added to the magnitude, which is then truncated |
| A negative input to an unsigned format | NaN |
| e8m0 | Ties go up. Inputs below 2^-127 give code 00; zero gives NaN unless saturating |

These are definitions, checked against a model in exact fractions. They are not captures from any device.
"""


def export_formats(
    folder: str | os.PathLike[str], formats: Iterable[FormatLike] = FORMATS, full: bool = False
) -> list[Path]:
    """Write two tables for each format, and a README.md. Only an earlier export is ever overwritten."""
    records = [get_format(format) for format in formats]
    if not records:
        raise ValueError("formats must name at least one format")
    texts = {"README.md": _PAGE.format(table=_markdown_table([facts(format) for format in records]))}
    for format in records:
        if not format.name.replace("-", "_").isidentifier():
            raise ValueError(
                f"format {format.name!r} needs a name of letters, digits, - and _ to name its files"
            )
        codes = _listed_codes(format, full)
        texts[f"{format}.codes.txt"] = _code_table(format, codes)
        texts[f"{format}.rounding.txt"] = _rounding_vectors(format, codes)
    paths = [Path(folder, name) for name in texts]
    for path in filter(Path.exists, paths):
        with path.open("rb") as stream:
            if _SIGNATURE.encode() not in stream.readline(200):
                raise ValueError(f"{path} exists and is not from an earlier export; choose another folder")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path in paths:
        with replacing(path) as stream:
            stream.write(texts[path.name].encode())
    return paths


def _markdown_table(rows: list[dict[str, str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _listed_codes(format: Format, full: bool) -> Array:
    if format.bits <= (16 if full else 8):
        return np.arange(1 << format.bits) << format.padding_bits
    fields, mantissas = 1 << format.exponent_bits, 1 << format.mantissa_bits
    listed = {
        (sign * fields + field % fields) * mantissas + mantissa % mantissas
        for sign in range(1 + format.signed)
        for field in (0, 1, 2, format.bias - 1, format.bias, format.bias + 1, -3, -2, -1)
        for mantissa in (0, 1, 2, mantissas // 2, -2, -1)
    }
    return np.array([code << format.padding_bits for code in sorted(listed)])


@ieee_mode
def _code_table(format: Format, codes: Array) -> str:
    values = decode(codes, format)
    values = np.where(np.isnan(values), np.copysign(np.float32("nan"), values), values)
    lines = [
        f"{code_text(code, format)} {bits:08X} // {value!r}"
        for code, bits, value in zip(codes.tolist(), codes_of(values).tolist(), values.tolist(), strict=True)
    ]
    return "\n".join([f"// {format}. {_SIGNATURE}.", "// code, float32 bits", *lines, ""])


@ieee_mode
def _rounding_inputs(format: Format, codes: Array) -> Array:
    float_type = np.finfo(np.float64 if format.mantissa_bits == FP32.mantissa_bits else np.float32)
    values = abs(decode(codes, format))
    values = values[np.isfinite(values)].astype(np.float64)
    binades = np.ldexp(0.5, np.frexp(np.maximum(values, format.min_normal))[1])
    midpoints = (values + binades * format.epsilon / 2).astype(float_type.dtype)
    neighbours = [np.nextafter(midpoints, float_type.dtype.type(side)) for side in (0, np.inf)]
    edges = np.array([0, float_type.smallest_subnormal, 1, float_type.max, np.inf, np.nan], float_type.dtype)
    every = np.unique(np.concatenate([values, midpoints, *neighbours, edges], dtype=float_type.dtype))
    inputs = np.concatenate([every, -every if format.signed else -edges])
    if format.specials == "none":
        inputs = inputs[
            ~np.isnan(inputs) & (format.signed | (inputs >= 0)) & (format.subnormals | (inputs != 0))
        ]
    return inputs


def _rounding_vectors(format: Format, codes: Array) -> str:
    inputs = _rounding_inputs(format, codes)
    words = words_for(inputs.shape, "stochastic", 0, None)
    results = [
        encode(inputs, format, rounding, saturate, random_words=words if rounding == "stochastic" else None)
        for saturate in (False, True)
        for rounding in get_args(Rounding)
    ]
    lines = [
        f"{bits:0{2 * inputs.itemsize}X} {word:08X} " + " ".join(code_text(code, format) for code in row)
        for bits, word, *row in zip(
            *(column.tolist() for column in (codes_of(inputs), words, *results)), strict=True
        )
    ]
    columns = (
        f"// {inputs.dtype} bits, random word, {', '.join(ROUNDINGS)}, then the same six with saturation"
    )
    return "\n".join([f"// {format}. {_SIGNATURE}.", columns, *lines, ""])
