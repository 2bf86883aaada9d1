"""The solver for stationary kernels on evenly spaced inputs."""
