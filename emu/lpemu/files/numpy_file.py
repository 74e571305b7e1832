"""`.npy` and `.npz` files, including those that numpy wrote for ml_dtypes arrays and cannot read back."""

import ast
import functools
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from lpemu.files.stored import Stored, claimed_shape
from lpemu.formats.arrays import Array, dtype_of
from lpemu.formats.record import BF16, E5M2

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000
_NUMBER_TYPE = re.compile(r"([<>|=]?)(f[1248]|[iu][1248]|b1|V[12])")
# np.save writes bf16 as V2, e5m2 as f1, and every other 8-bit or narrower type as V1.
_LOST_TYPES: dict[str, np.dtype[Any]] = {"V2": dtype_of(BF16), "f1": dtype_of(E5M2), "V1": np.dtype(np.uint8)}


def list_npy(path: Path) -> dict[str, Stored]:
    with path.open("rb") as stream:
        return {
            path.stem: _stored(lambda: path.open("rb"), path.stat().st_size, "its array", _header(stream))
        }


def list_npz(path: Path) -> dict[str, Stored]:
    @contextmanager
    def opened(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
            yield stream

    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        headers = {}
        for member in members:
            with archive.open(member) as stream:
                headers[member] = _header(stream)
    return {
        member.filename.removesuffix(".npy"): _stored(
            functools.partial(opened, member.filename), member.file_size, member.filename, header
        )
        for member, header in headers.items()
    }


def _header(stream: IO[bytes]) -> dict[str, Any]:
    start = stream.read(len(MAGIC) + 2)
    if len(start) < len(MAGIC) + 2 or not start.startswith(MAGIC):
        raise ValueError("it does not start like a .npy file; raw bytes belong in a .bin file")
    length = int.from_bytes(stream.read(2 if start[-2] == 1 else 4), "little")
    try:
        header = ast.literal_eval(stream.read(min(length, _LONGEST_HEADER)).decode("latin-1"))
        return {key: header[key] for key in ("descr", "fortran_order", "shape")} | {"offset": stream.tell()}
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError):
        raise ValueError("its .npy header is damaged") from None


def _stored(
    opened: Callable[[], AbstractContextManager[IO[bytes]]],
    size: int,
    what: str,
    header: dict[str, Any],
) -> Stored:
    shape, described = claimed_shape(header["shape"], what), str(header["descr"])

    def read() -> Array:
        match = _NUMBER_TYPE.fullmatch(described)
        if not match:
            held = (
                "pickled objects, which are never loaded"
                if described == "|O"
                else f"the dtype {described[:80]}"
            )
            raise ValueError(f"{what} holds {held}; save a plain array of real numbers")
        dtype = _LOST_TYPES[match[2]] if match[2] in _LOST_TYPES else np.dtype(match[2])
        claimed, present = math.prod(shape) * dtype.itemsize, size - header["offset"]
        if claimed != present:
            cause = "it is cut short" if present < claimed else "more was written after it"
            raise ValueError(
                f"{what} of shape {list(shape)} needs {claimed} bytes, but has {present}: {cause}"
            )
        with opened() as stream:
            stream.seek(header["offset"])
            codes = np.frombuffer(stream.read(claimed), f"{match[1]}u{dtype.itemsize}")
        order: Any = "F" if header["fortran_order"] else "C"
        return codes.reshape(shape, order=order).astype(f"=u{dtype.itemsize}", order="C").view(dtype)

    return Stored(shape, read)
