import numpy as np
import pytest

import lpemu as lp
from lpemu.kinds.gemm.ck.names import ck_kernel

NAME = "gemm_bf16_rcr_compv4_cshuffle_intrawave_True_True_True_False_128x128x32_2x2x1_32x32x16"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (NAME, ("gfx950", "bf16", "bf16", "rcr")),
        (NAME.replace("32x32x16", "16x16x32") + "_preshuffle_permuteN", ("gfx1250", "bf16", "bf16", "rcr")),
        (
            NAME.replace("bf16_rcr_compv4", "fp8_ccr_comp_async") + "@gfx942",
            ("gfx942", "e4m3fnuz", "fp16", "ccr"),
        ),
        (NAME.replace("bf16", "bf8") + "_streamk_tree@gfx1201", ("gfx1201", "e5m2", "fp16", "rcr")),
    ],
)
def test_a_name_tells_the_formats_and_the_layout(name, expected):
    kernel = ck_kernel(name)
    assert (kernel.recipe.target.name, *kernel[1:]) == expected
    assert lp.get_recipe(kernel.recipe.name) == kernel.recipe


def test_on_gfx942_two_mfmas_share_each_lanes_run_and_bf16_is_truncated():
    problem = lp.random_gemm(m=8, n=8, k=64, format="bf16", out_format="bf16", layout="rcr")
    k = np.arange(64).reshape(4, 16)[:, [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]].ravel()
    sums = lp.matmul(problem.a[:, k], problem.b[:, k].T, target="gfx942")
    result = lp.emulate(problem, f"{NAME}@gfx942")
    assert np.array_equal(result.unrounded, sums)
    assert np.array_equal(result.out.view(np.uint16), sums.view(np.uint32) >> 16)
    assert result.evidence == "assumed"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemm_bf16_rcr", "should look like"),
        (NAME.replace("bf16", "int8"), "unknown data type"),
        (f"{NAME}_streamk", "no fixed order"),
        (NAME.replace("rcr", "rcrr") + "_multid_Add_d2", "further tensors"),
        (f"{NAME}@gfx9", "unknown target"),
        (NAME.replace("bf16", "fp16"), "multiplies fp16, not bf16"),
        (NAME.replace("True_False", "False_False"), "K is 528.*multiple of 32"),
    ],
)
def test_refusals(name, message):
    with pytest.raises(ValueError, match=message):
        lp.emulate(lp.random_gemm(m=2, n=2, format="bf16"), name)
