"""Runs AMD GPUs' machine code on the CPU."""

from lpemu.base.exports import export_stub

export_stub(__name__)
