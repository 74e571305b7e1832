"""Machine code on disk, keyed on the CPU, the compiler and all of the source, so that it cannot go stale."""

import contextlib
import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from lpemu.base.atomic import replacing
from lpemu.native.cpu import cpu_description

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if folder := os.environ.get("LPEMU_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lpemu"


@functools.cache
def _toolchain_digest() -> bytes:
    """The CPU, the compiler's version and the package's source. Importing numba to ask it would take 0.3 s."""
    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    digest = hashlib.sha256(cpu_description().encode())
    for path in (Path(numba.origin).with_name("_version.py"), *sorted(_PACKAGE.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.digest()


def cache_key(module: str, label: str) -> str:
    return hashlib.sha256(_toolchain_digest() + f"{module}\0{label}".encode()).hexdigest()[:32]


def read_cached(key: str) -> bytes | None:
    """What was stored under `key`, or None if it is missing or damaged."""
    try:
        stored = (cache_folder() / "cpu" / key).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None


def write_cached(key: str, content: bytes) -> None:
    """Store `content` if the cache is writable. Without a cache, each process compiles for itself."""
    with contextlib.suppress(OSError):
        (cache_folder() / "cpu").mkdir(parents=True, exist_ok=True)
        with replacing(cache_folder() / "cpu" / key) as stream:
            stream.write(hashlib.sha256(content).digest() + content)
