"""The GP that goes in a PyMC model."""

from pmgp.gp import batched as batched
from pmgp.gp import jax as jax
from pmgp.gp.conjugate import ConjugateGP

__all__ = ["ConjugateGP"]
