"""A kernel's instructions as text, from LLVM's disassembler or from the compiler's own listing.

Either way a branch's operand is its target's address, and an instruction that reads the program counter gets the
address of the next as a last operand.
"""

import ast
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lpemu.amdgpu.code_object import IMAGE_BASE, CodeObject, Entry
from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.rocm import rocm_files
from lpemu.base.errors import Unavailable

_DISASSEMBLERS = ("llvm-objdump-22", "llvm-objdump")
_BRANCH = re.compile(r"s_(branch|cbranch_\w+) ")
_USES_PC = re.compile(r"s_(get|set|swap)_?pc_")
# Registers from 256 on are named by their low bits, with the whole number in a comment.
_HIGH_REGISTER = re.compile(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])? /\*(v[^*]*)\*/")
_DISASSEMBLED = re.compile(r"\t(.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})*)")
_RELATIVE = re.compile(r"([\w.$]+)@rel(32@lo|32@hi|64)\+\d+|\(?([\w.$]+)-\.Lpost_\w+\)?(&4294967295|>>32)?")
# CDNA starts a kernel whose arguments are preloaded this far in, past the code that loads them for older firmware.
_PRELOAD_HEADER = 256


class Line(NamedTuple):
    address: int
    text: str
    # "file:line", or empty.
    source: str


def objdump(path: str | os.PathLike[str], *options: str) -> str:
    of_rocm = rocm_files("lib/llvm/bin/llvm-objdump", "llvm/bin/llvm-objdump")
    tool = next(filter(None, map(shutil.which, (*of_rocm, *_DISASSEMBLERS))), None)
    if tool is None:
        raise Unavailable(
            "reading machine code needs llvm-objdump, from ROCm or from LLVM 22 (Debian: llvm-22)"
        )
    done = subprocess.run([tool, "-d", *options, path], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"{tool} could not read the code object: {done.stderr.strip()}")
    return done.stdout


def _disassembled(path: str, start: int, end: int) -> Iterator[Line]:
    source = ""
    for line in objdump(path, "-l", "-z", f"--start-address={start}", f"--stop-address={end}").splitlines():
        if found := _DISASSEMBLED.match(line):
            text, address, words = found[1], IMAGE_BASE + int(found[2], 16), found[3].split()
            following = address + 4 * len(words)
            if _BRANCH.match(text):
                text = f"{text.split()[0]} {following + 4 * ((int(words[0][4:], 16) ^ 0x8000) - 0x8000)}"
            yield Line(address, f"{text}, {following}" if _USES_PC.match(text) else text, source)
        elif re.fullmatch(r"; .*:\d+", line):
            source = line[2:]


def from_disassembler(code: CodeObject, entry: Entry) -> list[Line]:
    """From the kernel's first instruction on. If it calls anything, all functions that are no kernels follow."""
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(code.content)
        file.flush()
        skipped = _PRELOAD_HEADER if entry.descriptor.preload and code.arch.is_cdna else 0
        lines = list(_disassembled(file.name, entry.address + skipped, code.functions[entry.address]))
        if any(_USES_PC.match(line.text) for line in lines):
            kernels = {x.address for x in code.entries.values()}
            lines += (
                x
                for start, end in code.functions.items()
                if start not in kernels
                for x in _disassembled(file.name, start, end)
            )
    return _plain(lines)


def from_assembly(listing: str, code: CodeObject, entry: Entry) -> list[Line]:
    """A listing has no addresses, so each instruction gets one of its own beyond the image."""
    lines, files, source = list[Line](), {}, ""
    labels = {name: IMAGE_BASE + address for name, address in code.symbols.items()}
    first, in_text = IMAGE_BASE + len(code.image), True
    for line in listing.partition("\t.amdgpu_metadata")[0].splitlines():
        directive, *rest = line.split(None, 1) or [""]
        if directive == ".file" and (named := re.match(r'(\d+) (".*?") (".*?")', rest[0])):
            files[named[1]] = os.path.join(
                *(os.fsdecode(ast.literal_eval(f"b{x}")) for x in named.groups()[1:])
            )
        elif directive == ".loc":
            file, number = rest[0].split()[:2]
            source = f"{files.get(file, '?')}:{number}" if number != "0" else source
        elif directive in (".text", ".section", ".data"):
            in_text = directive == ".text" or rest[0].startswith(".text")
        elif directive.endswith(":") and in_text:
            labels[directive[:-1]] = first + len(lines)
        elif in_text and re.match(r"[a-z]", directive):
            lines.append(Line(first + len(lines), line.partition(";")[0].strip(), source))
    counter = 0

    def relative(found: re.Match[str]) -> str:
        if (name := found[1] or found[3]) not in labels:
            raise UnknownInstruction(f"the symbol {name}")
        distance, part = (labels[name] - counter) % (1 << 64), found[2] or found[4] or "64"
        return str(
            distance
            if part == "64"
            else distance >> 32
            if part in ("32@hi", ">>32")
            else distance & 0xFFFFFFFF
        )

    for n, (address, text, _) in enumerate(lines):
        if _BRANCH.match(text):
            text = f"{text.split()[0]} {labels[text.split()[1]]}"
        elif _USES_PC.match(text):
            text, counter = f"{text}, {address + 1}", address + 1
        elif "@" in text or ".Lpost" in text:
            text = _RELATIVE.sub(relative, text)
        lines[n] = lines[n]._replace(text=text)
    start = labels[entry.name] - first
    return _plain(lines[start:] + lines[:start])


def _plain(lines: Iterable[Line]) -> list[Line]:
    """Spells out what the compiler sets for the instructions that follow: registers' high bits, and indexing."""
    result, indexed = [], ""
    for line in lines:
        text = _HIGH_REGISTER.sub(r"\1", line.text) if "/*" in line.text else line.text
        if found := re.fullmatch(r"s_set_gpr_idx_on (\w+), gpr_idx\((SRC0|DST)\)", text):
            text, indexed = f"s_mov_b32 m0, {found[1]}", "v_movreld" if found[2] == "DST" else "v_movrels"
        elif text == "s_set_gpr_idx_off":
            indexed = ""
        elif indexed and text.startswith("v_"):
            text = text.replace("v_mov", indexed) if text.startswith("v_mov_b32") else f"{text} indexed"
        result.append(line._replace(text=text))
    return result
