"""Every use of Numba's internals. Nothing here knows what a covariance function is."""
