"""Watches the operations of a torch model, and recognises attention among them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from lpemu.kinds.attention.torch_call import HIDDEN, Call, sdpa_call

_PRODUCTS = {"matmul", "bmm"}
# The operations that are an attention, or can give its logits.
_STARTS = {*_PRODUCTS, "baddbmm", "einsum", "multi_head_attention_forward", "scaled_dot_product_attention"}
_KEEP_VALUES = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "dropout"}
_BINARY = {"sub", "mul", "div", "max", "maximum"}
T = TypeVar("T")


class ById(dict[int, T]):
    """Notes on tensors, for as long as they live. Every operation of a model looks, so it is a plain dict."""

    def __init__(self, *lasting: dict[int, T]) -> None:
        super().__init__(*lasting)
        self._references: dict[int, Any] = {}

    def note(self, tensor: Any, value: T) -> None:
        self[key := id(tensor)] = value
        self._references[key] = weakref.ref(tensor, lambda _: self.pop(key, None))


class _Logits(NamedTuple):
    """How a tensor came about: it is scale · q·kᵀ, capped, plus the bias; or the softmax of that."""

    q: Any
    k: Any
    scale: float = 1.0
    bias: Any = None
    softcap: float | None = None
    sink: Any = None
    # Whether the sink is still there, as the last column.
    has_sink_column: bool = False
    # Whether each row has lost a number, such as its maximum, which only a softmax forgives.
    is_shifted: bool = False
    is_softmax: bool = False
    # The first operation that could not be followed. After it, only `is_softmax` means anything.
    lost_at: str = ""


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """`found` gets each attention and a function for the model's own output, and gives the output to go on with.

    `lost` gets the name of the operation at which an attention could not be followed.
    """

    def __init__(self, found: Callable[[Call, Callable[[], Any]], Any], lost: Callable[[str], None]) -> None:
        super().__init__()
        self._found, self._lost = found, lost
        self._origins = ById[_Logits]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(function), kwargs or {}
        if not (name in _STARTS or self._origins):
            return function(*args, **kwargs)
        if name == "multi_head_attention_forward":
            # A mode is switched off inside the functions that it handles.
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name == "scaled_dot_product_attention":
            return self._found(sdpa_call(*args, **kwargs), lambda: function(*args, **kwargs))
        result = function(*args, **kwargs)
        changed = args[0] if name == "setitem" else result
        if not isinstance(changed, torch.Tensor):
            return result
        tensors = tensors_among(*args, *kwargs.values())
        source = next((x for x in tensors if id(x) in self._origins), None)
        origin = self._origins.get(id(source))
        if origin and origin.is_softmax and name in (*_PRODUCTS, "einsum"):
            if not (origin.lost_at or origin.has_sink_column or source is not args[0] or tensors[1].ndim < 2):
                return self._found(_written_out(origin, source, tensors[1], result), lambda: result)
            self._lost(origin.lost_at or name)
            return result
        if origin and name == "logsumexp" and not origin.lost_at:
            # What the model makes of it would not follow a change of Q or K.
            self._origins.note(source, origin._replace(lost_at=name))
        with torch.no_grad():
            origin = _product(name, tensors, kwargs) or (
                origin and _followed(origin, source, changed, name, function, args, kwargs)
            )
        if origin:
            self._origins.note(changed, origin)
        else:
            self._origins.pop(id(changed), None)
        return result


@functools.lru_cache(maxsize=1024)
def operation_name(function: Any) -> str:
    return str(getattr(function, "__name__", "")).strip("_")


def tensors_among(*values: Any) -> list[Any]:
    """Also those within lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_among(*value)
    return found


def _product(name: str, tensors: list[Any], kwargs: Any) -> _Logits | None:
    if name in _PRODUCTS and len(tensors) == 2 and min(x.ndim for x in tensors) >= 2:
        return _Logits(tensors[0], tensors[1].mT)
    if name == "baddbmm" and len(tensors) == 3:
        bias = tensors[0].float() * kwargs.get("beta", 1) if kwargs.get("beta", 1) else None
        q, k = kwargs.get("batch1", tensors[1]), kwargs.get("batch2", tensors[2])
        return _Logits(q, k.mT, kwargs.get("alpha", 1), bias)
    return _Logits(None, None, lost_at=name) if name == "einsum" else None


def _written_out(origin: _Logits, weights: Any, v: Any, out: Any) -> Call:
    batch = torch.broadcast_shapes(origin.q.shape[:-2], origin.k.shape[:-2])
    q, k = (x.expand(*batch, -1, -1).reshape(*weights.shape[:-2], *x.shape[-2:]) for x in origin[:2])
    call = sdpa_call(q, k, v.expand(*torch.broadcast_shapes(q.shape[:-2], v.shape[:-2]), -1, -1), origin.bias)
    # Written out, grouped heads are copies of each other.
    heads = call.k.shape[1]
    group = next(
        size
        for size in range(heads, 0, -1)
        if heads % size == 0
        and (size == 1 or all(x.equal(x[:, ::size].repeat_interleave(size, 1)) for x in (call.k, call.v)))
    )
    k, v = call.k[:, ::group], call.v[:, ::group]
    return call._replace(
        k=k,
        v=v,
        scale=origin.scale,
        softcap=origin.softcap,
        sink=origin.sink,
        is_fused=False,
        out_shape=out.shape,
    )


def _followed(
    origin: _Logits, logits: Any, result: Any, name: str, function: Any, args: Any, kwargs: Any
) -> _Logits | None:
    """What an operation makes of logits. None if its result is no longer a matrix of queries and keys."""
    if name in _KEEP_VALUES:
        return origin if args[0] is logits else None
    if min(result.ndim, logits.ndim) < 2 or result.shape[-2] != logits.shape[-2]:
        return None
    added_keys, after = result.shape[-1] - logits.shape[-1], None
    if abs(added_keys) > 1 or name in ("linear", "addmm"):
        return None
    if not origin.lost_at and sum(x is logits for x in args) <= 1:
        if added_keys:
            after = _sink_step(origin, logits, name, args, added_keys)
        else:
            after = _step(origin, logits, name, function, args, kwargs)
    is_softmax = origin.is_softmax or name == "softmax"
    return after or _Logits(None, None, is_softmax=is_softmax, lost_at=origin.lost_at or name)


def _sink_step(origin: _Logits, logits: Any, name: str, args: Any, added_keys: int) -> _Logits | None:
    """A sink is a last column with one logit for each head, which is dropped after the softmax."""
    if added_keys < 0:
        index = args[1] if name == "getitem" and isinstance(args[1], tuple) else (None,)
        drops_last = isinstance(last := index[-1], slice) and not last.start and last.step in (None, 1)
        keeps_rest = all(x is ... or (isinstance(x, slice) and x == slice(None)) for x in index[:-1])
        is_dropped = drops_last and keeps_rest and origin.is_softmax and origin.has_sink_column
        return origin._replace(has_sink_column=False) if is_dropped else None
    if name not in ("cat", "concat") or args[0][0] is not logits:
        return None
    column = args[0][-1].detach()
    by_head = column.reshape(-1, *(1, *column.shape)[-3:-1])
    if (
        origin.is_softmax
        or origin.is_shifted
        or origin.sink is not None
        or (by_head != by_head[:1, :, :1]).any()
    ):
        return None
    return origin._replace(sink=by_head[0, :, 0], has_sink_column=True)


def _step(origin: _Logits, logits: Any, name: str, function: Any, args: Any, kwargs: Any) -> _Logits | None:
    """Follow logits through one operation that keeps their queries and keys, or give them up."""

    def applied_to(start: float, bias: Any = None) -> Any:
        stand_in = torch.full_like(logits, start, dtype=torch.float32) + (0 if bias is None else bias)
        return function(*(stand_in if x is logits else x for x in args), **kwargs)

    if not any(x is logits for x in args):
        return None
    if name in ("view", "reshape") and origin.sink is None:
        return origin._replace(bias=None if origin.bias is None else applied_to(0, origin.bias))
    if origin.is_softmax:
        return None
    if name == "softmax" and kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, logits.ndim - 1):
        return origin._replace(is_softmax=True)
    other = torch.as_tensor(args[1]) if name in _BINARY and args[0] is logits and len(args) == 2 else None
    if name == "sub" and other is not None and other.shape[-1:] in ((), (1,)):
        return origin._replace(is_shifted=True)
    if origin.sink is not None:
        return None
    if name == "add" and not kwargs:
        return origin._replace(bias=applied_to(0, origin.bias))
    if name == "tanh" and origin.bias is None and origin.softcap is None and not origin.is_shifted:
        return origin._replace(softcap=1.0)
    if name in ("mul", "div") and other is not None and other.numel() == 1 and not kwargs:
        number = float(args[1])
        factor = number if name == "mul" else 1 / number
        return origin._replace(
            scale=origin.scale * factor,
            bias=None if origin.bias is None else origin.bias * factor,
            softcap=origin.softcap and origin.softcap * factor,
        )
    if name in ("max", "maximum") and other is not None and (other <= HIDDEN).all():
        return origin
    if name in ("masked_fill", "where") and not (applied_to(torch.nan) > HIDDEN).any():
        return origin._replace(bias=applied_to(0, origin.bias))
    return None
