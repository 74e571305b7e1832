"""Attention problems taken from a running torch model."""

from collections.abc import Callable
from typing import Any

from lpemu.kinds.attention.problem import Attention


def capture(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Attention]:
    """Run `model(*args, **kwargs)` without gradients, and return each attention that it computes, in order.

    Q, K and V are copies of what reaches the first product, so after any RoPE, and come with the scale
    and the mask. It sees `scaled_dot_product_attention`, `nn.MultiheadAttention`, and attention written
    out as matmul, scale, bias or mask, softmax, matmul. Dropout is left out, and a bias of −10⁴ or less hides its key.
    """
    import torch

    from lpemu.kinds.attention.torch_recorder import Recorder

    with torch.no_grad(), Recorder() as recorder:
        model(*args, **kwargs)
    problems: list[Attention] = recorder.problems
    if not problems:
        raise ValueError(
            "the model ran no attention that can be captured: neither scaled_dot_product_attention nor "
            "matmul, softmax, matmul; load a transformers model with attn_implementation='sdpa'"
        )
    return problems
