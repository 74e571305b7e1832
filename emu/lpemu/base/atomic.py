"""Writes that leave either the whole new file or the old one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a hidden `.part` file that takes the place of `path` once the block ends without an error."""
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():
        raise ValueError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    if not destination.parent.is_dir():
        raise ValueError(f"cannot write {os.fspath(path)}: the folder {destination.parent} does not exist")
    partial = destination.with_name(f".{destination.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
