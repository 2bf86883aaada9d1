"""Reads a PyMC kernel into a sum of products of leaves that the solvers know."""
