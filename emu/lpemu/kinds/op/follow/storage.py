"""The tensors that a reference sees. They have its own dtypes, and their memory is float64."""

from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from lpemu.formats.devices import Tensor
from lpemu.kinds.op.follow.values import Source, Step, Value, wide_dtype


class Refusal(ValueError):
    """The reference does something that cannot be followed."""


def refuse(what: str, advice: str = "write that step with other operators of torch") -> NoReturn:
    raise Refusal(f"lp.Op cannot follow {what}; {advice}")


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def laid_out_like(flat: Tensor, tensor: Tensor) -> Tensor:
    """`flat` may hold complex numbers as pairs."""
    if tensor.is_complex() and not flat.is_complex():
        flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(eq=False)
class Cell:
    """The memory behind a tensor and all its views. The fields are those of a Value, and flat."""

    values: Tensor
    variance: Tensor | None = None
    sources: frozenset[Source] = frozenset()
    step: Step | None = None
    is_mixed: bool = False
    # Whether nothing else refers to the two arrays. Otherwise they are copied before they are written.
    is_owned: bool = False
    # The cells that torch would have in the same memory under other dtypes, and whether one of those was written.
    twins: "WeakSet[Cell] | None" = None
    is_stale: bool = False

    @classmethod
    def of(cls, value: Value) -> tuple["Cell", Tensor]:
        """And the values as they lie in it."""
        x, variance = value.x, value.variance
        if x.untyped_storage().nbytes() != x.nbytes or x.storage_offset():
            x = x.clone()
        if variance is not None:
            is_alike = (variance.shape, variance.stride(), variance.storage_offset()) == (
                x.shape,
                x.stride(),
                0,
            )
            variance = variance if is_alike else torch.empty_like(x, dtype=torch.float64).copy_(variance)
            variance = whole_storage(variance)
        return cls(whole_storage(x), variance, value.sources, value.step, value.is_mixed), x

    def join(self, other: "Cell") -> None:
        other.twins = self.twins = self.twins or WeakSet([self])
        self.twins.add(other)

    def read(self, tensor: Tensor) -> Value:
        variance = None if self.variance is None else laid_out_like(self.variance, tensor)
        x = laid_out_like(self.values, tensor)
        return Value(x, tensor.dtype, variance, self.sources, self.step, self.is_mixed)

    def write(self, tensor: Tensor, value: Value) -> None:
        for twin in self.twins or ():
            twin.is_stale |= twin is not self
        if not self.is_owned:
            self.values, self.is_owned = self.values.clone(), True
            self.variance = None if self.variance is None else self.variance.clone()
        laid_out_like(self.values, tensor).copy_(value.x)
        if self.variance is None and value.variance is not None:
            self.variance = torch.zeros_like(self.values, dtype=torch.float64)
        if self.variance is not None:
            laid_out_like(self.variance, tensor).copy_(0 if value.variance is None else value.variance)
        if tensor.numel() < len(self.values):
            self.sources, self.step, self.is_mixed = (
                self.sources | value.sources,
                value.step or self.step,
                True,
            )
        else:
            self.sources, self.step, self.is_mixed = value.sources, value.step, value.is_mixed
            self.variance = None if value.variance is None else self.variance


class Held(torch.Tensor):  # type: ignore[misc]
    cell: Cell

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, cell: Cell, layout: Tensor, dtype: Any) -> Any:
        held = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=layout.device
        )
        # Compiled code that asks for its memory must get an error, and not a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(held)
        held.cell = cell
        return held

    def __init__(self, cell: Cell, layout: Tensor, dtype: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A reference may keep one in a cache. Outside lpemu it then acts as a plain tensor."""
        args, kwargs = tree_map_only(Held, Held.plain, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def wide(self) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return laid_out_like(self.cell.values, self)

    def plain(self) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self.wide().to(self.dtype, copy=True)

    def tolist(self) -> Any:
        # As an operator, so that the run knows that the values were read.
        with torch.no_grad():
            read = self.to(wide_dtype(self.dtype)) if _get_current_dispatch_mode() else self
        with torch._C._DisableTorchDispatch():
            return read.wide().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_floating_point():
            refuse("a float tensor into numpy (Tensor.numpy)")
        with torch._C._DisableTorchDispatch():
            return self.plain().cpu().numpy()

    def data_ptr(self) -> NoReturn:
        refuse("a kernel that reads a tensor's memory (Tensor.data_ptr)", "give a reference in plain torch")

    def __repr__(self, **_: Any) -> str:
        with torch._C._DisableTorchDispatch():
            return repr(self.plain())
