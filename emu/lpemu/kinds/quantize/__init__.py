"""Quantization: codes and their scales."""
