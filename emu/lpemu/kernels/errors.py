"""What can go wrong between a kernel's source and its output."""

import traceback

from lpemu.base.errors import KernelError as KernelError
from lpemu.base.errors import KernelHang as KernelHang
from lpemu.base.errors import Unavailable as Unavailable


class BuildError(ValueError):
    """The compiler refused a source. The message holds what it printed."""


class KernelCrash(KernelError):
    """The process that ran the kernel died."""


class Unsupported(ValueError):
    """A kernel declines a problem. A fuzz run counts the case and goes on to the next."""


def kernel_traceback(error: Exception) -> str:
    """The traceback from the kernel's own code on, without the frames that called it."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("lpemu."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()
