"""Every public row captured on silicon, NaN bits included."""

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.arrays import codes_of, dtype_of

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
