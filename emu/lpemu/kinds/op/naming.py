"""The names of an operation's outputs."""

from collections.abc import Mapping
from typing import Any


def named(returned: Any, name: str = "") -> dict[str, Any]:
    """One tensor is "out", and several are "out0", "out1" and so on. Keys are names. None is left out."""
    if isinstance(returned, Mapping):
        parts = {str(key): x for key, x in returned.items()}
    elif isinstance(returned, tuple | list):
        numbered = [f"{n}" if name else f"out{n}" for n in range(len(returned))]
        parts = dict(zip(numbered, returned, strict=True))
    else:
        return {} if returned is None else {name or "out": returned}
    return {
        full: x
        for key, part in parts.items()
        for full, x in named(part, f"{name}.{key}" if name else key).items()
    }
