"""Torch tensors as input, and the flush-to-zero flag that torch can set."""

import importlib.util
import sys

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.blocks import RULES
from lpemu.formats.ck import ck_encode
from lpemu.formats.codec import ROUNDINGS


@pytest.fixture
def torch(require):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    return importlib.import_module("torch")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_tensors(torch, dtype):
    tensor = torch.tensor([[1.0, -2.5], [0.125, 48]], requires_grad=True).to(getattr(torch, dtype)).T
    assert lp.cast(tensor, "bf16").tolist() == [[1, 0.125], [-2.5, 48]]
    assert lp.quantize(tensor, "e4m3fn").dequantize().tolist() == [[1, 0.125], [-2.5, 48]]


def test_packed_fp4_tensors(torch):
    packed = torch.tensor([0x21], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert lp.unpack(packed, "e2m1").tolist() == [1, 2]
    with pytest.raises(TypeError, match=r"lp\.unpack"):
        lp.cast(packed, "bf16")


def everything_near_underflow(x, label):
    # A new name gives a new format, whose decoding table is then made under the flag.
    results = [
        lp.cast(x, lp.Format(label, 8, 7, 127)),
        ck_encode(x, "ue5m3-scale"),
        ck_encode(-x, "ue4m3-scale"),
    ]
    for rounding in ROUNDINGS:
        options = {"rounding": rounding, "seed": 1 if rounding == "stochastic" else None}
        results += [lp.encode(x, name, **options) for name in ("bf16", "fp32", "e8m0", "e4m3fn")]
    for rule in RULES:
        for options in ({}, {"scale_format": "fp32"}, {"scale_format": "ue4m3", "tensor_scale": "auto"}):
            mx = lp.quantize(x, "e4m3fn", 4, rule=rule, **options)
            results += [mx.codes, mx.scales, mx.dequantize()]
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_flush_to_zero_changes_nothing(torch, dtype):
    x = np.append(np.ldexp(1.3, np.arange(-152, -112)), np.finfo(dtype).smallest_subnormal).astype(dtype)
    tiny, many = np.float32([2.0**-130]), np.full(4_000_000, 2.0**-130, np.float32)
    expected = everything_near_underflow(x, "plain")
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        assert everything_near_underflow(x, f"flushing {dtype}") == expected
        with lp.threads(2):
            assert (lp.quantize(many, "e4m3fn").codes == 0x20).all()
        assert (tiny * 2).view(np.uint32) == 0, "the flag must still be set"
    finally:
        torch.set_flush_denormal(False)


def test_arrays_are_taken_where_a_program_forbids_importing_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert lp.encode([1.0], "e4m3fn").tolist() == [0x38]
