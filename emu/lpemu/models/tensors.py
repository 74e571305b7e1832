"""Between a model's tensors and lpemu's arrays."""

from typing import Any

import numpy as np
import torch

from lpemu.formats.arrays import Array, as_array


def as_float32(tensor: Any) -> Array:
    return as_array(tensor.float())


def like(tensor: Any, array: Array) -> Any:
    """The array in float32, on the tensor's device."""
    return torch.from_numpy(array.astype(np.float32, copy=False)).to(tensor.device)
