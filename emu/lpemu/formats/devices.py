"""float64 array code that runs in numpy, or in torch on the GPU where a user's tensor lies."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lpemu.formats.arrays import Array, codes_of, format_of
from lpemu.formats.convert import decode, to_float32
from lpemu.formats.record import Format

# A numpy array or a torch tensor. Code that takes one uses only what the two libraries spell alike.
Tensor: TypeAlias = Any

_EXPONENT_FIELD = 0x7FF << 52
# An array is cut so that a CPU's cache holds the piece, and so that a GPU's launches are few.
_PIECE, _PIECE_ON_GPU = 1 << 16, 1 << 24


@dataclass(frozen=True)
class Device:
    # A torch device, or None for numpy.
    place: Any = None

    @staticmethod
    def holding(tensor: Tensor) -> "Device":
        return Device(None if library_of(tensor) is np else tensor.device)

    @property
    def processors(self) -> int | None:
        if self.place is None:
            return None
        return int(sys.modules["torch"].cuda.get_device_properties(self.place).multi_processor_count)

    def piece(self, times_on_cpu: int = 1) -> int:
        """How many values to work on at once."""
        return _PIECE * times_on_cpu if self.place is None else _PIECE_ON_GPU

    def empty(self, *shape: int) -> Tensor:
        if self.place is None:
            return np.empty(shape)
        return sys.modules["torch"].empty(shape, dtype=sys.modules["torch"].float64, device=self.place)

    def put(self, array: Array) -> Tensor:
        """Booleans and integers stay as they are; every float format becomes float64."""
        if array.ndim == 2 and array.strides[0] < array.strides[1]:
            return self.put(array.T).T
        is_float = array.dtype.kind not in "bi"
        if self.place is None:
            return array if not is_float or array.itemsize == 8 else to_float32(array).astype(np.float64)
        if is_float and array.itemsize <= 2:
            # The codes travel, which are a quarter of the values' bytes or less. torch indexes from the end too.
            codes = codes_of(array).view(f"i{array.itemsize}")
            return _values_of(format_of(array), self)[self.put(codes).long()]
        tensor = sys.modules["torch"].tensor(np.array(array, order="C", copy=None), device=self.place)
        return tensor.double() if is_float else tensor


@functools.cache
def _values_of(format: Format, device: Device) -> Tensor:
    return device.put(decode(np.arange(1 << format.bits), format))


def device_of(tensor: Any) -> Device:
    return Device(tensor.device if getattr(tensor, "is_cuda", False) else None)


def on_host(tensor: Tensor) -> Array:
    return np.asarray(tensor if library_of(tensor) is np else tensor.cpu())


def library_of(tensor: Tensor) -> Any:
    return np if isinstance(tensor, np.ndarray | np.generic | float | int) else sys.modules["torch"]


def pieces(length: int, width: int, values: int, least: int = 1) -> list[slice]:
    """Cuts `length` rows evenly, into runs of at most `values` values or `least` rows."""
    size = -(-length // -(-length // max(values // width, least))) if length else 1
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def as_slice(places: Array) -> slice | Array:
    """Where they are consecutive. That index makes no copy."""
    return slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places


def joined(tensors: list[Tensor] | tuple[Tensor, ...], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else library_of(tensors[0]).concatenate(tensors, axis=axis)


def all_finite(*tensors: Tensor) -> bool:
    """By one sum, so values near float64's limit may count as infinite too."""
    return math.isfinite(sum(tensor.sum() for tensor in tensors))


def sums_of_runs(rows: Tensor, starts: Array) -> Tensor:
    """The sum of the rows from each start to the next."""
    if len(starts) == 1:
        return rows.sum(axis=0, keepdims=True)
    if library_of(rows) is np:
        return np.add.reduceat(rows, starts)
    lengths = Device.holding(rows).put(np.diff(starts, append=len(rows)))
    return sys.modules["torch"].segment_reduce(rows.contiguous(), "sum", lengths=lengths)


def step(x: Tensor, format: Format) -> Tensor:
    """The distance between the format's values in the binade of each x."""
    xp = library_of(x)
    steps = xp.clip((x.view(xp.int64) & _EXPONENT_FIELD).view(xp.float64), format.min_normal, 2.0**1000)
    steps *= format.epsilon
    return steps


def rounded(x: Tensor, format: Format, truncate: bool = False) -> Tensor:
    """x with the format's precision and underflow, to nearest even or toward zero. Nothing overflows."""
    xp, steps = library_of(x), step(x, format)
    steps *= (xp.trunc if truncate else xp.round)(x / steps)
    return steps
