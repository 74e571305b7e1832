"""Imports that wait until they are needed, so that a command pays only for what it uses."""

import functools
import importlib

# logging takes its own lock before a fork. Registered first, that comes after ours, whose holder may need it.
import logging  # noqa: F401
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# Held while anything is imported or compiled on first use. A fork waits for it, as the child could not finish that.
first_use = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=first_use.acquire, after_in_parent=first_use.release, after_in_child=first_use.release
    )

_EXPORT = re.compile(r"^from (\S+) import \(?\s*(\w+) as \2\b", re.MULTILINE)


def on_first_use(load: Callable[[], T]) -> Callable[[], T]:
    """For a function that imports something and gives it."""

    @functools.cache
    def loaded() -> T:
        with first_use:
            return load()

    return loaded


def export_stub(package: str) -> None:
    """Give a package the names that its `__init__.pyi` lists for type checkers, each imported on first use."""
    space = vars(sys.modules[package])
    stub = Path(space["__file__"]).with_suffix(".pyi").read_text(encoding="utf-8")
    origins = {name: module for module, name in _EXPORT.findall(stub)}

    def find(name: str) -> Any:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with first_use:
            if origins[name] == package:
                return importlib.import_module(f"{package}.{name}")
            return space.setdefault(name, getattr(__import__(origins[name], fromlist=[name]), name))

    public = sorted(name for name, module in origins.items() if module != package)
    space.update(__getattr__=find, __all__=public, __dir__=lambda: sorted({*space, *origins}))
