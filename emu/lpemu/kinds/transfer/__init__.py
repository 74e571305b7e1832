"""Transfers between memory and tiles."""
