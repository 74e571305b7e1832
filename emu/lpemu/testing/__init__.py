"""Fuzz any kernel against the emulator: Hypothesis strategies, a decorator for pytest, and the loop behind it."""

import importlib
from typing import Any

# Imported on first use: pytest loads the plugin in every run, also where Hypothesis is not installed.
_EXPORTS = {
    "lpemu.testing.values": "numbers number_arrays tensors block_scaled lengths",
    "lpemu.testing.attention": "AttentionLimits attention_problems masks",
    "lpemu.testing.gemm": "GemmLimits gemm_problems",
    "lpemu.testing.rope": "RopeLimits rope_problems",
    "lpemu.testing.tiles": "tile_transfers",
    "lpemu.testing.decorator": "fuzz",
    "lpemu.testing.fuzzer": "Fuzzer",
    "lpemu.testing.dispatcher": "DispatcherGemm",
    "lpemu.testing.report": "Report Failure",
    "lpemu.kernels.errors": "Unsupported",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lpemu.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
