"""Why a model cannot be measured under a narrowing."""

import itertools
import re
from typing import Any

import torch

from lpemu.kinds.attention.torch_recorder import tensors_among
from lpemu.models.narrowing import Narrowing, matches
from lpemu.models.parts import Parts
from lpemu.models.run import Run
from lpemu.models.texts import Window

# A change in the probabilities beyond any that rounding makes: √ε of bf16.
_LEAK = 2.0**-3.5


def check_narrowing(model: Any, narrowing: Narrowing) -> None:
    names = [name for name, _ in itertools.chain(model.named_modules(), model.named_parameters()) if name]
    for what in ("only", "skip"):
        for pattern in getattr(narrowing, what):
            if not any(matches(name, pattern) for name in names):
                raise ValueError(
                    f"{what} holds {pattern!r}, which matches no module; "
                    f"their names are like {names[len(names) // 8]!r}, and * stands for any text"
                )
    implementation = model.config.get_text_config()._attn_implementation
    if narrowing.narrows_attention and re.search("flash|flex|paged", implementation or ""):
        raise ValueError(
            f"the model's attention runs inside {implementation}, where it cannot be narrowed; "
            "load it with attn_implementation='eager'"
        )


def check_loaded(model: Any, narrowing: Narrowing, gradients: bool) -> None:
    """accelerate leaves a placeholder for an offloaded weight, and brings in a new tensor at each use."""
    for number, (name, weight) in enumerate(model.named_parameters()):
        # The tokens go to the device of the first.
        is_needed = not number or gradients or (narrowing.narrows_linear and narrowing.covers(name))
        if weight.is_meta and is_needed:
            raise ValueError(
                f"{name} is offloaded, or was never loaded; "
                "load the whole model on GPUs, or the whole of it on the CPU"
            )


def not_a_number(parts: Parts, narrowing: Narrowing, number: int, tokens: Any) -> ValueError:
    """Looking at each output makes the GPU wait, so only a pass that failed is run again for it."""
    places = []

    def watched(name: str, _: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        out = forward(*args, **kwargs)
        if any(x.isnan().any() or x.isposinf().any() for x in tensors_among(out) if x.is_floating_point()):
            places.append(name)
        return out

    with parts.calling(watched):
        Run(parts, narrowing, lambda _: None, number).logits(tokens)
    place = f"; the first output with Inf or NaN is that of {places[0]}" if places else ""
    return ValueError(f"with {narrowing}, the model predicts NaN{place}")


def check_causal(model: Any, window: Window) -> None:
    """transformers also loads encoders such as BERT as causal models, and their perplexity would mean nothing."""
    first, second = window.tokens[:2].tolist()
    tokens = torch.tensor([[first, second], [first, abs(second - 1)]], device=model.device)
    one, other = model(input_ids=tokens, use_cache=False).logits[:, 0].float().softmax(-1)
    if (one - other).abs().sum() > _LEAK:
        raise ValueError(
            f"the predictions of this {type(model).__name__} depend on later tokens; give a causal model"
        )
