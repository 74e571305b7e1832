"""Every public row captured on silicon, NaN bits included."""

import json

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.arrays import codes_of, dtype_of
from reference import matrix_units
from reference.exact import bits_of

TARGET_OF_MODEL = {
    "volta": "sm70",
    "ampere": "sm80",
    "ada": "sm89",
    "hopper": "sm90",
    "hopper_fp8_via_f16": "sm90-mma",
    "blackwell": "sm100",
    "blackwell_fp8_via_f16": "sm100-mma",
    "cdna3": "gfx942",
    "rdna3": "gfx1100",
    "rdna4": "gfx1201",
    "rdna4_wave32": "gfx1201-wave32",
}
OUR_NAMES = {"f16": "fp16", "f32": "fp32"}


def typed(rows, key, format_key):
    name = str(rows[format_key])
    return rows[key].view(dtype_of(lp.get_format(OUR_NAMES.get(name, name))))


@pytest.mark.parametrize("model", TARGET_OF_MODEL)
def test_every_captured_row(shared, model):
    captures = {path.name: np.load(path) for path in shared("matrix-units/vectors").glob("*.npz")}
    assert {str(rows["model"]) for rows in captures.values()} == set(TARGET_OF_MODEL)
    for name, rows in captures.items():
        if str(rows["model"]) == model:
            a, b, c = (
                typed(rows, "a", "a_format"),
                typed(rows, "b", "b_format"),
                typed(rows, "c", "cd_format"),
            )
            d = lp.dot(a, b, c, TARGET_OF_MODEL[model], accumulator=lp.format_of(c))
            np.testing.assert_array_equal(codes_of(d), rows["d"], err_msg=name)


def mi350x_row(row):
    """a, b and c from hexadecimal codes, and the bits of d."""
    a, b = (
        np.array([int(code, 16) for code in row[name].split()], f"u{format.code_bytes}").view(
            dtype_of(format)
        )
        for name in "ab"
        for format in [lp.get_format(row[f"{name}_format"])]
    )
    return a, b, np.uint32(int(row["c"], 16)).view(np.float32), int(row["d"], 16)


# Two more captured rows, of an overflow and of an Inf, from gfx950_exact_test.cpp in ROCm/rocm-systems (AMD, MIT).
MI350X_EDGES = [
    {"a_format": "bf16", "b_format": "bf16", "a": a, "b": b, "c": c, "d": "7f800000"}
    for a, b, c in (
        ("7bff " * 16, "7bff " * 16, "7f7fffff"),
        ("8001 0080 7f80 8000", "0000 4300 7f7f 0000", "3f800000"),
    )
]


def test_every_row_captured_on_an_mi350x(shared):
    rows = json.loads((shared("matrix-units/vectors") / "mi350x_rows.json").read_text())
    assert len(rows) == 10
    for a, b, c, d in map(mi350x_row, rows + MI350X_EDGES):
        assert codes_of(lp.dot(a[None], b[None], c[None], "gfx950")).tolist() == [d]
        formats = lp.format_of(a), lp.format_of(b)
        sides = (
            [matrix_units.number(code, lp.format_of(x)) for code in codes_of(x).tolist()] for x in (a, b)
        )
        assert bits_of(matrix_units.dot(matrix_units.instruction("gfx950", *formats), *sides, float(c))) == d
        assert lp.get_target("gfx950").unit(*formats).evidence == "measured"
