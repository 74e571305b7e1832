"""Tells a file's form, and lists the tensors of the forms that have headers."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lpemu.base.checks import unknown
from lpemu.files.numpy_file import MAGIC, list_npy, list_npz
from lpemu.files.safetensors_file import list_safetensors
from lpemu.files.stored import Stored
from lpemu.files.torch_file import list_torch

FORM_OF_SUFFIX = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "raw",
    ".raw": "raw",
    ".txt": "text",
    ".csv": "text",
}
_LISTERS = {"npy": list_npy, "npz": list_npz, "safetensors": list_safetensors, "torch": list_torch}
_MOST_NAMES_SHOWN = 12


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name on whatever is wrong with it."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{path}: the archive is cut short, damaged or locked ({error})") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def form_of(path: Path) -> str:
    """A signature decides before the name does, as torch and numpy are often told to write `.bin`."""
    with path.open("rb") as stream:
        start = stream.read(24)
    if start.startswith(MAGIC):
        return "npy"
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            return "torch" if any(name.endswith("/data.pkl") for name in archive.namelist()) else "npz"
    if start[4:10] == b'\0\0\0\0{"' and 0 < int.from_bytes(start[:4], "little") < path.stat().st_size:
        return "safetensors"
    if start == b"version https://git-lfs.":
        raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    return FORM_OF_SUFFIX.get(path.suffix.lower(), "raw")


def list_tensors(path: Path) -> dict[str, Stored] | None:
    """None for raw bytes and text."""
    lister = _LISTERS.get(form_of(path))
    return None if lister is None else lister(path)


def named_like(tensors: Iterable[str], names: Iterable[str]) -> list[str]:
    wanted = set(names)
    return [name for name in tensors if name.lower() in wanted]


def choose(tensors: Mapping[str, Stored], chosen: str | None, usual_names: tuple[str, ...]) -> Stored:
    """The tensor that the user chose, or the file's only one, or the one with a usual name."""
    if not tensors:
        raise ValueError("it holds no tensor")
    shown = list(tensors)[:_MOST_NAMES_SHOWN]
    if chosen is not None:
        if chosen not in tensors:
            raise unknown("tensor", chosen, shown)
        return tensors[chosen]
    candidates = shown if len(tensors) == 1 else named_like(tensors, usual_names)
    if len(candidates) != 1:
        raise ValueError(
            f"it holds {len(tensors)} tensors ({', '.join(shown)}); say which, or name it {usual_names[0]!r}"
        )
    return tensors[candidates[0]]
