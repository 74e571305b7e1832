"""The arguments of the RoPE routines, whose items are tokens."""

from typing import NamedTuple

from lpemu.formats.codec import Codec
from lpemu.native.arguments import Bytes, F32s, I32s
from lpemu.targets.product import TensixMode


class Source(NamedTuple):
    codes: Bytes
    codec: Codec
    # The bits of each float32 value that reach the arithmetic.
    kept: int


class Rotation(NamedTuple):
    """The tables by feature are padded to whole vectors."""

    heads: int
    head_dim: int
    rotated: int
    x: Source
    partner: Source
    cos: Source
    sin: Source
    partners: I32s
    # Whether each vector's partners are consecutive features.
    partners_are_runs: bool
    # The sign bit, for each feature whose sine is negated.
    flips: I32s
    out: F32s


class Rows(NamedTuple):
    """Scratch for one token's tables and one head's partners."""

    cos: I32s
    sin: I32s
    head: I32s


class OnGpu(NamedTuple):
    rotation: Rotation
    rows: Rows
    fused: bool
    # For each feature, whether the product that is fused is the sine's.
    fuses_sin: I32s
    stepwise: bool
    step_codec: Codec
    step_rounding: int


class Staging(NamedTuple):
    width: int
    kept: int


class OnTensix(NamedTuple):
    rotation: Rotation
    rows: Rows
    mode: TensixMode
    first: Staging
    second: Staging
