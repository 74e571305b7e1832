"""GEMM: the order of K, promotion to float32, split-K and the epilogue."""
