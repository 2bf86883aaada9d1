"""Fast, exact Gaussian process regression for PyMC."""

from importlib.metadata import version

from pmgp import cov, theory
from pmgp.diagnostics import BandComparison, compare_bands
from pmgp.errors import JitterWarning, MissingDataWarning
from pmgp.gp import ConjugateGP
from pmgp.plots import plot_band, plot_comparison, plot_components, plot_groups
from pmgp.posterior import Posterior

__version__ = version("pmgp")
__all__ = [
    "BandComparison",
    "ConjugateGP",
    "JitterWarning",
    "MissingDataWarning",
    "Posterior",
    "compare_bands",
    "cov",
    "plot_band",
    "plot_comparison",
    "plot_components",
    "plot_groups",
    "theory",
]
