"""Flash attention: one tiled loop, which a recipe steers."""
