"""Named input tensors, from files of any form."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.base.checks import unknown
from lpemu.files.forms import FORM_OF_SUFFIX, choose, form_of, list_tensors, reading
from lpemu.files.headerless import read_raw, read_text
from lpemu.files.outputs import check_order, from_codes, from_text
from lpemu.files.stored import PathLike, Stored, claimed_shape, regular_file
from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.packing import unpack
from lpemu.formats.record import E4M3FN, FP32, Format, FormatLike, get_format
from lpemu.native.float_mode import ieee_mode

INTEGER_TYPES = ("int8", "uint8")
_DETAILS = ("format", "shape", "pitch", "tensor")
_SOURCE = re.compile(r"(?:(\w+)=)?(.+?)((?:,\s*\w+=[^,]*)*)", re.DOTALL)
_MOST_NAMES_SHOWN = 12
_USUAL_SPELLINGS = {"query": "q", "key": "k", "value": "v", "sinks": "sink"}


class Source(NamedTuple):
    """A file or folder of inputs, or with a `name` the file of one input."""

    path: Path
    name: str | None = None
    format: Format | None = None
    shape: tuple[int, ...] | None = None
    pitch: int | None = None
    tensor: str | None = None
    # "int8" or "uint8", where its bytes are numbers and not codes.
    integers: str | None = None

    def files(self) -> list[Path]:
        """The file, or those in the folder that could hold a tensor."""
        if self.name is not None or not self.path.is_dir():
            return [self.path]
        return [path for path in sorted(self.path.iterdir()) if path.suffix.lower() in FORM_OF_SUFFIX]


def parse_source(source: PathLike, folder: Path = Path()) -> Source:
    """`[NAME=]FILE[,format=F][,shape=AxBxC][,pitch=BYTES][,tensor=T]`, with FILE relative to `folder`."""
    text = os.fspath(source)
    match = _SOURCE.fullmatch(text)
    if not match or os.path.exists(folder / text):
        return Source(folder / text)
    details = dict(detail.strip().split("=", 1) for detail in match[3].split(",")[1:])
    for key, value in details.items():
        if key not in _DETAILS:
            raise unknown(f"detail of the input {text!r}:", key, _DETAILS)
        if key in ("shape", "pitch") and not re.fullmatch(r"\d+(x\d+)*" if key == "shape" else r"\d+", value):
            raise ValueError(
                f"the input {text!r} has {key}={value}; write it like shape=2x4x128x64 or pitch=256"
            )
    shape = [int(size) for size in details["shape"].split("x")] if "shape" in details else None
    integers = details.pop("format") if details.get("format") in INTEGER_TYPES else None
    return Source(
        folder / os.path.expanduser(match[2]),
        match[1],
        get_format(details["format"]) if "format" in details else None,
        None if shape is None else claimed_shape(shape, f"the input {text!r}"),
        int(details["pitch"]) if "pitch" in details else None,
        details.get("tensor"),
        integers,
    )


@ieee_mode
def read_inputs(
    sources: PathLike | Iterable[PathLike | Source],
    names: Iterable[str],
    *,
    required: Iterable[str] = (),
    format: FormatLike | Mapping[str, FormatLike | None] | None = None,
) -> dict[str, Any]:
    """The tensors called `names` that the sources hold, in whatever case; others are noted and left unread.

    A source is a file of named tensors, a file named after its one tensor, a folder of such files, or the text
    that `parse_source` takes. `format` is that of bare codes: one for every tensor, or one for each name.
    """
    spellings = {name.lower(): name for name in names}
    spellings |= {other: name for other, name in _USUAL_SPELLINGS.items() if name in spellings}
    usual = format if format is None or isinstance(format, Mapping) else get_format(format)
    formats = usual if isinstance(usual, Mapping) else dict.fromkeys(spellings.values(), usual)
    found: dict[str, Array] = {}
    unused: list[str] = []
    for source in _files([sources] if isinstance(sources, str | os.PathLike) else sources, spellings):
        with reading(regular_file(source.path)):
            for label, stored in _tensors(source, spellings).items():
                name = spellings.get(label.lower())
                if name is None:
                    unused.append(label)
                elif name in found:
                    raise ValueError(f"{name} is given twice")
                else:
                    found[name] = _read(name, stored, source, formats.get(name))
    others = ", ".join(unused[:_MOST_NAMES_SHOWN])
    for name in required:
        if name not in found:
            raise ValueError(
                f"the inputs have no tensor {name!r}, only {', '.join(filter(None, [*found, others])) or 'none'}; "
                f"name its file as {name}=FILE, or {name}=FILE,tensor=NAME"
            )
    if unused:
        progress.note(
            f"inputs not used: {others} (known names: {', '.join(dict.fromkeys(spellings.values()))})"
        )
    return found


def _files(sources: Iterable[PathLike | Source], spellings: Mapping[str, str]) -> Iterable[Source]:
    for given in sources:
        source = given if isinstance(given, Source) else parse_source(given)
        if source.name is not None and source.name.lower() not in spellings:
            raise unknown("input", source.name, dict.fromkeys(spellings.values()))
        for path in source.files():
            if path == source.path or path.stem.lower() in spellings:
                yield source._replace(path=path)


def _tensors(source: Source, spellings: Mapping[str, str]) -> Mapping[str, Stored | None]:
    """What a source offers, by name. Raw bytes and text have no header, and so no `Stored`."""
    tensors = list_tensors(source.path)
    if tensors is None:
        return {source.name or source.path.stem: None}
    if source.name is not None:
        return {source.name: choose(tensors, source.tensor, (source.name.lower(),))}
    if len(tensors) == 1 and source.path.stem.lower() in spellings:
        return {source.path.stem: choose(tensors, None, ())}
    return tensors


def _read_bytes(name: str, stored: Stored | None, source: Source) -> Array:
    if stored is not None and ((array := stored.read()).itemsize > 1 or array.dtype.kind not in "iu"):
        raise ValueError(f"{name} holds {array.dtype}, not integers of 8 bits")
    # Every byte is a code of this format.
    return _read(name, stored, source._replace(format=E4M3FN, integers=None), None)


def _read(name: str, stored: Stored | None, source: Source, usual_format: FormatLike | None) -> Array:
    if integers := source.integers or (
        usual_format in INTEGER_TYPES and not source.format and str(usual_format)
    ):
        return codes_of(_read_bytes(name, stored, source)).view(integers)
    format = source.format or (None if usual_format is None else get_format(usual_format))
    is_text = stored is None and form_of(source.path) == "text"
    if source.pitch is not None and (stored is not None or is_text):
        raise ValueError("a pitch applies to raw bytes alone")
    if stored is not None:
        check_order(stored.shape, source.shape or stored.shape)
        array = stored.read().reshape(source.shape or stored.shape)
    elif source.shape is None or (format is None and not is_text):
        raise ValueError(
            f"it does not say its shape or format; write {name}=FILE,format=bf16,shape=2x4x128x64"
        )
    elif is_text:
        values = read_text(source.path, source.shape)
        return from_text(values, format or FP32).values
    else:
        assert format is not None
        array = read_raw(source.path, source.shape, format, source.pitch, big_endian=False)
    if array.dtype.kind not in "iu":
        relabelled = source.format is not None and array.itemsize == source.format.code_bytes and source.name
        return from_codes(codes_of(array), source.format) if relabelled and source.format else array
    if format is not None and format.bits == 4 and array.dtype == np.uint8 and array.max(initial=0) > 15:
        return from_codes(unpack(array, format), format)
    if format is not None and array.itemsize == format.code_bytes:
        return from_codes(codes_of(array), format)
    if array.dtype in (np.uint8, np.int8, np.uint16, np.int16):
        choices = (
            "e4m3fn and e4m3fnuz, which differ by a factor of 2," if array.itemsize == 1 else "fp16 and bf16"
        )
        example = "e4m3fn, or format=int8 for integers" if array.itemsize == 1 else "bf16"
        raise ValueError(
            f"{name} holds bare {8 * array.itemsize}-bit codes, in which {choices} look alike; "
            f"give their format as an option, or as in {name}=FILE,tensor={name},format={example}"
        )
    return array
