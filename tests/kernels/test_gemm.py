import numpy as np
import pytest

import lpemu as lp
from lpemu.kernels.errors import Unsupported
from lpemu.kinds.gemm.shipped import GemmKernel
from lpemu.testing import Fuzzer


@pytest.fixture(scope="module")
def kernel(device):
    return GemmKernel(*device)


def test_it_equals_the_emulator_bit_for_bit(kernel, tmp_path):
    report = Fuzzer(kernel, **kernel.comparison(), failures=tmp_path).run(kernel.limits().problems(), 100)
    assert report.ok and report.counts["exact"] > 90, str(report)


def test_every_entry_gives_the_exact_product_of_small_integers(kernel):
    rng = np.random.default_rng(0)
    for a_format, b_format, scale_format, block in kernel.operands:
        operands = []
        for format, lines in ((a_format, 35), (b_format, 18)):
            x = lp.cast(rng.integers(-3, 4, (lines, 161)), format)
            if block:
                scales = lp.encode(2.0 ** rng.integers(-1, 2, (lines, -(-161 // block))), scale_format)
                x = lp.Quantized(lp.encode(x, format), scales, format, scale_format, block, -1)
            operands.append(x)
        a, b = (x.dequantize(np.float64) if block else x.astype(np.float64) for x in operands)
        np.testing.assert_array_equal(kernel(lp.Gemm(*operands, layout="rcr")).out, a @ b.T)


def test_nvfp4_with_its_tensor_scale_and_a_broadcast_batch(compiler):
    compiler("host")
    kernel, rng = GemmKernel("gfx1250"), np.random.default_rng(0)
    a, b = (
        lp.quantize(rng.standard_normal(shape), "e2m1", 16, scale_format="ue4m3", tensor_scale="auto")
        for shape in ((2, 1, 20, 200), (3, 33, 200))
    )
    problem = lp.Gemm(a, b, "bf16", layout="rcr")
    assert kernel(problem).out.tobytes() == lp.emulate(problem, kernel.recipe).out.tobytes()


def test_what_the_kernel_lacks_is_refused():
    kernel, x = GemmKernel("gfx942"), np.ones((64, 64), np.float32)
    fp8, fp4 = lp.cast(x, "e4m3fnuz"), lp.quantize(x, "e2m1")
    for problem, message in [
        (lp.Gemm(fp4, fp4, layout="rcr"), "no entry for e2m1 × e2m1 with e8m0 per 32"),
        (lp.Gemm(fp4, fp8), "same kind of block scale"),
        (lp.Gemm(fp8, fp8, a_descale=np.ones((64, 2)), descale_block=32), "takes descale_block=128"),
    ]:
        with pytest.raises(Unsupported, match=message):
            kernel(problem)
