"""Raw bytes and text dumps, which say nothing of their shape or format."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array
from lpemu.formats.packing import packed_size, unpack
from lpemu.formats.record import Format

# Digits that always tell two float32 values apart, and those that C++ streams print by default.
FULL_DIGITS, USUAL_DIGITS = 9, 6
_MOST_BYTES_PER_NUMBER = 200
_SEPARATORS = str.maketrans(',;"', "   ")
_VALUES_SAMPLED_FOR_DIGITS = 4096


def read_raw(
    path: Path, shape: tuple[int, ...], format: Format, pitch: int | None, big_endian: bool
) -> Array:
    """Codes, row after row. fp4 and fp6 may be packed or one to a byte; with a `pitch` they are packed."""
    size, rows, columns = path.stat().st_size, math.prod(shape[:-1]), math.prod(shape[-1:])
    row_bytes, narrow = columns * format.code_bytes, format.bits < 8 and format.signed
    packed = narrow and (pitch is not None or size != rows * row_bytes)
    row_bytes = packed_size(columns, format) if packed else row_bytes
    step = row_bytes if pitch is None else whole_number("the pitch in bytes", pitch, row_bytes, 2**40)
    # The last row's padding may be left off.
    if size not in (rows * step, (rows - 1) * step + row_bytes):
        spacing = "" if pitch is None else f" at a pitch of {pitch}"
        raise ValueError(
            f"it has {size} bytes, but {list(shape)} of {format}{spacing} takes {rows * step}: "
            + _why_size_differs(size, rows, columns, step)
        )
    data = np.ndarray((rows, row_bytes), np.uint8, np.fromfile(path, np.uint8), strides=(step, 1))
    if packed:
        return unpack(data, format, count=columns).reshape(shape)
    codes = np.ascontiguousarray(data).view(f"{'>' if big_endian else '<'}u{format.code_bytes}")
    return codes.astype(f"=u{format.code_bytes}", copy=False).reshape(shape)


def _why_size_differs(size: int, rows: int, columns: int, step: int) -> str:
    causes = []
    for width, names in {1: "an fp8 format", 2: "fp16 or bf16", 4: "fp32"}.items():
        if size == rows * columns * width:
            causes.append(f"if it holds {names}, give that format")
    if size > rows * step and size % rows == 0:
        causes.append(f"if its rows are padded, give the pitch {size // rows}")
    return (
        "; ".join(causes) or ("it is cut short, or" if size < rows * step else "it is") + " of another case"
    )


def read_text(path: Path, shape: tuple[int, ...]) -> Array:
    """float64 values in storage order, apart by white space or commas, as CK's and numpy's `savetxt` write them."""
    count = math.prod(shape)
    if path.stat().st_size > (count + 100) * _MOST_BYTES_PER_NUMBER:
        raise ValueError(
            f"it has {path.stat().st_size} bytes, far too many for the {count} numbers of {list(shape)}"
        )
    try:
        with path.open(encoding="utf-8-sig") as lines:
            values = np.fromiter(_numbers(lines), np.float64)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as that, or name a file of raw bytes .bin") from None
    if values.size != count:
        hint = "; commas part numbers, so the decimal mark must be a point" if values.size > count else ""
        raise ValueError(f"it lists {values.size} numbers, but {list(shape)} has {count}{hint}")
    return values.reshape(shape)


def _numbers(lines: Iterable[str]) -> Iterator[float]:
    for number, line in enumerate(lines, 1):
        for word in line.partition("#")[0].translate(_SEPARATORS).split():
            try:
                yield float(word)
            except ValueError:
                raise ValueError(
                    f"line {number} has {word[:40]!r}, which is not a number; "
                    "write numbers such as -1.5e-3 with spaces or commas between them, and start other lines with #"
                ) from None


def printed_digits(values: Array) -> int:
    """The significant digits of a dump that gave these values, taken as no fewer than six."""
    return next((n for n in range(USUAL_DIGITS, FULL_DIGITS) if printed_as(values, f".{n}g")), FULL_DIGITS)


def printed_as(values: Array, pattern: str) -> bool:
    """Whether a sample of the values loses nothing when printed like this."""
    finite = values[np.isfinite(values) & (values != 0)]
    sample = finite[:: max(1, finite.size // _VALUES_SAMPLED_FOR_DIGITS)].tolist()
    return all(float(format(x, pattern)) == x for x in sample)


def half_last_digit(values: Array, digits: int) -> Array:
    """How far the true values may lie from those printed."""
    decades = np.array([float(f"1e{n}") for n in range(-60, 61)])
    below = decades[np.maximum(np.searchsorted(decades, np.abs(values), "right") - 1, 0)]
    return np.where(np.isfinite(values) & (values != 0), below * (0.5000001 / 10 ** (digits - 1)), 0)
