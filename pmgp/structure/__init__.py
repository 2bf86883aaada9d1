"""Reads a PyMC kernel into a sum of products of leaves that the solvers know."""

from pmgp.structure.form import NOISE, Form, Kind, Leaf, Role, Term
from pmgp.structure.reader import read
from pmgp.structure.structure import Structure

__all__ = ["NOISE", "Form", "Kind", "Leaf", "Role", "Structure", "Term", "read"]
