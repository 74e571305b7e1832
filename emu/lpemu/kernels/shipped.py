"""What the Python sides of the shipped kernels have in common."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.record import BF16, E2M1, E2M3, E3M2, FP16, FP32, Format
from lpemu.kernels import runner
from lpemu.kernels.archs import get_arch
from lpemu.kernels.build import Binary, Edit, build
from lpemu.kernels.errors import Unsupported
from lpemu.kernels.worker import checked_timeout
from lpemu.targets.record import Evidence


def c_struct(**fields: float) -> np.generic:
    """A struct of int32 and float32 fields, in the order given."""
    types = [(name, np.float32 if isinstance(value, float) else np.int32) for name, value in fields.items()]
    record: np.generic = np.array([tuple(fields.values())], types)[0]
    return record


class ShippedKernel:
    """One of the package's sources, for one GPU and back end. It is compiled when first needed."""

    source: ClassVar[str]
    recipe: Any

    def __init__(
        self,
        arch: str | None = None,
        backend: str = "host",
        *,
        edits: Sequence[Edit] = (),
        timeout: float = runner.TIMEOUT_SECONDS,
    ) -> None:
        if arch is None and backend == "amd":
            arch = runner.amd_arch()
        self.arch, self.backend = get_arch(arch, backend), backend
        self.edits, self.timeout = tuple(edits), checked_timeout(timeout)

    def __str__(self) -> str:
        return f"{self.source}.hip for {self.arch.name} ({self.backend})"

    @functools.cached_property
    def binary(self) -> Binary:
        return build(self.source, self.arch.name, self.backend, edits=self.edits)

    @property
    def evidence(self) -> Evidence:
        """What backs its recipe: only the sm90 build has been compared with the emulator on silicon."""
        return "measured" if self.arch.name == "sm90" else "assumed"

    @property
    def confirmed(self) -> str:
        if self.evidence == "measured":
            return "on an H200 with nvcc 13.0, for fuzzed problems of every kind that the kernel takes"
        return "for no shape on silicon: only the build for the CPU has run"

    @property
    def output_formats(self) -> tuple[Format, ...]:
        """In the order of OutputFormat in `hip/formats.h`."""
        return (FP32, BF16, FP16, self.arch.e4m3)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(format.name for format in self.output_formats)

    def comparison(self) -> dict[str, Any]:
        """A Fuzzer's arguments. Every bit must match, except on AMD GPUs, where no run has shown that it can."""
        return {"recipe": self.recipe, "exact": self.backend != "amd", "exact_lse": self.backend != "amd"}

    def prepare(self) -> None:
        """Compile, and find the device. Raises `Unavailable` if a compiler or a GPU is missing."""
        runner.require_safe(self.binary)

    def output_number(self, format: Format) -> int:
        if format not in self.output_formats:
            raise Unsupported(f"{self} writes {', '.join(map(str, self.output_formats))}, not {format}")
        return self.output_formats.index(format)

    def spelling(self, format: Format) -> str:
        """The name of a format in `hip/formats.h`."""
        names = {self.arch.e4m3: "E4M3", self.arch.e5m2: "E5M2"}
        names |= {other: other.name.upper() for other in (E2M3, E3M2, E2M1, FP16, BF16)}
        if format not in names:
            raise Unsupported(f"{self} takes {', '.join(map(str, names))}, not {format}")
        return names[format]

    def launch(
        self, entry: str, grid: int | Sequence[int], threads: int, arguments: Sequence[runner.Argument]
    ) -> list[Array]:
        return runner.launch(self.binary, entry, grid, threads, arguments, timeout=self.timeout)
