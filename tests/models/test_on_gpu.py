"""These need a GPU. Each scheme compiles its own kernels, so `pytest -n 12` saves minutes."""

import math

import pytest
from pytest import approx

import lpemu as lp
from lpemu import Narrowing
from lpemu.formats import narrowing as where
from tests.corpus.schemes import SCHEMES, differing_on

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

from tests.corpus.tiny_models import tiny_model  # noqa: E402

TEXTS = torch.randint(2, 96, (4, 48), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_has_the_cpus_bits(scheme):
    assert not differing_on("cuda", scheme, [(2, 19, 72), (21, 300)] * 2)
    assert not differing_on("cuda", scheme, [(256, 2048)], "bfloat16")
    assert not differing_on("cuda", scheme, [(256, 2048)], "float16")


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "nvfp4/stochastic/seed=1", "e4m3/token", "e2m1/16/e5m3/rotate=32"]
)
def test_a_large_matrix_and_its_unaligned_views_too(scheme):
    scheme = lp.Scheme(scheme)
    x = torch.randn(4096, 4112, generator=torch.Generator().manual_seed(0)).bfloat16()
    for start in (0, 16, 3, 5):
        columns = slice(start, start + 4096)
        assert scheme(x.cuda()[:, columns]).cpu().equal(scheme(x[:, columns]))


def test_a_tensor_in_fp8():
    x, scheme = torch.randn(64, 64).to(torch.float8_e4m3fn), lp.Scheme("nvfp4")
    assert scheme(x.cuda()).cpu().equal(scheme(x))


def test_a_model_with_inf_is_refused():
    model = tiny_model("llama").cuda()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.inf
    with pytest.raises(ValueError, match=r"that of model.layers.1.mlp.up_proj$"):
        lp.model_cost(model, TEXTS, Narrowing(weights="mxfp4"))


def test_values_past_the_reach_of_32_bits():
    x, scheme = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device="cuda"), lp.Scheme("mxfp4")
    assert scheme(x)[-16:].cpu().equal(scheme(x[-16:].cpu()))


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_block_with_inf_or_nan_becomes_nan(special):
    x = torch.ones(96, device="cuda")
    x[40] = special
    assert lp.Scheme("mxfp4")(x).isnan().tolist() == [32 <= place < 64 for place in range(96)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_a_model_costs_the_same_when_the_cpu_narrows_its_tensors(name, dtype, monkeypatch):
    model = tiny_model(name).to("cuda", getattr(torch, dtype))
    served = Narrowing(weights="nvfp4", activations="mxfp8/rotate=16", cache="e4m3")
    trained = Narrowing(weights="mxfp6", gradients="mxfp8/stochastic/seed=1")

    def costs():
        return [lp.model_cost(model, TEXTS, x, rank=x is served) for x in (served, trained)]

    found = costs()
    monkeypatch.setattr(where, "_has_triton", lambda: False)
    wanted = costs()
    assert [x.kl.value for x in found] == [x.kl.value for x in wanted] and found[0].kl.value > 1e-3
    # torch's backward kernels add in no fixed order.
    assert found[0].layers[0].share.value == approx(wanted[0].layers[0].share.value, rel=0.02)
    assert found[1].gradient_sums == tuple(approx(x, rel=0.02) for x in wanted[1].gradient_sums)


@pytest.mark.parametrize(
    "narrowing",
    [
        Narrowing(weights="int4/32"),
        Narrowing(weights=lambda x: x.to(torch.float8_e5m2).float()),
        Narrowing(attention="e4m3/head", recipe="flash3-sm90"),
    ],
    ids=["scheme", "function", "recipe"],
)
def test_a_model_costs_about_the_same_on_either_device(narrowing):
    model = tiny_model("llama", head_dim=64)
    wanted = lp.model_cost(model, TEXTS, narrowing).kl.value
    assert lp.model_cost(model.cuda(), TEXTS, narrowing).kl.value == approx(wanted, rel=0.05)
