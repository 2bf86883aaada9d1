"""Covariance functions that PyMC lacks. Each works wherever a PyMC kernel does."""

from pmgp.cov.approximations import HilbertSpace, InducingPoints
from pmgp.cov.areas import Areas
from pmgp.cov.brownian import Brownian, IntegratedBrownian
from pmgp.cov.by_group import ByGroup
from pmgp.cov.change_point import ChangePoint
from pmgp.cov.composite import Composite, QuasiPeriodic, SpectralMixture
from pmgp.cov.features import Features, FiniteFeatures, Fourier, Mercer
from pmgp.cov.function import from_function
from pmgp.cov.matern import Matern
from pmgp.cov.oscillator import DampedOscillator
from pmgp.cov.rotated import Rotated
from pmgp.cov.sobolev import PeriodicSobolev, TruncatedPeriodicSobolev
from pmgp.cov.spline import Spline
from pmgp.cov.term import Term
from pmgp.cov.validity import KernelCheck, check

__all__ = [
    "Areas",
    "Brownian",
    "ByGroup",
    "ChangePoint",
    "Composite",
    "DampedOscillator",
    "Features",
    "FiniteFeatures",
    "Fourier",
    "HilbertSpace",
    "InducingPoints",
    "IntegratedBrownian",
    "KernelCheck",
    "Matern",
    "Mercer",
    "PeriodicSobolev",
    "QuasiPeriodic",
    "Rotated",
    "SpectralMixture",
    "Spline",
    "Term",
    "TruncatedPeriodicSobolev",
    "check",
    "from_function",
]
