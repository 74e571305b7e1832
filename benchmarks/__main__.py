"""Prints the table of speeds: `make bench`, or `python -m benchmarks [MODULE ...]` for a part of it."""

import importlib
import sys

MODULES = (
    "conversions",
    "matmul",
    "attention",
    "production",
    "rope",
    "host_backend",
    "amdgpu",
    "suites",
    "startup",
)

print("| Work | Measured | Target | | Times |\n|---|---|---|---|---|")
for name in sys.argv[1:] or MODULES:
    for row in importlib.import_module(f"benchmarks.{name}").rows():
        print(row, flush=True)
