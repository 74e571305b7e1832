"""Complex numbers as pairs of real ones, as far as rotary embeddings use them."""

from collections.abc import Callable
from typing import Any

import torch

from lpemu.formats.devices import Tensor


def _parts(z: Any) -> Any:
    if isinstance(z, torch.Tensor):
        return torch.view_as_real(z).unbind(-1) if z.is_complex() else (z, torch.zeros_like(z))
    return (z.real, z.imag)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _product(first: Tensor, second: Any) -> Tensor:
    (a, b), (c, d) = _parts(first), _parts(second)
    return _joined(a * c - b * d, a * d + b * c)


def _sum(first: Tensor, second: Any, *, alpha: float = 1) -> Tensor:
    return _joined(
        *(torch.add(x, y, alpha=alpha) for x, y in zip(_parts(first), _parts(second), strict=True))
    )


def _each(operator: Any) -> Callable[..., Tensor]:
    return lambda z, *args, **kwargs: _joined(*(operator(x, *args, **kwargs) for x in _parts(z)))


def _converted(z: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not (dtype or z.dtype).is_complex:
        return NotImplemented
    return _joined(*(x.to(device or z.device, (dtype or z.dtype).to_real()) for x in _parts(z)))


ON_PAIRS: dict[str, Callable[..., Any]] = {
    "complex": _joined,
    "polar": lambda size, angle: _joined(size * angle.cos(), size * angle.sin()),
    "_conj": lambda z: _joined(_parts(z)[0], -_parts(z)[1]),
    "mul": _product,
    "add": _sum,
    "_to_copy": _converted,
    **{
        name: _each(getattr(torch.ops.aten, name))
        for name in ("clone", "index", "index_select", "repeat", "sum")
    },
}
