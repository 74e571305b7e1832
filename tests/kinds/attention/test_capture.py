import importlib.util
import math

import numpy as np
import pytest

import lpemu as lp


@pytest.fixture
def torch(require):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    module = importlib.import_module("torch")
    module.manual_seed(0)
    return module


def assert_reproduces(problem, out):
    np.testing.assert_allclose(lp.truth(problem).out.reshape(out.shape), out.detach(), atol=2e-6)


@pytest.mark.parametrize("batch", [(), (4,), (2, 4), (3, 2, 4)])
@pytest.mark.parametrize("variant", ["plain", "causal", "scale", "boolean", "additive"])
def test_scaled_dot_product_attention(torch, batch, variant):
    q, k, v = (torch.randn(*batch, length, 8) for length in (5, 7, 7))
    options = {
        "causal": {"is_causal": True},
        "scale": {"scale": 0.1},
        "boolean": {"attn_mask": torch.arange(35).reshape(5, 7) % 3 > 0},
        "additive": {"attn_mask": torch.randn(*batch, 1, 7)},
    }.get(variant, {})
    attend = torch.nn.functional.scaled_dot_product_attention
    (problem,) = lp.capture(attend, q, k, v, **options)
    assert_reproduces(problem, attend(q, k, v, **options))


def test_grouped_bf16_heads_are_copied_as_they_are(torch):
    q, k, v = (torch.randn(1, heads, 5, 8).bfloat16() for heads in (4, 2, 2))
    (problem,) = lp.capture(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    original = k.tolist()
    k.zero_()
    assert (problem.k.tolist(), problem.formats[1].name) == (original, "bf16")


@pytest.mark.parametrize("variant", ["masked_fill", "in place", "where", "bias first", "reshaped"])
def test_attention_written_out(torch, variant):
    q, k, v, bias = torch.randn(4, 2, 3, 6, 6)
    hidden = torch.ones(6, 6).triu(1).bool()

    def attend():
        scores = q @ k.transpose(-1, -2)
        if variant == "masked_fill":
            scores = (scores / math.sqrt(6)).masked_fill(hidden, torch.finfo(q.dtype).min)
        elif variant == "in place":
            scores *= 0.3
            scores += bias
            scores.masked_fill_(hidden, -math.inf)
        elif variant == "where":
            scores = torch.where(hidden, -math.inf, 0.5 * scores)
        elif variant == "bias first":
            scores = (bias + scores) * 0.25
        else:
            scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 3, 6, 6) + bias[0]
            return torch.bmm(scores.softmax(-1).view(6, 6, 6), v.flatten(0, 1))
        return torch.nn.functional.softmax(scores.float(), dim=-1).to(v.dtype) @ (v @ bias)

    (problem,) = lp.capture(attend)
    assert_reproduces(problem, attend())
    assert (str(problem.mask) == "b" and problem.bias is None) == (variant in ("masked_fill", "where"))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(torch, need_weights):
    layer, x = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(1, 5, 16)
    options = {"attn_mask": torch.randn(5, 5), "need_weights": need_weights}
    (problem,) = lp.capture(layer, x, x, x, **options)
    heads = torch.tensor(lp.truth(problem).out).float().transpose(1, 2).reshape(1, 5, 16)
    torch.testing.assert_close(layer.out_proj(heads), layer(x, x, x, **options)[0])


def test_every_layer_in_order(torch):
    layer = torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    problems = lp.capture(lambda: [layer(torch.randn(1, length, 16)) for length in (3, 4, 5)])
    assert [problem.q.shape for problem in problems] == [(1, 2, length, 8) for length in (3, 4, 5)]


def test_what_cannot_be_followed_is_not_guessed(torch):
    q, k, v = torch.randn(3, 4, 4)
    sinks = torch.ones(4, 1)
    for operation, weights in (
        ("relu", lambda s: s.relu().softmax(-1)),
        ("softmax", lambda s: s.softmax(0)),
        ("masked_fill", lambda s: s.masked_fill(q > 0, 0).softmax(-1)),
        ("tanh", lambda s: (s + q).tanh().softmax(-1)),
        ("tanh", lambda s: (s - s.amax(-1, keepdim=True)).tanh().softmax(-1)),
        ("cat", lambda s: torch.cat([s, q[:, :1]], -1).softmax(-1)[:, :-1]),
        ("cat", lambda s: torch.cat([s - 1, sinks], -1).softmax(-1)[:, :-1]),
        ("mul", lambda s: (2 * torch.cat([s, sinks], -1)).softmax(-1)[:, :-1]),
        ("getitem", lambda s: torch.cat([s, sinks], -1).softmax(-1)[:, 1:]),
    ):
        with pytest.raises(ValueError, match=f"can be captured: the scores pass through {operation};"):
            lp.capture(lambda weights=weights: weights(q @ k.T) @ v)
    with pytest.warns(UserWarning, match="1 of the model's attentions are left out"):
        assert len(lp.capture(lambda: [(q @ k.T).softmax(axis) @ v for axis in (0, 1)])) == 1
