"""Bit patterns aimed at the edges of the Tensix arithmetic, and ways between arrays and bits."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from reference.tensix import Core

BF16 = ml_dtypes.bfloat16
FIDELITY_NAMES = {0: "lofi", 2: "hifi2", 3: "hifi3", 4: "hifi4"}
MODES = [(fidelity, dst_bits) for fidelity in FIDELITY_NAMES for dst_bits in (32, 16)]

cores = st.builds(Core, st.booleans(), st.sampled_from(list(FIDELITY_NAMES)), st.sampled_from([32, 16]))
generators = st.integers(0, 2**32).map(np.random.default_rng)
# The middle and the spread of the exponent fields: ordinary values, everything, and where products leave the range.
ranges = st.tuples(st.sampled_from([127, 1, 64, 70, 180, 190, 254]), st.sampled_from([0, 1, 3, 14, 255]))
widths = st.sampled_from([16, 32])


def target_of(core):
    return (
        f"{'wormhole' if core.wormhole else 'blackhole'}-{FIDELITY_NAMES[core.fidelity]}-dst{core.dst_bits}"
    )


def values(words):
    """uint16 as bf16, and uint32 as float32."""
    return words.view(BF16 if words.itemsize == 2 else np.float32)


def bits(array):
    """float32 bit patterns."""
    return array.view(np.uint32) if array.itemsize == 4 else array.view(np.uint16).astype(np.uint32) << 16


def from_bits(words, width):
    words = np.asarray(words, np.uint32)
    return values(words if width == 32 else (words >> 16).astype(np.uint16))


def aimed(rng, shape, exponents, width):
    """Values whose fractions are often runs of ones or zeros, which make ties and carries."""
    middle, spread = exponents
    field = np.clip(middle + rng.integers(-spread, spread + 1, shape), 0, 255) * (rng.random(shape) > 0.05)
    fraction, tail = rng.integers(0, 1 << 23, shape), (1 << rng.integers(0, 24, shape)) - 1
    fraction = np.choose(rng.integers(0, 3, shape), [fraction, fraction | tail, fraction & ~tail])
    return from_bits(rng.integers(0, 2, shape) << 31 | field << 23 | fraction, width)


def assert_same(actual, expected):
    np.testing.assert_array_equal(bits(actual), expected if isinstance(expected, list) else bits(expected))
