"""The problem of attention's gradients."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lpemu.base.checks import of_type
from lpemu.core.problem import Output
from lpemu.formats.arrays import Array, as_array, format_of
from lpemu.formats.operands import is_wide, wide_format
from lpemu.formats.record import FP32
from lpemu.kinds.attention.problem import Attention, heads_first
from lpemu.native.float_mode import ieee_mode


@dataclass(frozen=True, eq=False, init=False, repr=False)
class AttentionBackward:
    """dq, dk and dv, and dsink where there is a sink, for the gradient `dout` of the attention's output.

    Each has the shape and the format of its own tensor; dsink may be float32 or 16 bits.
    """

    kind: ClassVar[str] = "attention-backward"

    attention: Attention
    dout: Array

    @ieee_mode
    def __init__(self, attention: Attention, dout: Any) -> None:
        attention, array = of_type("attention", attention, Attention, "an Attention"), as_array(dout, "dout")
        if attention.page_size or attention.descales != "none" or not all(map(is_wide, attention.inputs)):
            raise ValueError(
                f"the backward pass takes 16 bits or more, with no descales or pages, not {attention!r}"
            )
        if array.squeeze().shape != tuple(extent for extent in attention.out_shape if extent != 1):
            raise ValueError(
                f"dout has shape {array.shape}, but the attention's output {attention.out_shape}"
            )
        if array.dtype != np.float64:
            format_of(array, "dout")
        vars(self).update(attention=attention, dout=array.reshape(attention.out_shape).copy())
        tensors = *attention.codes, heads_first(self.dout, attention.out_layout)
        for index, (batch, queries, keys) in enumerate(attention.sequences):
            for name, tensor in zip(("q", "k", "v", "dout"), tensors, strict=True):
                if not np.isfinite(tensor[batch, :, (keys if name in "kv" else queries).slice]).all():
                    raise ValueError(
                        f"{name} holds Inf or NaN in sequence {index}, so there are no gradients"
                    )

    def __repr__(self) -> str:
        return f"AttentionBackward({self.attention.describe()})"

    def describe(self) -> str:
        return f"gradients of {self.attention.describe()}"

    @property
    def layout(self) -> str:
        """Of the gradients. Where the output has no batch axis, they have none."""
        attention = self.attention
        return "thd" if (attention.layout, attention.out_layout) == ("bshd", "thd") else attention.layout

    @property
    def outputs(self) -> dict[str, Output]:
        outputs = {
            f"d{name}": Output(
                heads_first(codes, self.layout).shape, wide_format(codes), aliases=(f"grad_{name}",)
            )
            for name, codes in zip("qkv", self.attention.codes, strict=True)
        }
        if self.attention.sink is not None:
            outputs["dsink"] = Output(
                (self.attention.heads,), FP32, aliases=("dsinks",), may_be_narrower=True
            )
        return outputs
