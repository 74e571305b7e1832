"""A kernel's output as rows and columns, and how far it lies from a right one."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lpemu.core.outputs import output_array
from lpemu.formats.devices import Tensor, rounded, step
from lpemu.formats.record import FP32, Format
from lpemu.kinds.op.arguments import to_tensor
from lpemu.kinds.op.follow.inputs import check_dense
from lpemu.kinds.op.follow.values import REACH, Value, dtype_name, format_of, fresh, is_16_bit, wide_dtype

# A kernel may flush what lies below float32's normal numbers. This also keeps quotients finite.
LEAST_VARIANCE = (FP32.min_normal / REACH) ** 2
_BLOCK = 1 << 16


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


def variance_of(value: Value) -> Tensor:
    """As rows, in memory of its own."""
    if value.variance is None:
        return as_rows(torch.full(value.x.shape, LEAST_VARIANCE, dtype=torch.float64, device=value.x.device))
    rows = as_rows(value.variance)
    return torch.clamp(rows, min=LEAST_VARIANCE, out=fresh(rows))


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each. On a CPU, work on a block that stays in the cache is several times as fast."""
    rows = max(_BLOCK // tensors[0].shape[1], 1) if tensors[0].is_cpu else len(tensors[0])
    return zip(*(x.split(rows) for x in tensors), strict=True)


def blockwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    result = fresh(tensors[0]).contiguous()
    for part, *block in blocks(result, *tensors):
        part.copy_(function(*block))
    return result


def all_finite(x: Tensor) -> bool:
    return bool(x.sum().isfinite())


@dataclass(frozen=True, eq=False)
class Found:
    name: str
    # float64 or int64, as rows.
    values: Tensor
    shape: tuple[int, ...]
    # What the kernel has rounded to.
    dtype: Any
    truncates: bool = False

    @classmethod
    def of(cls, name: str, given: Any, right: Value) -> "Found":
        tensor = given.detach() if isinstance(given, torch.Tensor) else to_tensor(output_array(given, name))
        check_dense(tensor, name)
        shape, dtype = tuple(right.x.shape), right.dtype
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the reference's has {shape}")
        if right.is_float and not tensor.is_floating_point() and tensor.itemsize == dtype.itemsize < 4:
            tensor = tensor.view(dtype)
        if right.is_float and dtype.itemsize > 2 and is_16_bit(tensor.dtype):
            dtype = tensor.dtype
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        if not (
            tensor.dtype == dtype or is_wide if right.is_float else wide_dtype(tensor.dtype) != torch.float64
        ):
            raise TypeError(
                f"{name} has dtype {dtype_name(tensor.dtype)}, but the reference's has {dtype_name(dtype)}; "
                "cast one of them to the other's"
            )
        tensor = tensor.to(right.x.device)
        values = fresh(tensor).copy_(tensor) if right.is_float else tensor.to(torch.int64, copy=True)
        return cls(name, as_rows(values.reshape(shape)), shape, dtype)

    @functools.cached_property
    def format(self) -> Format | None:
        return format_of(self.dtype) if self.dtype.is_floating_point else None

    def rounded(self, x: Tensor) -> Tensor:
        """What this kernel would give for these numbers."""
        if self.format is None:
            return x.long()
        if self.truncates:
            return torch.where(x.isfinite(), rounded(x, self.format, True), x)
        return x.to(torch.float32 if self.dtype == torch.float64 else self.dtype).double()

    def rounding_variance(self, centre: Tensor) -> Tensor:
        if self.format is None:
            return torch.zeros_like(centre, dtype=torch.float64)
        return torch.minimum(step(centre, self.format).square_().div_(12), centre.square()).nan_to_num_(
            0, 0, 0
        )

    def _beyond_rounding(self, centre: Tensor, values: Tensor) -> Tensor:
        """How far `centre` lies from the numbers that round to each value. Inf for an Inf or NaN out of place."""
        if (format := self.format) is None:
            return (values - centre.long()).double().abs_()
        if format.bits > 8 and all_finite(values) and all_finite(centre):
            return self._distance(centre, values, format)
        # 8 bits clamp. Elsewhere Inf stands for the numbers beyond the largest.
        top = format.max if format.bits <= 8 else 2.0 ** (format.max_exponent + 1)
        nearest = torch.where(values.abs() >= top, centre.clamp(-top, top), centre)
        distance = self._distance(nearest, values.clamp(-top, top), format)
        if all_finite(distance) and all_finite(centre):
            return distance
        is_lost = ~centre.isfinite() | ((centre.abs() > top) & (format.bits <= 8))
        is_excused = (is_lost & values.isnan()) | (centre.isnan() & values.isinf())
        return distance.nan_to_num_(math.inf, math.inf).masked_fill_(is_excused, 0)

    def _distance(self, centre: Tensor, values: Tensor, format: Format) -> Tensor:
        error = centre - values
        # The steps on the two sides of a power of two differ.
        steps = step(torch.add(values, error, alpha=2.0**-45), format)
        if self.truncates:
            is_outside = error * values >= 0
            return error.abs_().sub_(steps.mul_(is_outside)).clamp_(min=0)
        return error.abs_().sub_(steps, alpha=1 / 2).clamp_(min=0)

    def differing(self, centre: Tensor) -> int:
        """How many elements are not the rounded centre."""

        def count(x: Tensor, found: Tensor) -> Tensor:
            # torch compares far more slowly than it subtracts.
            is_finite = all_finite(gap := x - found)
            return gap.sign_().abs_().sum() if is_finite else ((x != found) & (x == x)).sum()

        return int(sum(count(self.rounded(x), found) for x, found in blocks(centre, self.values)))

    def squared_sigmas(self, centre: Tensor, variance: Tensor, values: Tensor | None = None) -> Tensor:
        def squares(x: Tensor, noise: Tensor, found: Tensor) -> Tensor:
            return self._beyond_rounding(x, found).square_().div_(noise)

        return blockwise(squares, centre, variance, self.values if values is None else values)
