"""A format's facts as text, for the command line, the published tables and notebooks."""

import math

from lpemu.base.html_table import html_table
from lpemu.formats.jobs import encoder_for
from lpemu.formats.record import Format

LEGEND = "Bits are sign+exponent+mantissa. Inf and NaN are hexadecimal codes."


def code_text(code: int, format: Format) -> str:
    return f"{code:0{-(-(format.bits + format.padding_bits) // 4)}X}"


def facts(format: Format) -> dict[str, str]:
    """The columns of a table of formats. Inf and NaN are given as the codes that encoding produces."""
    nan_code = encoder_for(format, "nearest_even", False).nan_code
    infinity_code = format.max_code + 1 if format.specials == "ieee" else -1
    special = {
        title: code_text(code << format.padding_bits, format) if code >= 0 else "none"
        for title, code in (("Inf", infinity_code), ("NaN", nan_code))
    }
    return {
        "format": format.name,
        "bits": f"{int(format.signed)}+{format.exponent_bits}+{format.mantissa_bits}",
        "bias": str(format.bias),
        "largest": f"{format.max:.6g}",
        "normal from": _power(format.min_normal),
        "least": _power(format.min_positive),
        **special,
        "zero": "none"
        if not format.subnormals
        else "±0"
        if format.signed and format.specials != "fnuz"
        else "+0",
    }


def as_html(format: Format) -> str:
    row = facts(format)
    return html_table(row.pop("format"), list(row), [list(row.values())], LEGEND)


def _power(value: float) -> str:
    return f"2^{math.frexp(value)[1] - 1}"
