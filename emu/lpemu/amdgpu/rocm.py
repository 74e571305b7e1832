"""Where ROCm may lie: at ROCM_PATH, in a package that pip installed, or at its usual place."""

import importlib.util
import os
from pathlib import Path

# AMD's own wheels, and PyTorch's, whose builds for ROCm carry the runtime.
_PACKAGES = ("_rocm_sdk_core", "_rocm_sdk_devel", "torch")


def rocm_files(*patterns: str) -> list[str]:
    """The files that match, under each installation in the order of preference."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    installed = (folder for spec in specs for folder in spec.submodule_search_locations or ())
    roots = filter(None, (os.environ.get("ROCM_PATH"), *installed, "/opt/rocm"))
    return [str(path) for root in roots for pattern in patterns for path in sorted(Path(root).glob(pattern))]
