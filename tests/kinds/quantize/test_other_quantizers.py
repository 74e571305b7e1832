"""torchao's quantizers and torch's casts, as they are and with faults planted in torch."""

import importlib.util

import numpy as np
import pytest

import lpemu as lp

ELEMENTS = {"e4m3fn": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn_x2"}


@pytest.fixture(scope="module")
def torch(require):
    require(importlib.util.find_spec("torchao"), "torchao is not installed")
    return importlib.import_module("torch")


@pytest.fixture(params=["normal", "wide", "real"])
def x(request, torch, shared):
    if request.param == "real":
        tensors = lp.read_inputs(shared("samples/smollm2-layer12.safetensors"), "qkv")
        values = np.concatenate([x.astype(np.float32).reshape(-1, 256)[:128] for x in tensors.values()])
        return torch.from_numpy(values)
    random = np.random.RandomState(0)
    values = random.standard_normal((256, 256))
    if request.param == "wide":
        values *= 2.0 ** random.randint(-80, 80, (256, 8)).repeat(32, 1) * 2.0 ** random.randint(
            -12, 1, (256, 256)
        )
        values[3], values[:, :32] = 0, values[:, :32] * (random.rand(256, 32) < 0.1)
    return torch.from_numpy(values).float()


def to_mx(torch, x, format, rule):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    dtype = getattr(torch, ELEMENTS[format]) if format in ELEMENTS else f"fp6_{format}"
    return to_mx(x, dtype, 32, ScaleCalculationMode(rule))[::-1]


def by_groups(torch, x, extents, quotient):
    """A kernel with float32 scales. `quotient` takes x, its peaks and its scales."""
    peaks = torch.nn.functional.max_pool2d(x.float().abs()[None], extents, ceil_mode=True)[0].clamp(min=1e-12)
    scales = peaks * (1 / 448)
    spread = (y.repeat_interleave(extents[0], 0).repeat_interleave(extents[1], 1) for y in (peaks, scales))
    return quotient(x.float(), *spread).clamp(-448, 448).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize("given", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e2m3", "e3m2", "e2m1"])
def test_torchaos_mx_passes_under_its_own_rule_alone(torch, x, format, given):
    x = x.to(getattr(torch, given))
    for rule, other in (("floor", "ceil"), ("ceil", "floor"), ("even", "floor"), ("rceil", "floor")):
        outputs = to_mx(torch, x, format, rule)
        lp.assert_ok(lp.Quantize(x, format, rule=rule), outputs)
        explanation = lp.explain(lp.Quantize(x, format, rule=other), outputs)
        assert [suspect.name for suspect in explanation] == ["wrong-scale-rule"], explanation


@pytest.mark.parametrize("given", ["float32", "bfloat16"])
@pytest.mark.parametrize("two_levels", [False, True])
def test_torchaos_nvfp4_passes(torch, x, two_levels, given):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    x = x.to(getattr(torch, given))
    outer = per_tensor_amax_to_scale(x.abs().max()) if two_levels else None
    scales, codes = nvfp4_quantize(x, 16, outer)
    problem = lp.Quantize(x, "e2m1", block=16, scale_format="ue4m3", tensor_scale=outer)
    lp.assert_ok(problem, (codes.view(torch.float4_e2m1fn_x2), scales))
    assert lp.explain(problem, (codes << 4 | codes >> 4, scales))[0].name == "nibbles-swapped"


def test_torchao_halves_blocks_at_the_foot_of_float32(torch):
    """It stores the scale 2^−127, and divides by 2^−126."""
    x = torch.full((1, 32), 2.0**-120)
    assert lp.check(lp.Quantize(x, "e4m3fn"), to_mx(torch, x, "e4m3fn", "floor")).status == "fail"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "bfloat16", "float16"])
def test_torchs_casts_pass(torch, x, name):
    saturates = bool(torch.tensor(1e30).to(getattr(torch, name)).float().isfinite()) and "8" in name
    lp.assert_ok(
        lp.Quantize(x, name, scales="none", saturate=saturates), x.to(getattr(torch, name)), exact=True
    )


@pytest.mark.parametrize("scales", ["tensor", "row", "group", "block"])
def test_dividing_and_multiplying_pass_and_bf16_fails(torch, x, scales):
    x = x[:256]
    problem = lp.Quantize(x, "e4m3fn", scales=scales, least_peak=1e-12)
    extents = {"tensor": (256, 256), "row": (1, 256), "group": (1, 128), "block": (128, 128)}[scales]
    for quotient in (lambda x, _, s: x / s, lambda x, _, s: x * (1 / s), lambda x, peak, _: x * (448 / peak)):
        lp.assert_ok(problem, by_groups(torch, x, extents, quotient))
    for name, quotient in {
        "through-bf16": lambda x, _, s: (x / s).bfloat16(),
        "truncated": lambda x, _, s: torch.from_numpy(_truncated((x / s).numpy())),
    }.items():
        assert lp.explain(problem, by_groups(torch, x, extents, quotient))[0].name == name


def _truncated(x):
    step = 2.0 ** (np.maximum(np.frexp(x)[1], -5) - 4)
    return (np.trunc(x / step) * step).astype(np.float32)


def test_a_missing_clamp_and_a_zero_block_are_named(torch, x):
    x = x[:256].clone()
    x[1] = 0
    codes, scales = to_mx(torch, x, "e4m3fn", "floor")
    overflows = (x / scales.float().repeat_interleave(32, 1)).abs() > 464
    unclamped = torch.where(overflows, 0x7F, codes.view(torch.uint8))
    assert lp.explain(lp.Quantize(x, "e4m3fn"), (unclamped, scales))[0].name == "unsaturated"
    scales = x.abs().amax(1, keepdim=True) / 448
    outputs = {"codes": (x / scales).to(torch.float8_e4m3fn), "scales": scales}
    assert lp.explain(lp.Quantize(x, "e4m3fn", scales="row"), outputs)[0].name == "zero-block-nan"
