"""A tensor in a user's file, known by its header until someone asks for its values."""

import math
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from lpemu.formats.arrays import Array

PathLike: TypeAlias = str | os.PathLike[str]

MOST_ELEMENTS = 1 << 32
_MOST_AXES = 16


class Stored(NamedTuple):
    shape: tuple[int, ...]
    # Gives floats of a named type, or integers where the file has only codes or has lost their type.
    read: Callable[[], Array]


def regular_file(path: PathLike) -> Path:
    """The path of a file that has something in it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, not {type(path).__name__}")
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(
            f"{path} is {'a folder' if stat.S_ISDIR(status.st_mode) else 'a pipe or device'}, not a file"
        )
    if status.st_size == 0:
        raise ValueError(f"{path} is empty")
    return Path(path)


def claimed_shape(shape: object, what: str) -> tuple[int, ...]:
    """A shape from a header, refused at once if it is absurd."""
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"{what} has the shape {str(shape)[:80]}, which is not a list of sizes")
    if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ValueError(f"{what} claims the shape {str(list(shape))[:80]}; at most 2^32 elements are read")
    return tuple(shape)


def check_destination(path: Path | None, *inputs: Path | None) -> None:
    """Refuses, before any work, a file that cannot be written or that would take the place of an input."""
    if path is None:
        return
    if not path.absolute().parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and any(other and other.exists() and os.path.samefile(path, other) for other in inputs):
        raise ValueError(f"cannot write {path}: it is one of the inputs")
