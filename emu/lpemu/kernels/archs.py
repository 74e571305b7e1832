"""The GPUs that the kernels are written for, and the back ends that can run each."""

from dataclasses import dataclass

from lpemu.base.checks import look_up, unknown
from lpemu.formats.record import E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, Format

BACKENDS = ("host", "isa", "amd", "cuda")
# These run on the CPU, so they say nothing about silicon.
ON_CPU = ("host", "isa")


@dataclass(frozen=True)
class Arch:
    """`target` names the emulator's model of the instructions that the kernels use on this GPU."""

    name: str
    wave: int
    target: str
    backends: tuple[str, ...]
    scale_operands: bool
    e4m3: Format = E4M3FN
    e5m2: Format = E5M2


ARCHS = {
    arch.name: arch
    for arch in (
        Arch("gfx1250", 32, "gfx1250", ("host", "isa", "amd"), scale_operands=True),
        Arch("gfx950", 64, "gfx950", ("host", "isa", "amd"), scale_operands=True),
        Arch(
            "gfx942", 64, "gfx942", ("host", "isa", "amd"), scale_operands=False, e4m3=E4M3FNUZ, e5m2=E5M2FNUZ
        ),
        Arch("sm90", 32, "sm90-mma", ("cuda",), scale_operands=False),
    )
}


def get_arch(name: str | None, backend: str | None = None) -> Arch:
    """The GPU of that name, or the back end's first. It is an error if the back end cannot run it."""
    if backend is not None and backend not in BACKENDS:
        raise unknown("back end", backend, BACKENDS)
    served = [arch.name for arch in ARCHS.values() if backend is None or backend in arch.backends]
    arch = look_up("arch", served[0] if name is None else name, ARCHS)
    if arch.name not in served:
        raise ValueError(f"the {backend} back end builds for {', '.join(served)}, not for {arch.name}")
    return arch
