"""Compiled code: register blocks for numba, the routine cache, threads and the CPU's float mode."""
