"""The kinds of problem by name. Each folder is imported when its kind is first asked for."""

import functools
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lpemu.base.checks import look_up
from lpemu.base.exports import first_use

if TYPE_CHECKING:
    from lpemu.core.kind import Kind

KINDS = {
    "attention": "lpemu.kinds.attention",
    "attention-backward": "lpemu.kinds.attention.backward",
    "gemm": "lpemu.kinds.gemm",
    "rope": "lpemu.kinds.rope",
    "quantize": "lpemu.kinds.quantize",
    "tile": "lpemu.kinds.transfer",
    "op": "lpemu.kinds.op",
}


def get_kind(name: str) -> "Kind[Any, Any]":
    return _imported(look_up("kind of problem", name, KINDS))


@functools.cache
def _imported(folder: str) -> "Kind[Any, Any]":
    with first_use:
        kind: Kind[Any, Any] = importlib.import_module(f"{folder}.kind").KIND
    return kind


def every_kind() -> Iterator["Kind[Any, Any]"]:
    return map(get_kind, KINDS)


def kind_of(problem: object) -> "Kind[Any, Any]":
    name = getattr(problem, "kind", None)
    if isinstance(name, str) and name in KINDS and isinstance(problem, get_kind(name).problem):
        return get_kind(name)
    types = ", ".join(kind.problem.__name__ for kind in every_kind())
    raise TypeError(f"problem must be one of {types}, not {type(problem).__name__}")
