"""Attention's error by stage."""
