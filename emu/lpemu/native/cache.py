"""Machine code on disk, keyed on every source file that went into it, so that it cannot go stale."""

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path

from lpemu.base.atomic import replacing
from lpemu.native.cpu import cpu_description

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (lpemu[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if folder := os.environ.get("LPEMU_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lpemu"


@functools.cache
def _source_path(module: str) -> str | None:
    path = os.path.join(_SOURCE_ROOT, *module.split(".")) + ".py"
    return path if os.path.isfile(path) else None


@functools.cache
def _source(module: str) -> tuple[str, tuple[str, ...]]:
    """The text of a module, and the package's modules that it imports."""
    text = Path(_source_path(module) or module).read_text(encoding="utf-8")
    named = [
        candidate
        for origin, names in _IMPORT.findall(text)
        for candidate in (origin, *(f"{origin}.{name}" for name in re.findall(r"\b[a-z_0-9]+\b", names)))
    ]
    return text, tuple(name for name in named if _source_path(name))


def cache_key(module: str, label: str) -> str:
    reached, pending = set(), [module, "lpemu.native.compiler"]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += _source(name)[1]
    parts = [module, label, cpu_description(), *(_source(name)[0] for name in sorted(reached))]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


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
