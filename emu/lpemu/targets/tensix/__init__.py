"""Tensix's element-wise instructions, packer and buffers."""
