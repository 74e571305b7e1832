"""What can go wrong between a kernel's source and its output."""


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
