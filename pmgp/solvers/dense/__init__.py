"""The solver for any kernel: a Cholesky factor."""
