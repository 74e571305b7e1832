"""ALiBi as Composable Kernel defines it: slope × |centre − key| is added to each logit."""

import math

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.kinds.attention.mask import Mask


def alibi_slopes(heads: int) -> Array:
    """The usual geometric slopes (Press et al.), with CK's float32 roundings."""
    power = 1 << (heads.bit_length() - 1)
    # Each power is computed in double precision and rounded, so that no CPU's float32 pow decides a bit.
    ratio = np.float32(math.pow(2, -8 / power))
    slopes = ratio * np.array([math.pow(ratio, n) for n in range(power)], np.float32)
    return (
        slopes if power == heads else np.concatenate([slopes, alibi_slopes(2 * power)[::2][: heads - power]])
    )


def alibi_sign(mask: Mask | None) -> int:
    """Under a causal mask CK adds +slope·key, which shifts each row by a constant: LSE and a sink feel it."""
    return 1 if mask is not None and mask.is_causal else -1


def alibi_centres(mask: Mask | None, queries: int, keys: int) -> Array:
    if alibi_sign(mask) > 0:
        return np.zeros(queries, np.int64)
    return np.arange(queries) + (mask or Mask()).offset(queries, keys)
