"""A kernel's last rounding."""

from typing import Literal, TypeAlias

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast
from lpemu.formats.record import FP32, Format

KernelRounding: TypeAlias = Literal["nearest_even", "nearest_away", "toward_zero"]


def round_output(unrounded: Array, format: Format, rounding: KernelRounding) -> Array:
    """Formats of 8 bits or fewer clamp finite values, as kernels do before they convert."""
    if format == FP32:
        return unrounded
    if format.bits <= 8:
        unrounded = np.where(np.isinf(unrounded), unrounded, np.clip(unrounded, -format.max, format.max))
    return cast(unrounded, format, rounding)
