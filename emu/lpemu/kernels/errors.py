"""What can go wrong between a kernel's source and its output."""

import traceback


class Unavailable(OSError):
    """This machine lacks a compiler, a runtime library or a GPU. Tests skip on it."""


class BuildError(ValueError):
    """The compiler refused a source. The message holds what it printed."""


class KernelError(RuntimeError):
    """A kernel crashed, hung, failed to launch or wrote where it must not."""


class KernelCrash(KernelError):
    """The process that ran the kernel died."""


class KernelHang(KernelError):
    """The kernel gave no result in time."""


class Unsupported(ValueError):
    """A kernel declines a problem. A fuzz run counts the case and goes on to the next."""


def kernel_traceback(error: Exception) -> str:
    """The traceback from the kernel's own code on, without the frames that called it."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("lpemu."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()
