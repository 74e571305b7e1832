"""One attention of a torch model, as the recorder found it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lpemu.formats.arrays import as_array
from lpemu.kinds.attention.mask import Mask
from lpemu.kinds.attention.problem import Attention

# Models hide a key with this logit, or with a lower one such as the lowest number of their type.
HIDDEN = -1e4


class Call(NamedTuple):
    """The tensors are torch's, and have the four axes [batch, heads, length, dim]. The bias broadcasts."""

    q: Any
    k: Any
    v: Any
    bias: Any
    is_causal: bool
    scale: float | None
    # With the model's own axes.
    out_shape: tuple[int, ...]
    softcap: float | None = None
    # [heads]
    sink: Any = None
    # Whether the model called `scaled_dot_product_attention`.
    is_fused: bool = False

    def problem(self) -> Attention:
        """With a bias that only hides keys turned into a mask, where one fits."""
        mask, bias = Mask("top_left") if self.is_causal else None, self.bias
        if bias is not None and not bias.any():
            bias = None
        elif bias is not None and mask is None:
            mask = _causal_window(as_array(bias), self.q.shape[2], self.k.shape[2])
            bias = None if mask else bias
        return Attention(self.q, self.k, self.v, self.scale, mask, self.sink, bias, softcap=self.softcap)


def sdpa_call(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call:
    """Takes the arguments of `scaled_dot_product_attention`."""
    batches = {x.shape[:-3] for x in (query, key, value)}
    batch = batches.pop() if len(batches) == 1 else torch.broadcast_shapes(*batches)

    def four_axes(tensor: Any) -> Any:
        tensor, matrices = tensor.detach(), (1, 1, 1, *tensor.shape)[-3:]
        if len(batch) == 1 and tensor.shape[:-3] == batch:
            return tensor
        return tensor.expand(*batch, *matrices).reshape(-1, *matrices)

    bias = None
    if attn_mask is not None:
        terms = (
            torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask.float()
        )
        bias = four_axes(terms.masked_fill(terms <= HIDDEN, -torch.inf))
    q, k, v = map(four_axes, (query, key, value))
    return Call(q, k, v, bias, is_causal, scale, (*batch, *query.shape[-3:-1], v.shape[-1]), is_fused=True)


def _causal_window(bias: Any, queries: int, keys: int) -> Mask | None:
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    width = int((bias[0, 0, -1] == 0).sum())
    if not width or (bias != np.where((behind >= 0) & (behind < width), 0, -np.inf)).any():
        return None
    return Mask("bottom_right", width - 1 if width < keys else -1)
