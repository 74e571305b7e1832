"""Rotary position embedding, on GPUs and on Tensix."""
