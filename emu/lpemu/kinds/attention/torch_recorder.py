"""Watches the operations of a torch model, and recognises attention among them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lpemu.formats.arrays import Array, as_array
from lpemu.kinds.attention.problem import Attention

_PRODUCTS = {"matmul", "bmm"}
_KEEP_VALUES = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "dropout"}
# Models hide a key with this logit, or with a lower one such as the lowest number of their type.
_HIDDEN = -1e4


class _Logits(NamedTuple):
    """How a tensor came about: it is scale · q·kᵀ + bias, or the softmax of that."""

    q: Any
    k: Any
    scale: float = 1.0
    bias: Any = None
    is_softmax: bool = False


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.problems: list[Attention] = []
        self._origins = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if name == "multi_head_attention_forward":
            # A mode is switched off inside the functions that it handles.
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        result = function(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            self._add(*args, **kwargs)
        elif name == "setitem":
            self._origins[args[0]] = None
        elif isinstance(result, torch.Tensor):
            self._origins[result] = self._origin(name, function, args, kwargs, result)
        return result

    def _origin(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> _Logits | None:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        first: _Logits | None = self._origins.get(tensors[0]) if tensors else None
        if name in _PRODUCTS and len(tensors) == 2 and min(x.ndim for x in tensors) >= 2:
            if not (first and first.is_softmax):
                return _Logits(args[0], args[1].mT)
            batch = torch.broadcast_shapes(first.q.shape[:-2], first.k.shape[:-2])
            q, k = (x.expand(*batch, -1, -1).reshape(*args[0].shape[:-2], *x.shape[-2:]) for x in first[:2])
            self._add(q, k, args[1], first.bias, scale=first.scale)
            return None
        if name == "baddbmm" and len(tensors) == 3:
            bias = args[0].float() * kwargs.get("beta", 1) if kwargs.get("beta", 1) else None
            return _Logits(args[1], args[2].mT, kwargs.get("alpha", 1), bias)
        if name in _KEEP_VALUES:
            return first
        logits = next((x for x in tensors if self._origins.get(x)), None)
        if logits is None or result.shape[-2:] != logits.shape[-2:] or sum(x is logits for x in args) > 1:
            return None
        return _after(self._origins[logits], logits, name, function, args, kwargs)

    def _add(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        """Takes the arguments of `scaled_dot_product_attention`."""
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
        q, k, v = (_four_axes(x, batch) for x in (query, key, value))
        mask, bias = "t" if is_causal else None, None
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
            bias = _four_axes(attn_mask.float().masked_fill(attn_mask.float() <= _HIDDEN, -torch.inf), batch)
            causal = np.where(np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2]), 0, -np.inf)
            if not bias.any():
                bias = None
            elif not is_causal and (bias == causal).all():
                mask, bias = "b", None
        self.problems.append(Attention(q, k, v, scale, mask, bias=bias))


def _after(origin: _Logits, logits: Any, name: str, function: Any, args: Any, kwargs: Any) -> _Logits | None:
    """Follow logits through one operation, or give them up."""

    def applied_to(start: float, bias: Any = None) -> Any:
        stand_in = torch.full_like(logits, start, dtype=torch.float32) + (0 if bias is None else bias)
        return function(*(stand_in if x is logits else x for x in args), **kwargs)

    if name in ("view", "reshape"):
        return origin._replace(bias=None if origin.bias is None else applied_to(0, origin.bias))
    if origin.is_softmax:
        return None
    if name == "softmax" and kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, logits.ndim - 1):
        return origin._replace(is_softmax=True)
    if name == "add" and not kwargs:
        return origin._replace(bias=applied_to(0, origin.bias))
    if name in ("mul", "div") and args[0] is logits and torch.as_tensor(args[1]).numel() == 1:
        factor = float(args[1]) if name == "mul" else 1 / float(args[1])
        return origin._replace(
            scale=origin.scale * factor, bias=None if origin.bias is None else origin.bias * factor
        )
    if name in ("masked_fill", "where") and not (applied_to(torch.nan) > _HIDDEN).any():
        return origin._replace(bias=applied_to(0, origin.bias))
    return None


def _four_axes(tensor: Any, batch: Any) -> Array:
    matrices = (1, 1, 1, *tensor.shape)[-3:]
    return as_array(tensor.expand(*batch, *matrices).reshape(-1, *matrices)).copy()
