"""Attention problems taken from a running torch model."""

import warnings
from collections.abc import Callable
from typing import Any

from lpemu.kinds.attention.problem import Attention

WHAT_IS_FOLLOWED = (
    "lpemu follows scaled_dot_product_attention, and attention written out as matmul, scale, soft cap, bias or mask, "
    "sink, softmax, matmul, as transformers writes it under attn_implementation='eager'"
)


def capture(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Attention]:
    """Run `model(*args, **kwargs)` without gradients, and return each attention that it computes, in order.

    Q, K and V are copies of what reaches the first product, so after any RoPE, and come with the scale, mask, soft cap
    and sinks. It sees `scaled_dot_product_attention`, `nn.MultiheadAttention`, and attention written out as matmul,
    scale, soft cap, bias or mask, sink, softmax, matmul. It warns of one that passes through anything else.
    Dropout is left out, and a bias of −10⁴ or less hides its key.
    """
    import torch

    from lpemu.kinds.attention.torch_call import Call
    from lpemu.kinds.attention.torch_recorder import Recorder

    problems: list[Attention] = []
    lost: list[str] = []

    def keep(call: Call, own: Callable[[], Any]) -> Any:
        problems.append(call.problem())
        return own()

    with torch.no_grad(), Recorder(keep, lost.append):
        model(*args, **kwargs)
    reason = f"the scores pass through {lost[0]}; {WHAT_IS_FOLLOWED}" if lost else WHAT_IS_FOLLOWED
    if not problems:
        raise ValueError(f"the model ran no attention that can be captured: {reason}")
    if lost:
        warnings.warn(f"{len(lost)} of the model's attentions are left out: {reason}", stacklevel=2)
    return problems
