"""The GPs that go in a PyMC model."""

from pmgp.gp.conjugate import ConjugateGP
from pmgp.gp.laplace import LaplaceGP
from pmgp.gp.latent import LatentGP

__all__ = ["ConjugateGP", "LaplaceGP", "LatentGP"]
