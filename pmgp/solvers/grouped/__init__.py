"""Solvers for terms that groups share, on top of a block for each group."""
