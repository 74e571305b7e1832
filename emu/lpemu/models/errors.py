"""Puts a narrowed output in place of the model's own, with that one's gradient, and notes what its error costs."""

from collections.abc import Callable
from typing import Any

import torch


class LayerErrors:
    def __init__(self, rank: bool) -> None:
        """Only with `rank` is anything noted."""
        # The backward pass is asked for the derivative by this, so that it visits every layer that was narrowed.
        self._anchor = torch.ones((), requires_grad=True) if rank else None
        # A layer's name, and on its device the norms of its error and its output, and then the error's effect.
        self._notes: list[tuple[str, list[Any]]] = []

    def replace(self, layer: str, out: Any, compute: Callable[[], Any]) -> Any:
        figures: list[Any] = []
        if self._anchor is not None:
            self._notes.append((layer, figures))
        return _Replaced.apply(out, self._anchor, compute, figures)

    def by_layer(self, logits: Any, slopes: Any) -> dict[str, tuple[float, float, float]]:
        """Each layer's part of the KL divergence, the energy of its error, and that of its output.

        `slopes` is the divergence's derivative by the logits.
        """
        if self._notes:
            torch.autograd.grad(logits, self._anchor, slopes, allow_unused=True)
        found: dict[str, tuple[float, float, float]] = {}
        for layer, figures in self._notes:
            error, size, *effects = torch.stack(figures).tolist()
            part, error_energy, energy = found.get(layer, (0, 0, 0))
            # KL is about quadratic in the layers' errors, so by Euler's theorem half their effects add up to it.
            found[layer] = part + sum(effects) / 2, error_energy + error**2, energy + size**2
        return found


class _Replaced(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, out: Any, anchor: Any, compute: Callable[[], Any], figures: list[Any]) -> Any:
        # Were it a view, torch would not let the model overwrite it.
        narrow, context.figures = compute().detach(), figures
        if anchor is not None:
            context.save_for_backward(error := narrow - out)
            wide = torch.promote_types(out.dtype, torch.float32)
            figures += (torch.linalg.vector_norm(x, dtype=wide) for x in (error, out))
        return narrow

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        for error in context.saved_tensors:
            context.figures.append((gradient.float() * error).sum())
        return gradient, None, None, None
