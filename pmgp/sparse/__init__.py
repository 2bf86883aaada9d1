"""Sparse elimination, which the solvers for nearest neighbours and for areas share."""
