"""The safetensors container. The library's numpy interface reads no fp8 or fp4, and orders metadata at random."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lpemu.files.stored import Stored, claimed_shape
from lpemu.formats.arrays import Array, codes_of, dtype_of
from lpemu.formats.packing import pack, unpack
from lpemu.formats.record import BF16, E2M1, E2M3, E3M2, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, FP16, FP32

FORMAT_OF_TAG = {
    "F4": E2M1,
    "F6_E2M3": E2M3,
    "F6_E3M2": E3M2,
    "F8_E4M3": E4M3FN,
    "F8_E4M3FNUZ": E4M3FNUZ,
    "F8_E5M2": E5M2,
    "F8_E5M2FNUZ": E5M2FNUZ,
    "F8_E8M0": E8M0,
    "F16": FP16,
    "BF16": BF16,
    "F32": FP32,
}
_DTYPE_OF_TAG: dict[str, np.dtype[Any]] = {
    **{tag: dtype_of(format) for tag, format in FORMAT_OF_TAG.items()},
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)},
    "F64": np.dtype(np.float64),
    "BOOL": np.dtype(bool),
}
_TAG_OF_DTYPE = {dtype: tag for tag, dtype in _DTYPE_OF_TAG.items()}

_LENGTH_BYTES = 8
# The format's own limit.
_LONGEST_HEADER = 100_000_000


class Entry(NamedTuple):
    tag: str
    shape: tuple[int, ...]
    # Offsets from the start of the file.
    start: int
    stop: int


class Header(NamedTuple):
    metadata: dict[str, str]
    entries: dict[str, Entry]


def tag_for(array: Array) -> str:
    """The array's own tag, or that of its codes where torch could not load it: fp6, ue5m3, odd rows of fp4."""
    tag = _TAG_OF_DTYPE.get(array.dtype, "U8")
    return "U8" if tag.startswith("F6_") or (tag == "F4" and (array.shape or (1,))[-1] % 2) else tag


def payload(array: Array) -> Array:
    """The bytes that stand for an array under `tag_for`."""
    codes = np.ascontiguousarray(codes_of(array)).reshape(-1)
    return pack(codes, E2M1) if tag_for(array) == "F4" else codes.view(np.uint8)


def serialize(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> tuple[bytes, list[Array]]:
    """A file's header and the parts that follow it. Metadata keeps its order; wide types go first, to stay aligned."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    parts, start = [], 0
    for name, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        parts.append(payload(array))
        header[name] = {
            "dtype": tag_for(array),
            "shape": array.shape,
            "data_offsets": [start, start + parts[-1].size],
        }
        start += parts[-1].size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, parts


def read_header(path: Path) -> Header:
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER or stream.peek(1)[:1] != b"{":
            raise ValueError("it does not start like a safetensors file")
        if _LENGTH_BYTES + length > size:
            raise ValueError(
                f"it is cut short: its header alone takes {length} bytes, and the file has {size}"
            )
        text = stream.read(length)
    try:
        header = json.loads(text)
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        claims: dict[str, Any] = {
            name: (str(x["dtype"]), x["shape"], *map(int, x["data_offsets"])) for name, x in header.items()
        }
        entries = {name: Entry(*claim) for name, claim in claims.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise ValueError("its safetensors header is damaged") from None
    return Header(
        metadata,
        {name: _checked(name, entry, _LENGTH_BYTES + length, size) for name, entry in entries.items()},
    )


def _checked(name: str, entry: Entry, origin: int, size: int) -> Entry:
    tag, shape, start, stop = (
        entry.tag,
        claimed_shape(entry.shape, f"tensor {name!r}"),
        entry.start,
        entry.stop,
    )
    if tag in _DTYPE_OF_TAG:
        bits = FORMAT_OF_TAG[tag].bits if tag in FORMAT_OF_TAG else 8 * _DTYPE_OF_TAG[tag].itemsize
        if start < 0 or stop - start != -(-math.prod(shape) * bits // 8):
            raise ValueError(f"tensor {name!r} claims {tag} {list(shape)}, but has {stop - start} bytes")
    if origin + stop > size:
        raise ValueError(
            f"it is cut short: tensor {name!r} ends at byte {origin + stop}, and the file has {size}"
        )
    return Entry(tag, shape, origin + start, origin + stop)


def from_payload(data: Array, entry: Entry) -> Array:
    if entry.tag not in _DTYPE_OF_TAG:
        raise ValueError(f"the dtype {entry.tag!r} is not one of {', '.join(_DTYPE_OF_TAG)}")
    format = FORMAT_OF_TAG.get(entry.tag)
    if format is not None and format.bits < 8:
        data = unpack(data, format, count=math.prod(entry.shape))
    return np.require(data.view(_DTYPE_OF_TAG[entry.tag]), requirements="A").reshape(entry.shape)


def list_safetensors(path: Path) -> dict[str, Stored]:
    def stored(entry: Entry) -> Stored:
        count = entry.stop - entry.start
        return Stored(
            entry.shape, lambda: from_payload(np.fromfile(path, np.uint8, count, offset=entry.start), entry)
        )

    return {name: stored(entry) for name, entry in read_header(path).entries.items()}
