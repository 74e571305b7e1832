"""HIP kernels, their builds, and the back ends that run them."""
