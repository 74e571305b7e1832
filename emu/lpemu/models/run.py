"""One pass of a model, in which each narrowed layer's output takes the place of the model's own.

A torch function mode sees the model's operations, and a wrapper on each module tells which is running.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from lpemu.base.checks import is_refusal
from lpemu.kinds.attention.capture import WHAT_IS_FOLLOWED
from lpemu.kinds.attention.torch_call import Call
from lpemu.kinds.attention.torch_recorder import Recorder, operation_name
from lpemu.models.attention import narrowed_attention
from lpemu.models.errors import LayerErrors
from lpemu.models.linear import narrowed_linear
from lpemu.models.narrowing import Narrowing
from lpemu.models.parts import Parts
from lpemu.models.tally import Tally
from lpemu.models.weights import Weights, is_within


class Run(Recorder):
    def __init__(
        self,
        parts: Parts,
        narrowing: Narrowing,
        report: Callable[[float], None],
        number: int = 0,
        rank: bool = False,
    ) -> None:
        """`report` gets the part of the pass that is done."""
        super().__init__(self._attention, self._lose)
        self.errors = LayerErrors(rank)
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
        compute = functools.partial(self._narrowed, product.layer, narrowed_linear, product)
        # The model's own product is needed only to find the layer's error.
        return self.errors.replace(product.layer, own(), compute) if self._rank else compute()

    def _attention(self, call: Call, own: Callable[[], Any]) -> Any:
        self._attentions += 1
        if not (self._narrowing.narrows_attention and self._covers(layer := self._running[-1])):
            return own()
        compute = functools.partial(self._narrowed, layer, narrowed_attention, call)
        if not torch.is_grad_enabled():
            return compute(own)
        return self.errors.replace(layer, out := own(), lambda: compute(lambda: out))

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

    def _narrowed(self, layer: str, compute: Callable[..., Any], *given: Any) -> Any:
        self.has_narrowed = True
        try:
            return compute(*given, self._narrowing, self.tally)
        except ValueError as refusal:
            if not is_refusal(refusal):
                raise
            raise ValueError(f"in {layer}: {refusal}") from None


def _remedy(layer: str) -> str:
    return f"To leave it as it is, give skip={layer!r}"
