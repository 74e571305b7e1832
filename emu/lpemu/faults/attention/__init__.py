"""The faults of attention kernels."""

from lpemu.faults.attention import descales, edges, formats, sinks
from lpemu.faults.attention.stand_in import stand_in_recipe

FAULTS = (*sinks.FAULTS, *descales.FAULTS, *edges.FAULTS, *formats.FAULTS)

__all__ = ["FAULTS", "stand_in_recipe"]
