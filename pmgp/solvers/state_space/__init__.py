"""The linear-time solver for kernels of one input."""
