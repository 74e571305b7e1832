"""Headers that let a C++ compiler build the AMD branches of a kernel for the CPU."""
