"""Tensors as checkpoints and other libraries hold them."""

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main

torch = pytest.importorskip("torch")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
WEIGHTS = torch.randn(130, 192, generator=torch.Generator().manual_seed(0))
IDENTITY = np.eye(192, dtype=np.float32)
MAKERS = {
    "mxfp4": lambda **x: mx.MXTensor.to_mx(WEIGHTS, torch.float4_e2m1fn_x2, **x),
    "mxfp8": lambda **x: mx.MXTensor.to_mx(WEIGHTS, torch.float8_e4m3fn, **x),
    "nvfp4": lambda **x: nv.NVFP4Tensor.to_nvfp4(WEIGHTS, per_tensor_scale=torch.tensor(2.0**-9), **x),
}


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_torchaos_tensors_are_operands(name, swizzled):
    tensor = MAKERS[name](is_swizzled_scales=swizzled)
    for problem in (lp.Gemm(IDENTITY, tensor, layout="rcr"), lp.Gemm(IDENTITY, tensor.t())):
        assert np.array_equal(lp.truth(problem).out.T, tensor.dequantize(torch.float32))


def test_packed_codes_and_typed_scales():
    tensor = MAKERS["mxfp4"]()
    pairs, expected = tensor.qdata.view(torch.uint8), tensor.dequantize(torch.float32)
    for codes in (pairs, pairs.view(torch.float4_e2m1fn_x2), pairs.reshape(130, 6, 16)):
        assert np.array_equal(
            lp.Quantized(codes, tensor.scale, "e2m1", "e8m0", 32, -1).dequantize(), expected
        )
    tensor = MAKERS["nvfp4"]()
    held = lp.Quantized(tensor.qdata, tensor.scale, "e2m1", "ue4m3", 16, -1, tensor.per_tensor_scale)
    assert np.array_equal(held.dequantize(), tensor.dequantize(torch.float32))


@pytest.mark.parametrize("form", ["rows", "blocks", "swizzled"])
def test_packed_weights_from_the_command_line(form, tmp_path):
    tensor, case = MAKERS["mxfp4"](), str(tmp_path / "case.safetensors")
    pairs, scales = tensor.qdata.view(torch.uint8), tensor.scale.view(torch.uint8)
    pairs, scales = (
        pairs.reshape(130, 6, 16) if form == "blocks" else pairs,
        to_blocked(scales) if form == "swizzled" else scales,
    )
    torch.save({"a": torch.eye(192).bfloat16(), "b": pairs, "b_scales": scales}, tmp_path / "w.pt")
    options = ["--b-format", "e2m1", "--layout", "rcr", *["--swizzled"] * (form == "swizzled")]
    assert main(["golden", "gemm", "--inputs", str(tmp_path / "w.pt"), *options, "-o", case]) == 0
    assert np.array_equal(lp.load(case).out.T, tensor.dequantize(torch.float32))


def test_int8_from_the_command_line_must_be_called_so(tmp_path, capsys):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 8, 8), np.int8)
    np.savez(tmp_path / "w.npz", a=a, b=b)
    command = [
        "golden",
        "gemm",
        "--inputs",
        str(tmp_path / "w.npz"),
        "-o",
        str(tmp_path / "case.safetensors"),
    ]
    assert main(command) == 2 and "format=int8" in capsys.readouterr().err
    assert main([*command, "--format", "int8"]) == 0
    assert np.array_equal(lp.load(tmp_path / "case.safetensors").out, a.astype(int) @ b)


def test_the_swizzle_is_torchaos():
    scales = torch.randint(0, 255, (130, 6), dtype=torch.uint8)
    assert np.array_equal(lp.swizzle_scales(scales), to_blocked(scales))
    assert np.array_equal(lp.unswizzle_scales(to_blocked(scales), (130, 6)), scales)
    with pytest.raises(ValueError, match=r"there are 780 swizzled scales, but .* take 2,048"):
        lp.unswizzle_scales(scales, (130, 6))


def test_nvfp4s_scales_are_torchaos_beside_ties():
    outer, values = np.float32(0.0177), lp.decode(np.arange(8, 126), "ue4m3")
    ties = ((values[1:] + values[:-1]) / 2 * outer * 6).astype(np.float32)
    x = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).repeat(16, axis=1)
    theirs = nv.nvfp4_quantize(torch.tensor(x), 16, torch.tensor(outer))[0].view(torch.uint8)
    options = {"scale_format": "ue4m3", "tensor_scale": outer, "subnormal_scales": False}
    assert np.array_equal(lp.quantize(x, "e2m1", 16, reciprocal=True, **options).scales, theirs)
    assert not np.array_equal(lp.quantize(x, "e2m1", 16, **options).scales, theirs)


def test_any_array_with_dlpack():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    weights = WEIGHTS.bfloat16()
    assert np.array_equal(lp.truth(lp.Gemm(Foreign(weights), IDENTITY)).out, weights.float())
