"""lpemu: a bit-exact numerical reference emulator for low-precision GPU arithmetic."""

from lpemu.base.exports import export_stub

__version__ = "0.1.0"

export_stub(__name__)
