"""Writes that leave either the whole new file or the old one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block ends without an error.

    Where the file system allows, it has no name until it is whole, so that a killed process leaves nothing.
    """
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():
        raise ValueError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    if not destination.parent.is_dir():
        raise ValueError(f"cannot write {os.fspath(path)}: the folder {destination.parent} does not exist")
    partial = destination.with_name(f".{destination.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        nameless = os.open(destination.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        nameless = None
    try:
        with partial.open("xb") if nameless is None else open(nameless, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if nameless is not None:
                # Only with a descriptor for a folder does Python ask the system to follow the link.
                os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless)
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
