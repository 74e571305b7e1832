"""One pass of a model, in which each narrowed layer's output takes the place of the model's own.

A torch function mode sees the model's operations, and a wrapper on each module tells which is running.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lpemu.base.checks import is_refusal
from lpemu.kinds.attention.capture import WHAT_IS_FOLLOWED
from lpemu.kinds.attention.torch_call import Call
from lpemu.kinds.attention.torch_recorder import Recorder, operation_name
from lpemu.models.attention import narrowed_attention
from lpemu.models.linear import narrowed_linear
from lpemu.models.narrowing import Narrowing
from lpemu.models.parts import Parts
from lpemu.models.tally import Tally
from lpemu.models.weights import Weights, is_within


@dataclass
class LayerError:
    """What narrowing did to one layer."""

    # A factor of 1 on the layer's error. The KL divergence's derivative by it ranks the layers.
    gate: Any
    error_energy: Any = 0.0
    energy: Any = 0.0


class Run(Recorder):
    def __init__(
        self,
        parts: Parts,
        narrowing: Narrowing,
        report: Callable[[float], None],
        number: int = 0,
        rank: bool = False,
    ) -> None:
        """`report` gets the part of the pass that is done. Only with `rank` are there traces."""
        super().__init__(self._attention, self._lose)
        self.traces: dict[str, LayerError] = {}
        self.left: dict[str, None] = {}
        self.tally, self.has_narrowed = Tally(number), False
        self._parts, self._narrowing, self._report, self._rank = parts, narrowing, report, rank
        self._weights = Weights(parts)
        # The names of the modules that are running, the innermost last.
        self._running = [""]
        self._attentions = 0

    def logits(self, tokens: Any) -> Any:
        """[tokens, vocabulary]"""
        is_narrowed = self._narrowing.narrows_attention or self._narrowing.narrows_linear
        model = self._parts.model
        with self._parts.calling(self._module), self if is_narrowed else contextlib.nullcontext():
            logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        if self._narrowing.narrows_attention and not self._attentions:
            raise ValueError(f"{type(model).__name__} ran no attention; {WHAT_IS_FOLLOWED}")
        for layer, operation in self._weights.unfollowed().items():
            if self._covers(layer):
                raise ValueError(
                    f"the weights of {layer} go to {operation}, where lpemu cannot narrow them; it follows "
                    f"floats of 16 bits or more into linear, matmul, addmm and grouped_mm. {_remedy(layer)}"
                )
        self.left |= self._weights.not_linear
        return logits

    def _module(self, name: str, part_done: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._running.append(name)
        self._report(part_done)
        if self._narrowing.narrows_linear:
            self._weights.enter(name)
        before, out = self._attentions, forward(*args, **kwargs)
        kind = type(self._parts.modules[name]).__name__
        if before == self._attentions and kind.endswith("Attention"):
            self._refuse_attention(f"it is a {kind} in which none was recognised")
        self._running.pop()
        return out

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        if not (self._narrowing.narrows_linear and (weights := self._weights.among(values))):
            return super().__torch_function__(function, types, args, kwargs)
        own = functools.partial(super().__torch_function__, function, types, args, kwargs)
        shown = self._running[-1], operation_name(function), args, kwargs or {}, weights
        if (product := self._weights.product_in(*shown)) is None:
            self._weights.follow(*shown, result := own())
            return result
        if not (product.x.numel() and product.weight.numel() and self._covers(product.layer)):
            return own()
        compute = functools.partial(narrowed_linear, product, self._narrowing, self.tally)
        # The model's own product is needed only to find the layer's error.
        return (
            self._replace(product.layer, own(), compute)
            if self._rank and torch.is_grad_enabled()
            else self._narrowed(product.layer, compute)
        )

    def _attention(self, call: Call, own: Callable[[], Any]) -> Any:
        self._attentions += 1
        if not (self._narrowing.narrows_attention and self._covers(layer := self._running[-1])):
            return own()
        if not torch.is_grad_enabled():
            return self._narrowed(layer, lambda: narrowed_attention(call, own, self._narrowing, self.tally))
        out = own()
        return self._replace(
            layer, out, lambda: narrowed_attention(call, lambda: out, self._narrowing, self.tally)
        )

    def _lose(self, operation: str) -> None:
        self._refuse_attention(f"its scores pass through {operation}")

    def _refuse_attention(self, reason: str) -> None:
        self._attentions += 1
        if self._narrowing.narrows_attention and self._covers(layer := self._running[-1]):
            raise ValueError(
                f"the attention of {layer} cannot be narrowed: {reason}; {WHAT_IS_FOLLOWED}. {_remedy(layer)}"
            )

    def _covers(self, layer: str) -> bool:
        is_head = is_within(layer, self._parts.head)
        is_covered = self._narrowing.covers(layer) and (self._narrowing.head or not is_head)
        if not is_covered:
            self.left[layer] = None
        return is_covered

    def _narrowed(self, layer: str, compute: Callable[[], Any]) -> Any:
        self.has_narrowed = True
        try:
            return compute()
        except ValueError as refusal:
            if not is_refusal(refusal):
                raise
            raise ValueError(f"in {layer}: {refusal}") from None

    def _replace(self, layer: str, out: Any, compute: Callable[[], Any]) -> Any:
        """The narrowed output, with the gradient of the model's own."""
        with torch.no_grad():
            error = self._narrowed(layer, compute).float() - out
        if not self._rank:
            return (out + error).to(out.dtype)
        trace = self.traces.setdefault(
            layer, LayerError(torch.ones((), device=out.device, requires_grad=True))
        )
        trace.error_energy += error.norm().double() ** 2
        trace.energy += out.detach().float().norm().double() ** 2
        return (out + trace.gate * error).to(out.dtype)


def _remedy(layer: str) -> str:
    return f"To leave it as it is, give skip={layer!r}"
