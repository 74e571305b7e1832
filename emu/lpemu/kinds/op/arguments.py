"""An Op's arguments as plain data and arrays, for a file or another process, and back."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lpemu.formats.arrays import Array, as_array, codes_of
from lpemu.formats.devices import Tensor


def to_tensor(array: Array) -> Tensor:
    torch = sys.modules["torch"]
    if not hasattr(torch, array.dtype.name):
        raise TypeError(f"torch has no dtype for an array of {array.dtype}")
    return torch.from_numpy(np.array(codes_of(array))).view(getattr(torch, array.dtype.name))


def encoded(value: Any, name: str, arrays: dict[str, Array], other: Callable[[str, Any], Any]) -> Any:
    """Each tensor is added to `arrays`. `other` takes the name and the value of whatever is not plain data."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
        bare = value.detach().requires_grad_(value.requires_grad)
        return {
            "leaf": encoded(bare, name, arrays, other),
            "gradient": encoded(value.grad, f"{name}.grad", arrays, other),
        }
    if isinstance(value, torch.Tensor) and value.is_complex():
        return {"complex": encoded(torch.view_as_real(value), name, arrays, other)}
    if isinstance(value, torch.Tensor):
        arrays[name] = np.array(as_array(value, name), order="C")
        return {
            "array": name,
            "strides": value.stride(),
            "device": str(value.device),
            "grad": value.requires_grad,
        }
    if type(value) in (list, tuple):
        return {type(value).__name__: [encoded(x, f"{name}.{n}", arrays, other) for n, x in enumerate(value)]}
    if type(value) is dict and all(isinstance(key, str) and key.isidentifier() for key in value):
        return {"dict": [[key, encoded(x, f"{name}.{key}", arrays, other)] for key, x in value.items()]}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return value if value is None or type(value) in (bool, int, str) else {"other": other(name, value)}


def decoded(plain: Any, arrays: Mapping[str, Array]) -> Any:
    torch = sys.modules["torch"]
    match plain:
        case {"array": name, "strides": strides, "device": device, "grad": grad}:
            is_here = not device.startswith("cuda") or torch.cuda.is_available()
            values = to_tensor(arrays[name])
            tensor = torch.empty_strided(
                values.shape, strides, dtype=values.dtype, device=device if is_here else "cpu"
            )
            # Along a stride of zero there is one element to write.
            once = tuple(slice(None if stride else 1) for stride in strides)
            tensor[once] = values[once]
            return tensor.requires_grad_(grad)
        case {"leaf": leaf, "gradient": gradient}:
            tensor = decoded(leaf, arrays)
            tensor.grad = decoded(gradient, arrays)
            return tensor
        case {"complex": pairs}:
            real = decoded(pairs, arrays)
            return torch.view_as_complex(real.detach()).requires_grad_(real.requires_grad)
        case {"list": items}:
            return [decoded(x, arrays) for x in items]
        case {"tuple": items}:
            return tuple(decoded(x, arrays) for x in items)
        case {"dict": items}:
            return {key: decoded(x, arrays) for key, x in items}
        case {"float": text}:
            return float.fromhex(text)
        case {"dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case {"other": value}:
            return value
        case dict() | list():
            raise ValueError(f"an Op's argument cannot be {plain}")
    return plain
