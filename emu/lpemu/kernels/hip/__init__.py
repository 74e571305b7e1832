"""The kernels' sources, and the layer that hides wave size, matrix instruction and layout from them."""
