"""Tenstorrent's Tensix core."""
