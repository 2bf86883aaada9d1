"""Fast, exact Gaussian process regression for PyMC."""

from importlib.metadata import version

from pmgp import cov, theory
from pmgp.errors import JitterWarning, MissingDataWarning
from pmgp.gp import ConjugateGP
from pmgp.posterior import Posterior

__version__ = version("pmgp")
__all__ = ["ConjugateGP", "JitterWarning", "MissingDataWarning", "Posterior", "cov", "theory"]
