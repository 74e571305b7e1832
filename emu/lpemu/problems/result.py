"""What a problem's answer consists of."""

from dataclasses import dataclass

from lpemu.formats.arrays import Array


@dataclass(frozen=True, eq=False)
class Result:
    out: Array
    # Attention only: the natural logarithm of each row's softmax denominator, [batch, heads, queries].
    lse: Array | None = None
    # An emulation's float32 output before its last rounding.
    unrounded: Array | None = None
    # What backs an emulation's bits: the weakest of the recipe's, the matrix unit's and exp2's evidence.
    evidence: str | None = None
