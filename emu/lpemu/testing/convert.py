"""Fuzzes the package's conversion kernels against `lp.encode`, `lp.decode` and `lp.quantize`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from lpemu.formats.arrays import Array, code_dtype
from lpemu.formats.blocks import Rule, quantize
from lpemu.formats.convert import decode, encode
from lpemu.formats.record import BF16, E2M1, E2M3, E3M2, FP16, FP32, Format
from lpemu.kernels.convert import ConvertKernel
from lpemu.testing.fuzzer import error_outcome
from lpemu.testing.report import Outcome
from lpemu.testing.values import lengths, number_arrays
from lpemu.verdict.outputs import differing


@dataclass(frozen=True, eq=False)
class Conversion:
    """Rounding `x` to a format and back, or with a `rule` quantizing it in MX blocks."""

    x: Array
    format: Format
    rule: Rule | None

    def describe(self) -> str:
        blocks = f" in MX blocks by the rule {self.rule}" if self.rule else ""
        return f"{' × '.join(map(str, self.x.shape))} values to {self.format}{blocks}"


@st.composite
def conversions(draw: st.DrawFn, kernel: ConvertKernel) -> Conversion:
    format = draw(st.sampled_from([kernel.arch.e4m3, kernel.arch.e5m2, E2M3, E3M2, E2M1, FP16, BF16]))
    rules: list[Rule | None] = [None, "floor", "rceil"] if format.bits <= 8 else [None]
    rule, shape = draw(st.sampled_from(rules)), (draw(st.integers(1, 40)), draw(lengths(200, [32])))
    x = draw(number_arrays(draw(st.sampled_from([format, format, FP32])), shape))
    if rule is None:
        # fp4 and fp6 have no code for a NaN.
        return Conversion(np.where(np.isnan(x) & (format.bits < 8), 0, x), format, rule)
    with np.errstate(over="ignore", under="ignore"):
        x = np.ldexp(x, draw(st.sampled_from([0, -3, 20, -128, -140, 110])))
    x[1:2, :32] = 0
    return Conversion(x, format, rule)


def _values(codes: Array, format: Format) -> Array:
    """A faulty kernel may set bits that the format lacks. Those are left out here."""
    return decode(codes & ((1 << format.bits) - 1), format)


def _spelled(code: int, format: Format) -> str:
    if code >> format.bits:
        return f"0x{code:02X} (no code of {format})"
    return f"0x{code:02X} ({float(decode(np.array(code, code_dtype(format)), format))})"


def _mismatch(x: Array, wrong: Array, verb: str, spell: Callable[[bool, int, int], str]) -> str:
    """The first wrong element. `spell(is_expected, row, column)` words one side of it."""
    for row, column in np.argwhere(wrong)[:1]:
        given, (got, wanted) = float(x[row, column]), (spell(side, row, column) for side in (False, True))
        return f"x[{row}, {column}] = {given.hex()} ({given:.9g}) {verb} {got}, not {wanted}"
    return ""


def _code_mismatch(x: Array, verb: str, format: Format, *codes: Array) -> str:
    """Of the kernel's codes and the expected ones. Any NaN passes for another."""
    actual, expected = codes
    wrong = differing(_values(actual, format), _values(expected, format))
    wrong |= actual.astype(np.int64) >> format.bits != 0
    return _mismatch(x, wrong, verb, lambda side, *place: _spelled(int(codes[side][place]), format))


def _rounding_mismatch(kernel: ConvertKernel, x: Array, format: Format) -> str:
    codes = encode(x, format, saturate=format.bits <= 8)
    values = kernel.decode(codes, format), decode(codes, format)
    return _code_mismatch(x, "rounds to", format, kernel.encode(x, format), codes) or _mismatch(
        x, differing(*values), "decodes to", lambda side, *place: str(float(values[side][place]))
    )


def _block_mismatch(kernel: ConvertKernel, x: Array, format: Format, rule: Rule) -> str:
    actual, expected = kernel.quantize(x, format, rule), quantize(x, format, rule=rule)
    scales = (side.scales.repeat(side.block, -1)[:, : x.shape[1]] for side in (actual, expected))
    return _code_mismatch(x, "gets the scale", expected.scale_format, *scales) or _code_mismatch(
        x, "gets the element", format, actual.codes, expected.codes
    )


def judge_conversion(kernel: ConvertKernel, case: Conversion) -> Outcome:
    kernel.prepare()
    try:
        if case.rule is None:
            mismatch = _rounding_mismatch(kernel, case.x, case.format)
        else:
            mismatch = _block_mismatch(kernel, case.x, case.format, case.rule)
    except Exception as error:
        return error_outcome(case, error)
    return Outcome(case, "bits" if mismatch else "exact", mismatch)
