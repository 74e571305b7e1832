"""What a GPU compiler made of a kernel: its registers, shared memory and spills, and its instructions."""

import re
import shutil
import subprocess
from dataclasses import dataclass

from lpemu.kernels.build import Binary
from lpemu.kernels.errors import BuildError, Unavailable

_DISASSEMBLERS = ("llvm-objdump-22", "/opt/rocm/llvm/bin/llvm-objdump", "llvm-objdump")


@dataclass(frozen=True)
class Resources:
    """What one entry needs. Registers and spilled bytes are per lane; `lds_bytes` is per workgroup.

    AMD's scalar registers spill into vector registers, which costs no memory.
    """

    entry: str
    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    spilled_bytes: int
    spilled_scalar_registers: int


def _number(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))


def resources(binary: Binary) -> list[Resources]:
    """From the compiler's own report. A host build has none."""
    if binary.backend == "cuda":
        reports = re.split(r"Compiling entry function '(\w+)'", binary.log)[1:]
        patterns = (
            r"Used (\d+) registers",
            r"(?!)",
            r"(\d+) bytes smem",
            r"(\d+) bytes stack frame",
            r"(?!)",
        )
    else:
        reports = re.split(r"remark: Function Name: (\w+)", binary.log)[1:]
        patterns = (
            r"[VA]GPRs: (\d+)",
            r"SGPRs: (\d+)",
            r"LDS Size \[bytes/block\]: (\d+)",
            r"ScratchSize \[bytes/lane\]: (\d+)",
            r"SGPRs Spill: (\d+)",
        )
    return [
        Resources(entry, *(_number(pattern, report) for pattern in patterns))
        for entry, report in zip(reports[::2], reports[1::2], strict=True)
    ]


def disassemble(binary: Binary) -> dict[str, list[str]]:
    """The instructions of each entry of an AMD code object."""
    if binary.backend != "amd":
        raise ValueError(f"only amd builds can be disassembled, not {binary.backend} builds")
    tool = next(filter(None, map(shutil.which, _DISASSEMBLERS)), None)
    if tool is None:
        raise Unavailable("disassembly needs llvm-objdump (Debian: llvm-22)")
    done = subprocess.run([tool, "-d", binary.path], capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{tool} could not read {binary.path.name}: {done.stderr.strip()}")
    parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", done.stdout, flags=re.MULTILINE)[1:]
    return {
        entry: re.findall(r"^\t(\w.*?)\s*//", text, re.MULTILINE)
        for entry, text in zip(parts[::2], parts[1::2], strict=True)
    }
