"""`.pt` files, through torch's loader for weights alone, which runs no code from the file."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lpemu.files.stored import Stored, claimed_shape
from lpemu.formats.arrays import as_array, dtype_of
from lpemu.formats.packing import unpack
from lpemu.formats.record import E2M1

_DEEPEST_NESTING = 4
# torch's version compares as a version, not as text.
_FIRST_SAFE_TORCH = "2.10"


def list_torch(path: Path) -> dict[str, Stored]:
    try:
        import torch
    except ImportError:
        raise ValueError("a .pt file needs torch; install it, or save the tensor as safetensors") from None
    if torch.__version__ < _FIRST_SAFE_TORCH:
        raise ValueError(
            f"torch {torch.__version__} can run code from a .pt file even when it loads weights alone; "
            f"upgrade to {_FIRST_SAFE_TORCH}, or save the tensor as safetensors"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(
            "it holds more than tensors, or is damaged; other objects are never loaded"
        ) from None
    except Exception as error:
        # A damaged file can fail anywhere inside torch, with any type of error.
        raise ValueError(f"torch cannot load it: {str(error).partition(chr(10))[0][:200]}") from None

    level: dict[str, Any] = {"": saved}
    found, seen = {}, set()
    for _ in range(_DEEPEST_NESTING):
        deeper: dict[str, Any] = {}
        for name, value in level.items():
            if isinstance(value, torch.Tensor):
                found[name or path.stem] = _stored(name, value, torch)
            elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                deeper |= {f"{name}.{key}".removeprefix("."): item for key, item in items}
        level = deeper
    return found


def _stored(name: str, tensor: Any, torch: Any) -> Stored:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"tensor {name!r} is sparse, nested, quantized or without data; save a dense one")
    shape = claimed_shape(list(tensor.shape), f"tensor {name!r}")
    if str(tensor.dtype) == "torch.float4_e2m1fn_x2" and shape:
        return Stored((*shape[:-1], 2 * shape[-1]), lambda: unpack(tensor, E2M1).view(dtype_of(E2M1)))
    # The copy lets go of the mapped file.
    return Stored(shape, lambda: as_array(tensor, f"tensor {name!r}").copy())
