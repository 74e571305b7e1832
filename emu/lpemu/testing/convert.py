"""Fuzzes the package's conversion kernels against `lp.encode`, `lp.decode` and `lp.quantize`."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from lpemu.formats.arrays import Array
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


def judge_conversion(kernel: ConvertKernel, case: Conversion) -> Outcome:
    x, format, rule = case.x, case.format, case.rule
    kernel.prepare()
    try:
        if rule is None:
            codes = encode(x, format, saturate=format.bits <= 8)
            rounded = decode(codes, format)
            results = {
                "rounds to": decode(kernel.encode(x, format), format),
                "decodes to": kernel.decode(codes, format),
            }
            pairs = {verb: (result, rounded) for verb, result in results.items()}
        else:
            both = kernel.quantize(x, format, rule), quantize(x, format, rule=rule)
            scales = [
                decode(side.scales, side.scale_format).repeat(side.block, -1)[:, : x.shape[1]]
                for side in both
            ]
            elements = [decode(side.codes, format) for side in both]
            pairs = {"gets the scale": (scales[0], scales[1]), "gets the element": (elements[0], elements[1])}
    except Exception as error:
        return error_outcome(case, error)
    for verb, (actual, expected) in pairs.items():
        for row, column in np.argwhere(differing(actual, expected))[:1]:
            given, got, wanted = (float(array[row, column]) for array in (x, actual, expected))
            return Outcome(
                case, "bits", f"x[{row}, {column}] = {given.hex()} ({given:.9g}) {verb} {got}, not {wanted}"
            )
    return Outcome(case, "exact")
