"""Loads a Hugging Face model, and checks that it is one that can be measured."""

import os
from typing import Any

from lpemu.base import progress

try:
    import torch
    import transformers
except ModuleNotFoundError as error:
    raise ValueError(f"a model's cost needs {error.name}: pip install torch transformers") from None


def loaded(model: Any, tokenizer: Any, device: str = "cpu", dtype: str = "float32") -> tuple[Any, Any]:
    """A name or a folder is read to that device and type, from safetensors alone, and none of its code is run."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        if name.startswith((".", "/", "~")) and not os.path.isdir(name):
            raise ValueError(
                f"model {name!r} is no folder; give one that save_pretrained wrote, or a model's name"
            )
        try:
            torch.empty(0, device=device)
        # A build of torch without CUDA asserts.
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"device {device!r} cannot be used: {_first_line(error)}") from None
        progress.note(f"loading {name}")
        lacking = "cannot be loaded as a causal language model"
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, use_safetensors=True, trust_remote_code=False
            ).to(device)
            lacking = "has no usable tokenizer; save one beside it with save_pretrained"
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"model {name!r} {lacking}: {_first_line(error)}") from None
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, its name or its folder, not {type(model).__name__}; "
            "of a wrapper such as PEFT's or torch.compile's, give the model inside"
        )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            f"model is a {type(model).__name__}; give a decoder that predicts the next token, "
            "as AutoModelForCausalLM loads it"
        )
    if getattr(model, "is_quantized", False):
        raise ValueError(f"this {type(model).__name__} is quantized already; load it in 16 bits or more")
    return model, tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(": ")
