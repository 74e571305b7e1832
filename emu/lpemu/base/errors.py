"""What goes wrong with a kernel, however it is run."""


class Unavailable(OSError):
    """This machine lacks a compiler, a runtime library or a GPU. Tests skip on it."""


class KernelError(RuntimeError):
    """A kernel crashed, hung, failed to launch or wrote where it must not."""


class KernelHang(KernelError):
    """The kernel gave no result in time."""
