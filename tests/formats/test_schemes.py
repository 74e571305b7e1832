import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.scheme_text import get_scheme
from lpemu.kinds.attention.schemes import WORDS
from reference import schemes
from tests.corpus.schemes import PUBLISHED, SCHEMES, awkward, differing_on

X = (np.random.default_rng(0).normal(size=(2, 3, 5, 20)) + 0.5).astype(np.float32)


def through(text, x=X):
    return get_scheme(text, "cache", WORDS["k"]).fitted(WORDS["k"])(x)


@pytest.fixture(scope="module")
def torch(require):
    require(importlib.util.find_spec("torchao"), "torchao is not installed")
    return importlib.import_module("torch")


@pytest.mark.parametrize("text", SCHEMES)
def test_each_scheme_equals_the_slow_model(text):
    scheme = lp.Scheme(text)
    for shape, reach in (((18, 40), 12), ((6, 34), 140)):
        x = awkward(shape, reach, reach)
        np.testing.assert_array_equal(scheme(x), schemes.narrow(x, scheme))
    assert lp.Scheme(str(scheme)) == scheme


def assert_same_codes(ours, codes, scales, torch):
    codes = codes.view(torch.uint8).numpy()
    assert np.array_equal(ours.codes, lp.unpack(codes, "e2m1") if ours.format.bits == 4 else codes)
    assert np.array_equal(ours.scales, scales.view(torch.uint8).numpy())


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1"])
def test_mx_has_torchaos_bits(torch, format, rule):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    dtype = {"e2m1": torch.float4_e2m1fn_x2}.get(format) or getattr(
        torch, f"float8_{format}", f"fp6_{format}"
    )
    for given in (torch.float32, torch.bfloat16):
        x = torch.from_numpy(awkward((64, 256))).to(given)
        scales, codes = to_mx(x, dtype, 32, ScaleCalculationMode(rule))
        assert_same_codes(lp.Scheme(format, rule=rule).quantize(x), codes, scales, torch)


@pytest.mark.parametrize("two_levels", [False, True])
def test_nvfp4_has_torchaos_bits(torch, two_levels):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    scheme = lp.Scheme("nvfp4-torchao").replace(tensor_scale="auto" if two_levels else None)
    for seed in range(8):
        x = torch.from_numpy(awkward((64, 256), seed)).to(torch.bfloat16 if seed % 2 else torch.float32)
        scales, codes = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()) if two_levels else None)
        assert_same_codes(scheme.quantize(x), codes, scales, torch)


@pytest.mark.parametrize(
    ("block", "extents"), [("tensor", (256, 256)), ("row", (1, 256)), (128, (1, 128)), ("block", (128, 128))]
)
def test_fp8_under_float32_scales_has_torchaos_bits(torch, block, extents):
    from torchao.quantization import quant_primitives as ao

    x = torch.from_numpy(awkward((256, 256)))
    scales = ao._choose_scale_float8(x, list(extents))
    codes = ao._quantize_affine_float8(x, scales, torch.float8_e4m3fn)
    ours = lp.Scheme("e4m3", block, scale_format="fp32")(x)
    assert torch.equal(ours, ao._dequantize_affine_float8(codes, scales, torch.float32))


def test_the_triton_kernels_have_the_cpus_bits(require):
    require(importlib.util.find_spec("triton"), "triton is not installed")
    run = subprocess.run(
        [sys.executable, "-m", "tests.corpus.schemes"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_compiled_kernel_is_used_again_on_other_values_but_not_on_another_layout(require):
    require(importlib.util.find_spec("triton"), "triton is not installed")
    with lp.amdgpu.triton("gfx942") as launches:
        assert not differing_on("cpu", "nvfp4/stochastic/seed=3", [(2, 5, 40)] * 4)
    assert len(launches) == 8


def test_the_triton_kernels_compile_for_hopper(require, tmp_path):
    require(importlib.util.find_spec("triton"), "triton is not installed")
    chosen = ["mxfp4", "uint8/tensor", "e4m3/block", "nvfp4/rotate=16/signs=5/stochastic"]
    subprocess.run(
        [sys.executable, "-m", "tests.corpus.for_hopper", *chosen],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        check=True,
    )
    # One kernel for each scheme. The last also draws its numbers, and finds its peak.
    assert len([*tmp_path.glob("*/*.cubin")]) == len(chosen) + 2


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_error_on_normal_values(name):
    (scheme, published), x = (
        PUBLISHED[name],
        np.random.default_rng(0).standard_normal((1024, 1024), np.float32),
    )
    assert 1e3 * np.mean(np.square(scheme(x) - x)) == pytest.approx(published, rel=0.015)


def test_a_rotation_is_sylvesters_matrix_after_the_signs():
    signs = [1, -1, -1, 1]
    matrix = np.diag(signs) @ np.kron(*[[[1, 1], [1, -1]]] * 2) / 2
    rotated = lp.Scheme("e4m3", 4, scale_format="e8m0", rotate=4, signs=signs).quantize(np.eye(4))
    assert np.array_equal(rotated.dequantize(), matrix)


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("mxfp6", 6.25),
        ("nvfp4/16x16", 4 + 8 / 256),
        ("e4m3/token", 8),
        ("uint4/32/fp16", 4 + 20 / 32),
    ],
)
def test_bits_count_the_scales(text, bits):
    assert lp.Scheme(text).bits == bits


@pytest.mark.parametrize(
    ("scales", "shared"), [("", None), ("/head", (0, 2, 3)), ("/token", 3), ("/channel", (0, 2))]
)
def test_each_word_shares_a_scale_along_its_axes(scales, shared):
    peaks = abs(X).max(shared, keepdims=True)
    expected = (X / (peaks / 448)).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * (peaks / 448)
    np.testing.assert_array_equal(through(f"e4m3{scales}"), expected)
    np.testing.assert_array_equal(through(f"int4{scales}"), np.rint(X / (peaks / 7)) * (peaks / 7))


def test_groups_with_zero_points_and_a_short_last_one():
    for start in (0, 8, 16):
        group = X[..., start : start + 8]
        low = np.minimum(group.min(-1, keepdims=True), 0)
        step = (np.maximum(group.max(-1, keepdims=True), 0) - low) / 15
        zero = np.rint(-low / step)
        expected = (np.clip(np.rint(group / step) + zero, 0, 15) - zero) * step
        np.testing.assert_array_equal(through("uint4/8")[..., start : start + 8], expected)


def test_without_a_scale_fp8_saturates():
    assert through("e4m3/none", np.float32([1000, 17, 2**-11])).tolist() == [448, 16, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("e4m4", "unknown format of cache 'e4m4'"),
        ("int8/none", "int8 needs a scale"),
        ("fp8/head", "several fp8 formats; give e4m3"),
        ("int8/0", "a group's size"),
        ("mxfp4/16/32", "gives its block twice"),
        ("mxfp4/rotate=24", "power of two"),
        ("mxfp4/rotate", "rotate in cache needs a value"),
        ("mxfp4/hadamard", "rotate=, signs="),
        ("mxfp4/signs=1", "give rotate too"),
        ("mxfp4/rotate=4/signs=+-", "4 values"),
        ("mxfp4/seed=1", "seed needs rounding='stochastic'"),
        ("e4m3/32/tensor_scale=auto", "tensor_scale needs narrow scales"),
        ("e8m0/32", "is for scales"),
    ],
)
def test_bad_input(text, message):
    with pytest.raises(ValueError, match=message):
        through(text)


def test_a_mistyped_name_is_told_the_schemes():
    with pytest.raises(ValueError, match="did you mean 'mxfp4'"):
        lp.Scheme("mxpf4")


def test_quantize_sends_a_scheme_to_the_call_that_takes_it():
    with pytest.raises(ValueError, match=r"use lp.Scheme\('nvfp4'\).quantize"):
        lp.quantize(X, "nvfp4")
