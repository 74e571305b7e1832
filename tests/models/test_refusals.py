"""What `model_cost` refuses, and the reasons that it gives."""

import copy
import importlib.util
import math
import os

import pytest

import lpemu as lp
from lpemu import Narrowing

if not os.environ.get("LPEMU_REQUIRE_ALL") and not importlib.util.find_spec("transformers"):
    pytest.skip("transformers is not installed", allow_module_level=True)

import torch

from tests.corpus.tiny_models import tiny_model
from tests.models.tiny import TEXTS, e4m3, tiny, with_attention


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda scores: scores.relu().softmax(-1), "its scores pass through relu"),
        (torch.sigmoid, "it is a LlamaAttention in which none was recognised"),
    ],
)
def test_an_attention_that_cannot_be_followed_is_refused_by_name(weights, message):
    def attend(eager, module, q, k, v, mask, **options):
        if module.layer_idx != 1:
            return eager(module, q, k, v, mask, **options)
        return (weights(q @ q.mT).tril() @ q).transpose(1, 2), None

    model = with_attention(tiny("llama"), attend)
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.self_attn cannot be narrowed: {message}"):
        lp.model_cost(model, TEXTS, Narrowing(cache="e4m3"))
    assert len(lp.model_cost(model, TEXTS[0], Narrowing(cache="e4m3", skip="model.layers.1")).layers) == 3


@pytest.mark.parametrize(
    ("multiply", "message"),
    [
        (lambda x, weight: torch.einsum("btk,nk->btn", x, weight), "einsum"),
        (lambda x, weight: x.new_zeros(*x.shape[:2], len(weight)), "code outside torch"),
    ],
)
def test_weights_that_cannot_be_followed_are_refused_by_name(multiply, message):
    model = copy.deepcopy(tiny("llama"))
    layer = model.model.layers[1].mlp.up_proj
    layer.forward = lambda x: multiply(x, layer.weight)
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.mlp\.up_proj go to {message}"):
        lp.model_cost(model, TEXTS, Narrowing(weights="int8"))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"cache": "e4m3/block"}, {}, "need Q, K and V in one fp8 format"),
        ({"weights": "int8/token"}, {}, "choose from channel"),
        ({"recipe": "cublas-sm90"}, {}, "linear_recipe one for a GEMM"),
        ({"head": True}, {}, "needs weights"),
        ({"cache": "e4m3", "skip": "layers.1"}, {}, "'layers.1', which matches no module"),
        ({"cache": "e4m3", "only": "*.mlp"}, {}, "leaves no layer to narrow"),
        ({"attention": "e4m3", "recipe": "ck-gfx942"}, {}, "in model.layers.0.self_attn: .*e4m3fn"),
        ({}, {"window": 10**6}, "window must be from 2 to 2048"),
        ({}, {"text": "words"}, "give tokenizer="),
        ({}, {"text": [1, 96]}, "from 0 to 95"),
        ({}, {"text": [[1, 2], [3]]}, "text 1 .* two or more"),
        ({}, {"text": None}, "text must be a string"),
        ({}, {"narrowing": "e4m3"}, r"such as lp\.Narrowing"),
        ({}, {"model": torch.nn.Identity()}, "a transformers model"),
    ],
)
def test_bad_input(fields, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lp.model_cost(**{"model": tiny("llama"), "text": TEXTS, "narrowing": Narrowing(**fields)} | options)


def test_models_that_cannot_be_measured_are_refused():
    fused = tiny_model("llama", attn_implementation="flex_attention")
    with pytest.raises(ValueError, match="inside flex_attention"):
        lp.model_cost(fused, TEXTS, Narrowing(cache="e4m3"))
    with pytest.raises(ValueError, match="predicts the next token"):
        lp.model_cost(fused.base_model, TEXTS, Narrowing())
    with pytest.raises(ValueError, match="depend on later tokens"):
        lp.model_cost(tiny_model("bert", is_decoder=False), TEXTS, Narrowing())


def test_nan_is_refused_with_its_place():
    spoiled = Narrowing(weights=lambda x: x * math.nan, only="model.layers.[23].mlp")
    with pytest.raises(ValueError, match=r"with weights <lambda>.* that of model.layers.2.mlp.gate_proj$"):
        lp.model_cost(tiny("llama"), TEXTS, spoiled)
    with pytest.raises(ValueError, match="the gradient holds NaN"):
        lp.model_cost(tiny("llama"), TEXTS, Narrowing(gradients=lambda x: e4m3(x, -1)))
    model = copy.deepcopy(tiny("llama"))
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match=r"with nothing narrowed.* that of model.layers.1.mlp.down_proj$"):
        lp.model_cost(model, TEXTS, Narrowing(weights="int8", only="model.layers.0"))


def test_weights_that_are_not_loaded_are_refused():
    model = copy.deepcopy(tiny("llama"))
    model.model.layers[1].mlp.to("meta")
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.gate_proj.weight is offloaded"):
        lp.model_cost(model, TEXTS, Narrowing(weights="int8"))
