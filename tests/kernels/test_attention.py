import dataclasses

import numpy as np
import pytest

import lpemu as lp
from lpemu.files.inputs import read_inputs
from lpemu.kernels.build import Edit
from lpemu.kernels.errors import KernelError, Unsupported
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.testing import Fuzzer


@pytest.fixture(scope="module")
def kernel(device):
    return AttentionKernel(*device)


def assert_same_bits(result, expected):
    assert result.out.tobytes() == expected.out.tobytes()
    assert result.lse.tobytes() == expected.lse.tobytes()


def test_it_equals_the_emulator_bit_for_bit(kernel, tmp_path):
    report = Fuzzer(kernel, **kernel.comparison(), failures=tmp_path).run(kernel.limits().problems(), 100)
    assert report.ok and report.counts["exact"] > 90, str(report)


def test_on_real_inputs(kernel, shared):
    tensors = read_inputs([shared("samples/smollm2-layer12.safetensors")], "qkv", required="qkv")
    problem = lp.quantize_attention(
        **tensors, scales="block", format=kernel.arch.e4m3, mask="b:40,0,4", sink=2.0
    )
    result = kernel(problem)
    assert_same_bits(result, lp.emulate(problem, kernel.recipe))
    assert lp.check(problem, result.out, lse=result.lse).ok
    if kernel.arch.name == "gfx1250":
        assert_same_bits(result, lp.emulate(problem, "ck-gfx1250"))


def small(kernel, **options):
    defaults = {"format": kernel.arch.e4m3, "batch": 2, "heads": 2, "queries": 70, "keys": 140, "dim": 32}
    return lp.random_attention(0, **(defaults | options))


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lengths": (0, 70), "kv_lengths": (140, 0), "mask": "b"},
        {"kv_lengths": (0, 0), "mask": None},
        {"mask": "t:2147483647,2147483647,2147483647"},
        {"mask": "t:1,8,300"},
        {"k_descale": 0.01, "v_descale": np.full((2, 1), 0.3)},
        {"q_descale": None, "k_descale": None},
        {"bias": np.float32(-np.inf)},
    ],
    ids=str,
)
def test_what_the_strategy_does_not_draw(kernel, changes):
    problem = dataclasses.replace(small(kernel, descales="bs", sink=True), **changes)
    assert_same_bits(kernel(problem), lp.emulate(problem, kernel.recipe))


@pytest.mark.parametrize("name", "qkv")
def test_a_nan_reaches_the_same_outputs(kernel, name):
    problem = small(kernel, descales="ph", mask="b:20,0")
    spoilt = getattr(problem, name).copy()
    spoilt[0, 0, 60, 3] = np.nan
    problem = dataclasses.replace(problem, **{name: spoilt})
    out = kernel(problem).out.astype(np.float32)
    assert 0 < np.isnan(out).mean() < 0.5
    np.testing.assert_array_equal(out, lp.emulate(problem, kernel.recipe).out.astype(np.float32))


def test_a_write_to_padding_is_reported(compiler):
    compiler("host")
    kernel = AttentionKernel(edits=[Edit("if (row >= sequence.queries ||", "if (row >= shape.q_length ||")])
    with pytest.raises(KernelError, match="rows of padding"):
        kernel(dataclasses.replace(small(kernel), q_lengths=(5, 70)))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"format": "bf16", "descales": "none"}, {}, "takes q, k and v in e4m3fn"),
        ({"dim": 256}, {}, "dims up to 128"),
        ({"descales": "mx"}, {}, "no MX inputs"),
        ({}, {"softcap": 5.0}, "no soft cap"),
        ({}, {"out_format": "e5m2"}, "writes fp32, bf16, fp16, e4m3fn, not e5m2"),
        ({"descales": "bs"}, {"v_descale": np.full((2, 1, 5), 0.3)}, "powers of two"),
    ],
)
def test_what_the_kernel_lacks_is_refused(options, changes, message):
    kernel = AttentionKernel()
    with pytest.raises(Unsupported, match=message):
        kernel(dataclasses.replace(small(kernel, **options), **changes))
