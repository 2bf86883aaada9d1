"""Lattices with missing cells, by a solver for the complete lattice."""
