"""Exact solvers, each in a folder of its own, behind the one interface in `seam`."""
