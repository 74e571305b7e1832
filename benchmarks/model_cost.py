"""The figures on models in docs/measurements.md: `python -m benchmarks.model_cost [PART ...]`.

The part `device` needs a GPU with 80 GB, and runs only when it is named.
The texts are topics of Python's own reference, which every installation has.
"""

import functools
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import lpemu as lp
from lpemu.models.estimate import positive_ratio, ratio
from lpemu.models.parts import Parts
from lpemu.models.run import Run
from tests.corpus.imitations import rotated_mxfp4, with_narrowed_layer

SMOL, DISTIL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXTS = [
    topics[name]
    for name in ("execmodel", "objects", "import", "types", "calls", "assignment", "comparisons", "debugger")
]
CACHE = lp.Narrowing(cache="e4m3")


def formats() -> None:
    narrowings = [
        lp.Narrowing(attention="fp32", weights="fp32"),
        *(lp.Narrowing(cache=format) for format in ("int8/token", "e4m3", "mxfp4")),
        lp.Narrowing(attention="e4m3/head", recipe="flash3-sm90"),
        lp.Narrowing(weights="e4m3", activations="e4m3"),
        lp.Narrowing(weights="nvfp4"),
    ]
    start = time.process_time()
    print(lp.model_cost(SMOL, TEXTS, narrowings, max_tokens=512))
    print(
        f"{(time.process_time() - start) / len(TEXTS) / (len(narrowings) + 1):.1f} s of CPU for a window's pass"
    )


def types() -> None:
    """What a 16-bit model's own rounding adds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    narrowings = [lp.Narrowing(weights=x) for x in ("int8", "nvfp4")]
    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
        print(lp.model_cost(model, TEXTS[:4], narrowings, tokenizer=tokenizer, max_tokens=128))


def ranking() -> None:
    """Holds the ranking, which takes one backward pass, against a run for each layer."""
    ranked = lp.model_cost(SMOL, TEXTS, CACHE, max_tokens=128)
    names = [layer.name for layer in ranked.layers]
    alone = lp.model_cost(SMOL, TEXTS, [lp.Narrowing(cache="e4m3", only=x) for x in names], max_tokens=128)
    measured = np.array([cost.kl.value for cost in alone.values()])
    shares, lows, highs = np.array([layer.share for layer in ranked.layers]).T
    parts = measured / measured.sum()
    print(f"the layers' own KLs add up to {measured.sum() / ranked.kl.value:.2f} of the whole")
    print(f"correlation {np.corrcoef(shares, parts)[0, 1]:.2f}")
    print(f"{((lows < parts) & (parts < highs)).sum()} of {len(names)} intervals hold the layer's own part")
    print(f"the five costliest alone are ranked {(np.argsort(-measured)[:5] + 1).tolist()}")


def coverage() -> None:
    for model in (SMOL, DISTIL):
        print(model)
        _coverage_on(model)


def _coverage_on(model: str) -> None:
    """How often the interval from a few texts holds the figure of all of them."""
    texts = list({text[:200]: text for text in topics.values() if len(text) > 600}.values())
    sums = lp.model_cost(model, texts, CACHE, max_tokens=128, rank=False).sums
    generator = np.random.default_rng(0)
    for name, estimate, above in (
        ("KL", positive_ratio, sums.kl),
        ("loss", ratio, sums.loss - sums.reference_loss),
    ):
        whole = above.sum() / sums.tokens.sum()
        for count in (3, 8):
            found = [
                estimate(above[x], sums.tokens[x]) for x in generator.integers(len(texts), size=(2000, count))
            ]
            print(
                f"{name}, {count} of {len(texts)} texts: {np.mean([x.low < whole < x.high for x in found]):.1%}"
            )


def rotation() -> None:
    """With nothing rounded, a rotation must cancel in every product."""
    schemes = [lp.Scheme("fp32", rotate=size, signs=signs) for size, signs in ((16, None), (64, 1))]
    narrowings = [lp.Narrowing(attention=x, weights=x, head=True) for x in schemes]
    print(lp.model_cost(SMOL, TEXTS[:4], narrowings, max_tokens=256))


def imitation() -> None:
    """One layer in rotated MXFP4: by a scheme, and in plain torch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(TEXTS[:4], max_length=256, truncation=True)
    tokens = torch.tensor(tokens.input_ids)

    @torch.no_grad()
    def predictions(model):
        return model(tokens).logits[:, :-1].double().log_softmax(-1)

    exact = predictions(model)
    for layer in (f"model.layers.{x}" for x in ("0.self_attn.v_proj", "12.mlp.up_proj", "28.mlp.down_proj")):
        narrowing = lp.Narrowing(weights="mxfp4/rotate=16", activations="mxfp4", only=layer)
        ours = lp.model_cost(model, tokens, narrowing, rank=False).kl.value
        found = predictions(with_narrowed_layer(model, layer, rotated_mxfp4))
        theirs = float((exact.exp() * (exact - found)).sum(-1).mean())
        print(f"{layer}: KL {ours:.7f}, and {theirs:.7f} in torch, {abs(ours / theirs - 1):.1e} apart")


def device(layers: int = 32, lengths: tuple[int, ...] = (512, 1024, 2048, 8192)) -> None:
    """A narrowed pass beside a plain one, for random weights in the shape of Llama 3.1 8B."""
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"{torch.cuda.get_device_name()}, {model.num_parameters() / 1e9:.2f} billion weights")

    parts, windows = Parts(model), 8
    schemes = ("mxfp4", "nvfp4", "e4m3", "e2m1/16/e5m3/rotate=32")
    narrowings = {x: lp.Narrowing(weights=x, activations=x, cache=x) for x in schemes}

    def plain_pass(tokens):
        return model(input_ids=tokens[None], use_cache=False)

    def narrowed_pass(narrowing, tokens):
        return Run(parts, narrowing, lambda _: None).logits(tokens)

    def whole_call(rank, tokens):
        return lp.model_cost(model, [tokens] * windows, narrowings["nvfp4"], window=len(tokens), rank=rank)

    for length in lengths:
        tokens = torch.randint(config.vocab_size, (length,), device="cuda")
        works = [plain_pass, *(functools.partial(narrowed_pass, x) for x in narrowings.values())]
        plain, *others = _in_turns(works, tokens, 10)
        print(f"{length} tokens: a plain pass takes {plain[0] * 1e3:.0f} ms and {plain[1] / 1e9:.1f} GB")
        for scheme, found in zip(schemes, others, strict=True):
            print(f"  {scheme}: time and memory", (found / plain).round(2))
        # A ranking keeps every layer's activations for its backward pass.
        for rank in (False, True)[: 1 + (length <= 2048)]:
            (whole,) = _in_turns([functools.partial(whole_call, rank)], tokens, 2) / plain / [windows, 1]
            print(f"  model_cost in nvfp4 with {rank=}, for each window:", whole.round(2))


def _in_turns(works, tokens, rounds):
    """Each work's median seconds and peak bytes, without the first round, which compiles."""
    found = []
    for work in works * rounds:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.no_grad():
            work(tokens)
        torch.cuda.synchronize()
        found.append([time.perf_counter() - start, torch.cuda.max_memory_allocated()])
    return np.median(np.reshape(found, (rounds, len(works), 2))[1:], 0)


if __name__ == "__main__":
    usual = {part.__name__: part for part in (formats, types, ranking, coverage, rotation, imitation)}
    for name in sys.argv[1:] or usual:
        (usual | {"device": device})[name]()
