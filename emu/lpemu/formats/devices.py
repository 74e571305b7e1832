"""float64 array code that runs in numpy, or in torch on the GPU where a user's tensor lies."""

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.formats.record import Format

# A numpy array or a torch tensor. Code that takes one uses only what the two libraries spell alike.
Tensor: TypeAlias = Any

_EXPONENT_FIELD = 0x7FF << 52


@dataclass(frozen=True)
class Device:
    # A torch device, or None for numpy.
    place: Any = None

    @property
    def processors(self) -> int | None:
        if self.place is None:
            return None
        return int(sys.modules["torch"].cuda.get_device_properties(self.place).multi_processor_count)

    def put(self, array: Array) -> Tensor:
        """Booleans and integers stay as they are; every float format becomes float64."""
        is_float = array.dtype.kind not in "bi"
        values = to_float32(array) if is_float and array.dtype != np.float64 else array
        if self.place is None:
            return values.astype(np.float64, copy=False) if is_float else values
        tensor = sys.modules["torch"].tensor(np.ascontiguousarray(values), device=self.place)
        return tensor.double() if is_float else tensor


def device_of(tensor: Any) -> Device:
    return Device(tensor.device if getattr(tensor, "is_cuda", False) else None)


def on_host(tensor: Tensor) -> Array:
    return np.asarray(tensor if library_of(tensor) is np else tensor.cpu())


def library_of(tensor: Tensor) -> Any:
    return np if isinstance(tensor, np.ndarray | np.generic) else sys.modules["torch"]


def step(x: Tensor, format: Format) -> Tensor:
    """The distance between the format's values in the binade of each x."""
    xp = library_of(x)
    binade = (x.view(xp.int64) & _EXPONENT_FIELD).view(xp.float64)
    return xp.clip(binade, format.min_normal, 2.0**1000) * format.epsilon


def rounded(x: Tensor, format: Format, truncate: bool = False) -> Tensor:
    """x with the format's precision and underflow, to nearest even or toward zero. Nothing overflows."""
    xp, steps = library_of(x), step(x, format)
    return (xp.trunc if truncate else xp.round)(x / steps) * steps
