"""The conversion kernel of `hip/convert.hip` as a quantizer."""

from typing import TYPE_CHECKING

from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.record import BF16, E2M1, E2M3, E3M2, E8M0, FP16
from lpemu.kernels.convert import BLOCK, RULES, Converter
from lpemu.kernels.errors import Unsupported
from lpemu.kinds.quantize.problem import Quantize

if TYPE_CHECKING:
    from lpemu.kinds.quantize.strategies import QuantizeLimits


class ConvertKernel(Converter):
    """Call it with a `Quantize` of float32 values, or use `encode`, `decode` and `quantize`."""

    recipe = None

    def limits(self) -> "QuantizeLimits":
        from lpemu.kinds.quantize.strategies import QuantizeLimits

        return QuantizeLimits(
            formats=tuple(x.name for x in (self.arch.e4m3, self.arch.e5m2, E2M3, E3M2, E2M1, FP16, BF16)),
            input_formats=("fp32",),
            scales=("none", "mx"),
            rules=("floor", "rceil"),
            max_rows=40,
            max_columns=200,
            column_multiple=1,
            specials=True,
            extremes=True,
        )

    def __call__(self, problem: Quantize) -> Array | Quantized:
        """A plain cast goes there and back, so that both directions are judged."""
        format = problem.format
        if problem.scales == "none":
            return self.decode(self.encode(problem.x, format), format)
        layout = problem.block, problem.axis, problem.scale_format, problem.tensor_scale
        if layout != (BLOCK, problem.x.ndim - 1, E8M0, None) or problem.rule not in RULES:
            raise Unsupported(f"{self} casts, or makes MX blocks along the last axis by {' or '.join(RULES)}")
        return self.quantize(problem.x, format, problem.rule)
