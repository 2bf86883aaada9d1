"""The solver for a product of kernels on a grid."""
