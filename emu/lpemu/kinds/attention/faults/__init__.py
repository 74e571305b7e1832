"""The faults of attention kernels."""

from lpemu.judge.faults.output import OUTPUT_FAULTS, output_not_truncated
from lpemu.judge.faults.strides import misread_inputs, stride_fault
from lpemu.kinds.attention.faults import descales, edges, formats, sinks

FAULTS = (
    *sinks.FAULTS,
    *descales.FAULTS,
    *edges.FAULTS,
    *formats.FAULTS,
    stride_fault(lambda x, recipe, _: misread_inputs(x, recipe, dict.fromkeys("qkv", x.layout.index("s")))),
    output_not_truncated,
    *OUTPUT_FAULTS,
)
