"""The imitations here use torch's own casts and transformers' own attention, and nothing of lpemu."""

import copy
import importlib.util
import inspect
import json
import math
import os

import numpy as np
import pytest
from pytest import approx

import lpemu as lp
from lpemu import Narrowing
from lpemu.base import progress
from lpemu.cli.main import main

if not os.environ.get("LPEMU_REQUIRE_ALL") and not importlib.util.find_spec("transformers"):
    pytest.skip("transformers is not installed", allow_module_level=True)

import torch
import transformers

from tests.corpus.imitations import rotated_mxfp4, with_narrowed_layer
from tests.corpus.tiny_models import tiny_model
from tests.models.tiny import ARCHITECTURES, TEXTS, e4m3, tiny, with_attention


def with_e4m3_cache(model, layer=None):
    def attend(eager, module, q, k, v, *others, **options):
        k, v = (e4m3(k), e4m3(v)) if layer in (None, module.layer_idx) else (k, v)
        return eager(module, q, k, v, *others, **options)

    return with_attention(model, attend)


@torch.no_grad()
def assert_agrees(cost, model, imitation, texts=TEXTS, rel=2e-3):
    exact, narrow = ([x(row[None], labels=row[None]) for row in texts] for x in (model, imitation))
    p, q = (torch.cat([x.logits[0, :-1] for x in outs]).double().log_softmax(-1) for outs in (exact, narrow))
    kl = float(torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean"))
    assert cost.kl.value == approx(kl, rel=rel) and kl > 1e-5
    assert cost.reference_perplexity.value == approx(math.exp(np.mean([x.loss for x in exact])), rel=1e-5)
    assert cost.perplexity.value == approx(math.exp(np.mean([x.loss for x in narrow])), rel=rel / 10)
    assert cost.flips.value == approx(float((p.argmax(-1) != q.argmax(-1)).float().mean()), abs=rel)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_nothing_narrowed_costs_nothing_and_an_e4m3_cache_what_its_imitation_does(name):
    recomputed = Narrowing(attention="fp32", weights="fp32", activations="fp32", head=True)
    costs = lp.model_cost(tiny(name), TEXTS, [Narrowing(), recomputed, Narrowing(cache="e4m3")])
    untouched, exact, narrow = costs.values()
    assert untouched.kl.value == 0 and abs(exact.kl.value) < 1e-9 and exact.left == ()
    assert_agrees(narrow, tiny(name), with_e4m3_cache(tiny(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_the_same_on_trained_models(name):
    from pydoc_data.topics import topics

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = torch.tensor([tokenizer(topics[x]).input_ids[:256] for x in ("execmodel", "objects", "import")])
    assert (
        lp.model_cost(model, texts, Narrowing(attention="fp32", weights="fp32"), rank=False).kl.value < 1e-6
    )
    # A last bit that tips one rounding changes all the later ones. With one layer narrowed there are none.
    for layer in (0, 4):
        cost = lp.model_cost(model, texts, Narrowing(cache="e4m3", only=f"*.{layer}"), rank=False)
        assert_agrees(cost, model, with_e4m3_cache(model, layer), texts, rel=1e-4)


@pytest.mark.parametrize(("name", "axis"), [("llama", -1), ("gpt2", -2)])
def test_linear_layers_agree_with_an_imitation(name, axis):
    twin = copy.deepcopy(tiny(name))
    for module in twin.base_model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.weight.data = e4m3(module.weight.data, axis)
            module.register_forward_pre_hook(lambda _, inputs: e4m3(inputs[0], -1))
    cost = lp.model_cost(tiny(name), TEXTS, Narrowing(weights="e4m3", activations="e4m3"))
    assert_agrees(cost, tiny(name), twin)
    assert cost.left == ("lm_head",) and "Not narrowed: lm_head" in repr(cost)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_rotation_alone_costs_nothing(name):
    rotation = lp.Scheme("fp32", rotate=32, signs=1)
    narrowings = [Narrowing(attention=rotation, weights=rotation, head=True), Narrowing(k=rotation)]
    assert all(0 < x.kl.value < 1e-9 for x in lp.model_cost(tiny(name), TEXTS[:1], narrowings).values())


def test_a_scheme_its_imitation_and_a_function_give_one_layer_the_same_cost():
    layer = "model.layers.1.mlp.up_proj"
    twin = with_narrowed_layer(tiny("llama"), layer, rotated_mxfp4)
    narrowings = [
        Narrowing(weights="mxfp4/rotate=16", activations="mxfp4", only=layer),
        Narrowing(weights=rotated_mxfp4, activations=rotated_mxfp4, only=layer),
    ]
    for cost in lp.model_cost(tiny("llama"), TEXTS, narrowings).values():
        assert_agrees(cost, tiny("llama"), twin, rel=1e-4)


def gradient(model):
    model.zero_grad()
    model(TEXTS[:1], labels=TEXTS[:1]).loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters()])


def test_the_gradients_error_agrees_with_an_imitation():
    twin = copy.deepcopy(tiny("llama"))
    exact = gradient(twin)

    def narrow_gradient(module, inputs, out):
        out.register_hook(e4m3)

    for module in twin.base_model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(narrow_gradient)
    error = gradient(twin) - exact
    found = lp.model_cost(tiny("llama"), TEXTS[0], Narrowing(gradients="e4m3/tensor"), rank=False).gradients
    assert found.error.value == found.bias.value == approx(float(error.norm() / exact.norm()), rel=0.01)
    assert found.gain.value == approx(float(error @ exact / (exact @ exact)), rel=0.05)
    assert all(x.grad is None for x in tiny("llama").parameters())


def test_stochastic_rounding_trades_the_gradients_bias_for_noise():
    narrowings = [Narrowing(gradients=x) for x in ("mxfp4/rceil", "mxfp4/rceil/stochastic")]
    nearest, random = (x.gradients for x in lp.model_cost(tiny("llama"), TEXTS, narrowings).values())
    assert random.error.value > nearest.error.value > 4 * random.bias.value


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts_agree_with_an_imitation(implementation):
    model = copy.deepcopy(tiny("gpt_oss"))
    model.set_experts_implementation(implementation)
    twin = copy.deepcopy(model)
    for name, weight in twin.named_parameters():
        if name.endswith("_proj"):
            weight.data = e4m3(weight.data, -2)
    cost = lp.model_cost(model, TEXTS[:1], Narrowing(weights="e4m3", only="*.experts"))
    assert_agrees(cost, model, twin, TEXTS[:1])


def test_a_linear_layer_with_one_output_is_narrowed_too():
    model = tiny_model("qwen2_moe", shared_expert_intermediate_size=48)
    assert (
        len(lp.model_cost(model, TEXTS[0], Narrowing(weights="int4", only="*.shared_expert_gate")).layers)
        == 4
    )


def test_a_recipe_rounds_p_as_an_imitation_does():
    def attend(eager, module, q, k, v, mask, scaling, **_):
        q, k, v = (e4m3(x, 2, 3).repeat_interleave(4 // x.shape[1], 1) for x in (q, k, v))
        scores = q @ k.mT * scaling + mask
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        out = p.to(torch.float8_e4m3fn).float() @ v / p.sum(-1, keepdim=True)
        return out.bfloat16().float().transpose(1, 2), None

    plain_p = lp.get_recipe("ck-gfx1250-seeded-sink").replace(p_scaling="none")
    cost = lp.model_cost(tiny("llama"), TEXTS, Narrowing(attention="e4m3/head", recipe=plain_p))
    assert_agrees(cost, tiny("llama"), with_attention(tiny("llama"), attend))
    assert cost.evidence == cost.to_dict()["evidence"] == "assumed"
    assert all("no silicon data" in shown for shown in (repr(cost), cost._repr_html_()))


@pytest.mark.parametrize(
    ("formats", "recipe", "evidence"),
    [
        ({"cache": "mxfp4"}, {"recipe": "flash3-sm90"}, "assumed"),
        ({"attention": "mxfp4"}, {"recipe": "ck-gfx1250"}, "assumed"),
        ({"weights": "uint4/32"}, {"linear_recipe": "gfx1250"}, "assumed"),
        ({"weights": "e4m3/block", "activations": "e4m3/block"}, {"linear_recipe": "gfx1250"}, "assumed"),
        (
            {"weights": "e4m3/tensor", "activations": "e4m3/tensor"},
            {"linear_recipe": "cublas-sm90"},
            "measured",
        ),
    ],
)
def test_a_recipe_gets_the_operands_that_run_without_one(formats, recipe, evidence):
    name, only = ("gpt_oss", "*.0.self_attn") if "recipe" in recipe else ("llama", "*.0.self_attn.q_proj")
    narrowings = [Narrowing(**formats, **more, only=only) for more in ({}, recipe)]
    plain, emulated = lp.model_cost(tiny(name), TEXTS[0], narrowings, rank=True).values()
    assert emulated.layers[0].rms == approx(plain.layers[0].rms, rel=0.1)
    assert emulated.kl.value != plain.kl.value and (plain.evidence, emulated.evidence) == (None, evidence)


@torch.no_grad()
def test_a_layers_own_error_agrees_with_an_imitation():
    name, model, inputs = "model.layers.1.mlp.up_proj", tiny("llama"), []
    layer = model.get_submodule(name)
    with layer.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
        model(TEXTS)
    exact, narrow = (inputs[0] @ weight.T for weight in (layer.weight, e4m3(layer.weight, -1)))
    (found,) = lp.model_cost(model, TEXTS, Narrowing(weights="e4m3", only=name)).layers
    assert found.rms == approx(float((narrow - exact).norm() / exact.norm()), rel=1e-4)


def test_a_planted_outlier_makes_its_layer_the_costliest():
    model = copy.deepcopy(tiny("gpt2"))
    # A bias on K changes no softmax, but it widens the scale.
    model.transformer.h[2].attn.c_attn.bias.data[64] = 60
    cost = lp.model_cost(model, TEXTS, Narrowing(cache="int8"))
    without = lp.model_cost(model, TEXTS, Narrowing(cache="int8", skip="*.h.2"))
    assert cost.layers[0].name == "transformer.h.2.attn" == without.left[0]
    assert cost.layers[0].share.value == approx(1 - without.relative_to(cost).value, abs=0.03)
    assert sum(x.sum() for x in cost.layer_parts.values()) == approx(cost.sums.kl.sum(), rel=0.1)
    assert lp.plots.layers(cost).get_yticklabels()[0].get_text() == "transformer.h.2.attn"


def test_a_16_bit_model_loses_nothing_to_its_own_format():
    model = copy.deepcopy(tiny("gemma2")).bfloat16()
    cost = lp.model_cost(model, TEXTS[0], Narrowing(attention="bf16", weights="bf16"))
    assert cost.kl.value == 0 and "own bfloat16 rounding" in repr(cost)


def test_intervals_say_what_they_rest_on():
    def cost(text, **options):
        return lp.model_cost(tiny("llama"), text, Narrowing(cache="e4m3"), rank=False, **options)

    texts, windows, single = cost(TEXTS), cost(TEXTS.flatten(), window=24), cost(TEXTS.flatten())
    assert texts.kl == windows.kl and 0 < texts.kl.low < texts.kl.value < texts.kl.high
    assert "between 3 texts" in repr(texts) and "3 windows of one text" in repr(windows)
    assert math.isnan(single.kl.low) and "One window gives no interval" in repr(single)
    assert len(cost(TEXTS, window=12).sums.kl) == 3, "the windows of a text are one observation"
    with pytest.raises(ValueError, match="another model, text or window"):
        texts.relative_to(single)

    padded = {"input_ids": TEXTS, "attention_mask": (torch.arange(24) < 10).expand(3, -1).long()}
    assert cost(padded).kl == cost(TEXTS.tolist(), max_tokens=10).kl
    start = tiny("llama").config.bos_token_id
    assert cost([start, 5, 6, 7, 8], window=3).kl == cost([[start, 5, 6], [start, 7, 8]]).kl


def state_of(model):
    modules = [
        (x.training, len(x._forward_hooks), len(x._forward_pre_hooks), set(vars(x))) for x in model.modules()
    ]
    weights = [(x.detach().numpy().tobytes(), x.grad, x.requires_grad) for x in model.parameters()]
    return modules, weights, model.config.to_dict(), torch._C._len_torch_function_stack()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_ranking_changes_no_prediction_even_where_the_model_overwrites_an_output(dtype):
    model, narrowing = copy.deepcopy(tiny("llama")).to(dtype), Narrowing(weights="mxfp6", cache="mxfp8")
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, inputs, out: out.mul_(2))
    ranked, plain = (lp.model_cost(model, TEXTS, narrowing, rank=rank) for rank in (True, False))
    assert ranked.kl == plain.kl and len(ranked.layers) == 4 * 8


def test_a_modules_own_forward_keeps_its_signature_and_its_place():
    model, signatures = copy.deepcopy(tiny("llama")), set()
    layer = model.model.layers[1].mlp.up_proj

    def forward(x, name=None):
        signatures.add(str(inspect.signature(layer.forward)))
        return x @ layer.weight.T

    layer.forward, narrowing = forward, Narrowing(weights="int8")
    found, wanted = (lp.model_cost(x, TEXTS[0], narrowing).kl.value for x in (model, tiny("llama")))
    assert found == approx(wanted, rel=1e-3)
    assert layer.forward is forward and signatures == {"(x, name=None)"}


def test_the_model_is_left_as_it_was_even_after_an_interruption():
    model, steps = copy.deepcopy(tiny("gpt2")).train(), []
    model.transformer.h[0].eval()
    before, narrowing = state_of(model), Narrowing(cache="e4m3", weights="int8")

    class Listener(progress.Listener):
        stop_at = math.inf

        def advance(self, task, done, total):
            steps.append(done / total)
            if done / total > self.stop_at:
                raise KeyboardInterrupt

    with progress.listening(listener := Listener()):
        with torch.inference_mode():
            cost = lp.model_cost(model, TEXTS[0], narrowing)
        assert state_of(model) == before and steps == sorted(steps) and steps[-1] == 1 and len(steps) > 20
        listener.stop_at = 0.7
        with pytest.raises(KeyboardInterrupt):
            lp.model_cost(model, TEXTS[0], narrowing)
    assert state_of(model) == before
    assert cost.kl.value == lp.model_cost(tiny("gpt2"), TEXTS[0], narrowing).kl.value, "dropout was off"


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2"])
def test_capture_finds_sinks_windows_and_soft_caps(name):
    outs, layers = [], tiny(name).model.layers
    hooks = [x.self_attn.o_proj.register_forward_pre_hook(lambda _, ins: outs.append(ins[0])) for x in layers]
    problems = lp.capture(tiny(name), TEXTS)
    for hook, problem, out, layer in zip(hooks, problems, outs, layers, strict=True):
        hook.remove()
        np.testing.assert_allclose(lp.truth(problem).out.swapaxes(1, 2).reshape(out.shape), out, atol=2e-5)
        if name == "gpt_oss":
            assert problem.sink.tolist() == layer.self_attn.sinks.tolist()
    found = [(str(x.mask), x.bias, x.kv_heads, x.softcap) for x in problems[:2]]
    assert found == [(mask, None, 2, 1.0 if name == "gemma2" else None) for mask in ("b:7,0", "b")]


def test_a_short_last_window_counts_for_its_tokens_in_the_gradients_figures():
    tokens = torch.randint(2, 96, (4 * 128 + 2,), generator=torch.Generator().manual_seed(0))
    narrowing = Narrowing(weights="mxfp4", activations="mxfp4", gradients="mxfp4")
    whole, longer = (
        lp.model_cost(tiny("llama"), x, narrowing, window=128, rank=False).gradients
        for x in (tokens[:-2], tokens)
    )
    assert longer.error.value == approx(whole.error.value, rel=0.01)
    assert longer.gain.value == approx(whole.gain.value, rel=0.01)


def test_rows_of_one_text_each_and_autocast():
    narrowing = Narrowing(cache="e4m3")
    assert (
        lp.model_cost(tiny("llama"), TEXTS.split(1), narrowing).kl
        == lp.model_cost(tiny("llama"), TEXTS, narrowing).kl
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert lp.model_cost(tiny("llama"), TEXTS, narrowing).dtype == "bfloat16"


def test_the_command(tmp_path, monkeypatch, capsys):
    import tokenizers

    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    tiny("llama").save_pretrained("tiny")
    for number, row in enumerate(TEXTS.tolist()):
        (tmp_path / f"{number}.txt").write_text(" ".join(map(str, row)))
    line = "cost ./tiny 0.txt 1.txt 2.txt --cache e4m3 --cache mxfp4 --weights int8 --json --plot cost.png"
    assert main(line.split()) == 0
    printed = json.loads(capsys.readouterr().out)["cache mxfp4, weights int8/channel"]
    expected = lp.model_cost(tiny("llama"), TEXTS, Narrowing(cache="mxfp4", weights="int8")).kl
    assert printed["kl"] == approx(expected._asdict(), rel=1e-3)
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")

    assert (
        main(
            ["cost", "./tiny", "0.txt", "--cache", "e4m3", "--dtype", "bfloat16", "--device", "cpu", "--json"]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["cache e4m3fn/tensor"]["dtype"] == "bfloat16"
    assert main(["cost", "./tiny", "0.txt", "--cache", "e4m3", "--device", "gpu"]) == 2
    assert "device 'gpu' cannot be used" in capsys.readouterr().err

    (tmp_path / "tiny/model.safetensors").rename("tiny/pytorch_model.bin")
    assert main(["cost", "./tiny", "0.txt", "--cache", "e4m3"]) == 2
    assert "no file named model.safetensors" in capsys.readouterr().err, "a pickle is not opened"
