"""The CPU that routines are compiled for. numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it."""

import functools
import os

# Values that a register block holds in one row, on every CPU. Results never depend on it.
LANES = 16


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@functools.cache
def cpu_description() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    overrides = [
        os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")
    ]
    host = [llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()]
    return repr([llvmlite.__version__, *host, *overrides])
