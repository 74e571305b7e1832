"""Loading a kernel, and launching it."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpemu.amdgpu.archs import ARCHS
from lpemu.amdgpu.arguments import Memory
from lpemu.amdgpu.code_object import MOST_BYTES, CodeObject, Entry, Parameter, read_code_object
from lpemu.amdgpu.dispatch import Extents, dispatch, first_mode
from lpemu.amdgpu.listing import Line, from_disassembler
from lpemu.amdgpu.program import Program
from lpemu.amdgpu.run import run
from lpemu.base.checks import look_up, switch, whole_number
from lpemu.targets.record import Evidence, weakest

TIMEOUT_SECONDS = 20.0
_MOST_GROUPS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024,) * 3


@dataclass(frozen=True)
class Launch:
    """What a launch ran. `evidence` is the weakest among its instructions, and never "measured"."""

    kernel: str
    arch: str
    evidence: Evidence
    # The evidence for each instruction that ran, by its name.
    instructions: dict[str, Evidence]
    workgroups: int
    # The count of instructions, over all waves.
    steps: int

    def __str__(self) -> str:
        assumed = [name for name, evidence in self.instructions.items() if evidence == "assumed"]
        reason = (
            ""
            if not assumed
            else f" ({', '.join(assumed)})"
            if len(assumed) < len(self.instructions)
            else " (all instructions)"
        )
        counts = f"{self.workgroups:,} workgroup{'s' * (self.workgroups != 1)}, {self.steps:,} steps"
        return f"{self.kernel} on an emulated {self.arch}: {counts}; evidence {self.evidence}{reason}"


def _extents(what: str, given: Any, least: int, limits: Sequence[int], default: int = 1) -> Extents:
    numbers = [*given] if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str) else [given]
    if not 1 <= len(numbers) <= 3:
        raise ValueError(f"{what} must have one to three numbers, not {len(numbers)}")
    x, y, z = (
        whole_number(f"{what}[{n}]", [*numbers, default, default][n], least, limits[n]) for n in range(3)
    )
    return x, y, z


def _runs(grid: Extents, workgroups: Iterable[Any] | None) -> list[range]:
    if workgroups is None:
        return [range(math.prod(grid))]
    if not isinstance(workgroups, Iterable):
        raise TypeError(f"workgroups must be a list, such as [0] or [(0, 1, 0)], not {workgroups!r}")
    chosen = (_extents("a chosen workgroup", x, 0, [count - 1 for count in grid], 0) for x in workgroups)
    return [range(n, n + 1) for n in sorted({x + grid[0] * (y + grid[1] * z) for x, y, z in chosen})]


class Kernel:
    """One entry of a code object. Its device variables keep their values from launch to launch."""

    def __init__(self, code: CodeObject, entry: Entry, lines: list[Line]) -> None:
        self._code, self._entry, self._image = code, entry, code.image.copy()
        self.name, self.arch = entry.name, code.arch.name
        self._program = Program(entry.name, code.arch, lines, first_mode(entry, code.arch))

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.arch}>"

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """Those that a launch gives: each one's name, if the code has it, and its offset and size in bytes."""
        return tuple(x for x in self._entry.parameters if not x.kind.startswith("hidden_"))

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[Any],
        shared_bytes: int = 0,
        *,
        workgroups: Iterable[int | Sequence[int]] | None = None,
        memory: Iterable[Any] = (),
        names: Sequence[str] = (),
        timeout: float = TIMEOUT_SECONDS,
        check_lds: bool = True,
    ) -> Launch:
        """Run `grid` workgroups of `block` threads, or only the chosen `workgroups`.

        An argument is an array or CPU tensor, which is written in place; a numpy scalar; bytes; None for a null
        pointer; or a tuple of these for a struct. `memory` lists further arrays that the kernel reaches through
        their addresses in this process, and `names` what errors call the arguments. A workgroup that takes over
        `timeout` seconds counts as hung. Without `check_lds`, races and reads of unwritten LDS go unreported.
        """
        if not isinstance(args, list | tuple):
            raise TypeError(f"args must be a list of the kernel's arguments, not {type(args).__name__}")
        if not isinstance(timeout, int | float):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0, not {timeout}")
        if names and len(names) != len(args):
            raise ValueError(f"names has {len(names)} names for {len(args)} arguments")
        extents, threads = _extents("grid", grid, 0, _MOST_GROUPS), _extents("block", block, 1, _MOST_THREADS)
        regions, runs = Memory(self._image), _runs(extents, workgroups)
        for number, array in enumerate(memory):
            regions.add(f"memory[{number}]", array)
        shared_bytes = whole_number("shared_bytes", shared_bytes, 0)
        start = dispatch(self._entry, self._code.arch, extents, threads, args, names, shared_bytes, regions)
        ran, steps = run(
            self._program, start._replace(checks_lds=switch("check_lds", check_lds)), runs, timeout
        )
        instructions = self._program.evidence_of(ran)
        evidence = weakest(["published", *instructions.values()])
        return Launch(self.name, self.arch, evidence, instructions, sum(map(len, runs)), steps)


@functools.lru_cache(maxsize=8)
def _code_object(content: bytes, what: str, arch: str | None) -> CodeObject:
    return read_code_object(content, what, arch)


def load(
    source: str | os.PathLike[str] | bytes, entry: str | None = None, *, arch: str | None = None
) -> Kernel:
    """The kernel `entry` of a code object for gfx942, gfx950 or gfx1250, given by its path or as bytes.

    `entry` may be left out if there is only one, and may be a part of a mangled name. `arch` chooses from a bundle.
    """
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"source must be the path of a code object or its bytes, not {type(source).__name__}")
    if arch is not None:
        look_up("arch", arch, ARCHS)
    what = "these bytes" if isinstance(source, bytes) else os.fspath(source)
    if not isinstance(source, bytes) and not (
        os.stat(source).st_size <= MOST_BYTES and os.path.isfile(source)
    ):
        raise ValueError(
            f"cannot load {what} as a code object: it must be a file of at most {MOST_BYTES >> 30} GiB"
        )
    code = _code_object(source if isinstance(source, bytes) else Path(source).read_bytes(), what, arch)
    matches = [name for name in code.entries if str(entry or "") in name]
    if entry is None and len(matches) > 1:
        raise ValueError(f"{what} holds {len(matches)} kernels; entry must name one of {', '.join(matches)}")
    chosen = look_up("entry", matches[0] if len(matches) == 1 else str(entry), code.entries)
    return Kernel(code, chosen, from_disassembler(code, chosen))
