"""Recipes, and the bit-exact emulation that follows them."""
