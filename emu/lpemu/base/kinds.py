"""Finds the code for a kind of problem: each layer has a module named after the kind."""

import importlib
from typing import Any

KINDS = ("attention", "gemm", "rope")


def kind_of(problem: object) -> str:
    kind = getattr(problem, "kind", None)
    if not isinstance(kind, str) or kind not in KINDS:
        raise TypeError(
            "problem must be an Attention, a Gemm or a Rope (check and explain also take a tiles.Transfer), "
            f"not {type(problem).__name__}"
        )
    return kind


def module_for(layer: str, kind: str) -> Any:
    """Import `lpemu.<layer>.<kind>`. A layer asks only for its own modules or those of a lower one."""
    return importlib.import_module(f"lpemu.{layer}.{kind}")
