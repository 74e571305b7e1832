"""The problem of any operation. This file must import without torch."""

import copy
import functools
import hashlib
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from lpemu.core.problem import Output
from lpemu.core.result import Result
from lpemu.formats.arrays import Array, as_array
from lpemu.formats.record import ALIASES, FP32
from lpemu.kinds.op.arguments import decoded, encoded, to_tensor
from lpemu.kinds.op.naming import named
from lpemu.native.float_mode import ieee_mode

if TYPE_CHECKING:
    from lpemu.kinds.op.follow.reference import Reference

_TENSORS_SHOWN = 4


@dataclass(frozen=True)
class SavedOp:
    """An Op without its reference."""

    name: str
    description: str
    # (args, kwargs) as `encoded` gives them, and each output's name, shape and dtype.
    arguments: Any
    results: Any
    # The arguments' tensors; and the states of torch's generators, if the reference draws from them.
    arrays: dict[str, Array]


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        advice = "lp.Op runs a reference in torch, which cannot be imported; run `pip install torch`"
        raise ModuleNotFoundError(advice, name="torch") from error


def _with_tensors(function: Callable[[Any], Any], arguments: Any) -> Any:
    return importlib.import_module("torch.utils._pytree").tree_map_only(_torch().Tensor, function, arguments)


def _copied(arguments: Any) -> Any:
    from lpemu.kinds.op.follow.inputs import copied

    memories: dict[Any, Any] = {}
    with _torch().inference_mode(False):
        return _with_tensors(functools.cache(lambda tensor: copied(tensor, memories)), arguments)


class Op:
    """The problem of computing `reference(*args, **kwargs)`, for any function that is written in torch.

    The truth is the reference in float64. A kernel may round wherever the reference holds a 16-bit tensor, and
    otherwise works in float32. The Op keeps copies of the tensors and runs the reference at once, so make it before
    the kernel runs. An operator that cannot be followed raises ValueError.
    """

    kind: ClassVar[str] = "op"

    def __init__(self, reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._start(reference, (args, kwargs), None)

    @ieee_mode
    def _start(
        self, function: Callable[..., Any], arguments: Any, random_states: dict[str, Any] | None
    ) -> None:
        _torch()
        from lpemu.kinds.op.follow.reference import Reference

        if not callable(function):
            raise TypeError(f"reference must be a function of the arguments, not {type(function).__name__}")
        args, kwargs = _copied(arguments)
        self._reference: Reference | None = Reference(function, args, kwargs, random_states)
        self._saved: SavedOp | None = None
        named_one = getattr(function, "func", function)
        self.name: str = getattr(named_one, "__name__", type(named_one).__name__)
        self._results: list[list[Any]] = [
            [name, list(value.x.shape), str(value.dtype).removeprefix("torch.")]
            for name, value in self._reference.careful.outputs.items()
        ]

    @property
    def followed(self) -> "Reference":
        if self._reference is None:
            raise ValueError(
                f"this case of {self.name} was saved, and holds no code; "
                "judge lp.load(file).problem.with_reference(function), or replay it with its fuzz test"
            )
        return self._reference

    @property
    def reference(self) -> Callable[..., Any]:
        return self.followed.function

    @functools.cached_property
    def _arguments(self) -> Any:
        if self._saved is None:
            return _copied(self.followed.arguments)
        _torch()
        return decoded(self._saved.arguments, self._saved.arrays)

    @property
    def args(self) -> tuple[Any, ...]:
        """For the kernel. Writing to their tensors does not change the problem."""
        return tuple(self._arguments[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self._arguments[1])

    def on_device(self, device: str) -> dict[str, Any]:
        def moved(x: Any) -> Any:
            there = x.detach().to(device).requires_grad_(x.requires_grad)
            there.grad = None if x.grad is None else x.grad.to(device, copy=True)
            return there

        args, kwargs = _with_tensors(moved, self._arguments)
        return {"args": args, "kwargs": kwargs}

    def with_reference(self, reference: Callable[..., Any]) -> "Op":
        """The same arguments and random numbers. An Op from a file needs this before it can be judged."""
        _torch()
        op, saved = Op.__new__(Op), self._as_saved(lambda _, value: value)
        states = {name[7:]: to_tensor(x) for name, x in saved.arrays.items() if name.startswith("random.")}
        op._start(reference, decoded(saved.arguments, saved.arrays), states)
        return op

    @property
    def outputs(self) -> dict[str, Output]:
        formats = ALIASES | {"float64": FP32}
        return {name: Output(tuple(shape), formats.get(dtype)) for name, shape, dtype in self._results}

    def by_name(self, given: Any) -> Any:
        """A kernel's outputs, which may nest as the reference's do."""
        if isinstance(given, Result):
            return given
        flat, is_sequence = named(given), isinstance(given, tuple | list)
        if is_sequence and len(flat) > len(self.outputs) and all(hasattr(x, "shape") for x in flat.values()):
            raise ValueError(
                f"{len(flat)} outputs are given, but the reference gives only {', '.join(self.outputs)}; "
                "to have another judged, such as an argument that it writes, return it from the reference"
            )
        is_numbered = next(iter(self.outputs)).removeprefix("out")[:1].isdecimal()
        if flat.keys() <= self.outputs.keys() or isinstance(given, Mapping) or (is_sequence and is_numbered):
            return flat
        return tuple(given) if is_sequence else given

    def describe(self) -> str:
        if self._saved is not None:
            return self._saved.description
        tensors: list[str] = []
        _with_tensors(lambda x: tensors.append(f"{str(x.dtype)[6:]}{list(x.shape)}"), self.followed.arguments)
        more = f", and {len(tensors) - _TENSORS_SHOWN} more" if len(tensors) > _TENSORS_SHOWN else ""
        return f"{self.name}({', '.join(tensors[:_TENSORS_SHOWN])}{more})"

    def __repr__(self) -> str:
        return f"Op({self.describe()})"

    def _as_saved(self, other: Callable[[str, Any], Any]) -> SavedOp:
        if self._saved is not None:
            return self._saved
        (args, kwargs), inputs, arrays = self.followed.arguments, self.followed.inputs, dict[str, Array]()
        plain = {"tuple": [encoded(args, "args", arrays, other), encoded(kwargs, "kwargs", arrays, other)]}
        if inputs.draws_random_numbers:
            arrays |= {f"random.{device}": as_array(x) for device, x in inputs.random_states.items()}
        return SavedOp(self.name, self.describe(), plain, self._results, arrays)

    def saved(self) -> SavedOp:
        def refuse(name: str, value: Any) -> NoReturn:
            raise ValueError(
                f"{name} is a {type(value).__name__}, and a file holds only tensors, numbers, text and dtypes, "
                "and lists, tuples and dicts of these"
            )

        return self._as_saved(refuse)

    @classmethod
    def restored(cls, saved: SavedOp) -> "Op":
        op = cls.__new__(cls)
        op._reference, op._saved, op.name, op._results = None, saved, saved.name, saved.results
        return op

    @property
    def identity(self) -> tuple[SavedOp, list[str]]:
        """What tells two cases apart. The truth stands for the reference."""
        outputs = self.followed.careful.outputs.values()
        truths = [hashlib.sha256(as_array(value.x).tobytes()).hexdigest() for value in outputs]
        return self._as_saved(lambda _, value: repr(value)), truths

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the arguments, and not the reference."""
        return Op.restored, (self._as_saved(lambda _, value: value),)

    def __copy__(self) -> "Op":
        op = Op.__new__(Op)
        vars(op).update({name: x for name, x in vars(self).items() if name != "_arguments"})
        return op

    def __deepcopy__(self, memo: Any) -> "Op":
        return copy.copy(self)
