"""Compiled code: register blocks for numba, the kernel cache, threads and the CPU's float mode."""
