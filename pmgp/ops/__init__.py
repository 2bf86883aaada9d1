"""Numba kernels and PyTensor Ops. Nothing here knows what a covariance function is."""
