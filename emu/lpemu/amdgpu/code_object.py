"""Reads a code object: its loaded image, its functions, and each kernel's descriptor and metadata."""

import io
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import NoteSection, SymbolTableSection

from lpemu.amdgpu.archs import ARCHS, Arch
from lpemu.formats.arrays import Array

# Where kernels see the image. Like those of the arguments, it is an address that no allocator of the host gives out.
IMAGE_BASE = 0xF00_0000_0000
MOST_BYTES = 1 << 30
_BUNDLE, _COMPRESSED_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_METADATA_NOTE, _ABSOLUTE_64, _RELATIVE_64 = 32, 3, 13


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int
    # LLVM's: "global_buffer", "by_value", "hidden_block_count_x" and so on.
    kind: str


class Descriptor(NamedTuple):
    """The fields of LLVM's kernel descriptor, as in its AMDGPUUsage."""

    lds_bytes: int
    scratch_bytes: int
    argument_bytes: int
    entry_offset: int
    resources_1: int
    resources_2: int
    properties: int
    preload: int


class Entry(NamedTuple):
    name: str
    address: int
    descriptor: Descriptor
    parameters: tuple[Parameter, ...]
    most_threads: int


@dataclass(frozen=True, eq=False)
class CodeObject:
    content: bytes
    arch: Arch
    image: Array
    entries: dict[str, Entry]
    symbols: dict[str, int]
    # The end of each function, by its address.
    functions: dict[int, int]


def _unbundled(content: bytes, arch: str | None) -> bytes:
    """What `hipcc --genco` writes holds a code object for each target."""
    if content.startswith(_COMPRESSED_BUNDLE):
        raise ValueError("it is a compressed bundle; build it with --no-offload-compress")
    if not content.startswith(_BUNDLE):
        return content
    place, found = len(_BUNDLE) + 8, {}
    for _ in range(struct.unpack_from("<Q", content, len(_BUNDLE))[0]):
        offset, size, length = struct.unpack_from("<3Q", content, place)
        triple, place = content[place + 24 : place + 24 + length].decode(), place + 24 + length
        found[triple.split(":")[0].rpartition("-")[2]] = content[offset : offset + size]
    usable = [name for name in found if name in ARCHS and arch in (None, name)]
    if len(usable) != 1:
        held = ", ".join(name for name in found if name.startswith("gfx")) or "no AMD GPU"
        raise ValueError(f"it is a bundle for {held}; arch= must choose one of {', '.join(ARCHS)} from it")
    return found[usable[0]]


def _image(elf: Any, content: bytes) -> Array:
    segments = [x.header for x in elf.iter_segments("PT_LOAD")]
    size = max((x.p_vaddr + x.p_memsz for x in segments), default=0)
    if not 0 < size <= MOST_BYTES:
        raise ValueError(
            "it is not linked" if not size else f"it takes over {MOST_BYTES >> 30} GiB when loaded"
        )
    image = np.zeros(size, np.uint8)
    for x in segments:
        image[x.p_vaddr : x.p_vaddr + x.p_filesz] = np.frombuffer(content, np.uint8, x.p_filesz, x.p_offset)
    for section in (x for x in elf.iter_sections() if isinstance(x, RelocationSection) and x["sh_addr"]):
        for change in section.iter_relocations():
            symbol = elf.get_section(section["sh_link"]).get_symbol(change["r_info_sym"])
            if change["r_info_type"] not in (_ABSOLUTE_64, _RELATIVE_64) or (
                symbol.name and not symbol["st_value"]
            ):
                raise ValueError(f"it needs {symbol.name or 'a relocation'} from a loader")
            struct.pack_into(
                "<Q", image.data, change["r_offset"], IMAGE_BASE + symbol["st_value"] + change["r_addend"]
            )
    return image


def _entry(metadata: dict[str, Any], symbols: dict[str, int], image: Array) -> Entry:
    place = symbols[metadata[".symbol"]]
    descriptor = Descriptor(*struct.unpack_from("<3I4xq24x2I2H", image.data, place))
    descriptor = descriptor._replace(argument_bytes=metadata[".kernarg_segment_size"])
    parameters = tuple(
        Parameter(str(x.get(".name", "")), int(x[".offset"]), int(x[".size"]), str(x[".value_kind"]))
        for x in metadata.get(".args", ())
    )
    most_threads = int(metadata[".max_flat_workgroup_size"])
    return Entry(metadata[".name"], place + descriptor.entry_offset, descriptor, parameters, most_threads)


def _read(content: bytes, wanted: str | None) -> CodeObject:
    content = _unbundled(content, wanted)
    if not content.startswith(b"\x7fELF"):
        raise ValueError("it is not an ELF file")
    elf: Any = ELFFile(io.BytesIO(content))
    if elf["e_machine"] != "EM_AMDGPU":
        raise ValueError(f"it is for {elf.get_machine_arch()}, not for an AMD GPU")
    arch = next((x for x in ARCHS.values() if x.machine == elf["e_flags"] & 0xFF), None)
    if elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] > len(content):
        raise ValueError("it is cut short")
    sections = list(elf.iter_sections())
    notes = [x for section in sections if isinstance(section, NoteSection) for x in section.iter_notes()]
    documents = [
        msgpack.unpackb(x["n_descdata"])
        for x in notes
        if x["n_type"] in (_METADATA_NOTE, "NT_AMDGPU_METADATA")
    ]
    if arch is None or wanted not in (None, arch.name):
        target = (
            next((x.get("amdhsa.target", "").rpartition("--")[2] for x in documents), "") or "another GPU"
        )
        raise ValueError(f"it is for {target}, not for {wanted or ', '.join(ARCHS)}")
    table = [
        x for section in sections if isinstance(section, SymbolTableSection) for x in section.iter_symbols()
    ]
    symbols, image = {x.name: x["st_value"] for x in table}, _image(elf, content)
    entries = [_entry(x, symbols, image) for document in documents for x in document["amdhsa.kernels"]]
    if not entries:
        raise ValueError("it holds no kernel")
    # Hand-written functions state no size.
    sizes = {x.address: 0 for x in entries} | {
        x["st_value"]: x["st_size"] for x in table if x["st_info"]["type"] == "STT_FUNC"
    }
    text = elf.get_section_by_name(".text")
    starts = sorted(sizes)
    ends = [*starts[1:], text["sh_addr"] + text["sh_size"]]
    functions = {
        start: start + sizes[start] if sizes[start] else end for start, end in zip(starts, ends, strict=True)
    }
    return CodeObject(content, arch, image, {x.name: x for x in entries}, symbols, functions)


def read_code_object(content: bytes, what: str, arch: str | None = None) -> CodeObject:
    try:
        return _read(content, arch)
    except (
        ELFError,
        struct.error,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        AssertionError,
        ValueError,
    ) as error:
        reason = error if type(error) is ValueError else "it is cut short or damaged"
        raise ValueError(f"cannot load {what} as a code object: {reason}") from None
