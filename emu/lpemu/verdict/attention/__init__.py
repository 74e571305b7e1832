"""The errors of attention kernels."""

from lpemu.verdict.attention.errors import AttentionErrors as errors
from lpemu.verdict.attention.grid import attention_grid as grid
from lpemu.verdict.attention.shortcuts import statement

__all__ = ["errors", "grid", "statement"]
