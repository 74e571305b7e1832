"""HIP kernels, their builds, and the back ends that run them."""

from lpemu.base.exports import export_stub

export_stub(__name__)
