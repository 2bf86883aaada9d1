"""Fast, exact Gaussian process regression for PyMC."""

from importlib.metadata import version

from pmgp import cov, theory
from pmgp.cov.group_means import GroupMeans
from pmgp.cov.offset import Offset
from pmgp.coverage import band_coverage, bias_aware_band, coverage_study
from pmgp.diagnostics import (
    Backtest,
    BandComparison,
    FixedComparison,
    NeighborCheck,
    backtest,
    check_neighbors,
    compare_bands,
    compare_fixed,
    loo,
    loo_residuals,
    one_step_scores,
    to_arviz,
)
from pmgp.errors import (
    ApproximationWarning,
    ConvergenceWarning,
    JitterWarning,
    MissingDataWarning,
    RefitNeededError,
)
from pmgp.formulas import gam
from pmgp.gp import ConjugateGP, LaplaceGP, LatentGP
from pmgp.gp.predictive import sample_posterior_predictive
from pmgp.inference import explain, sample
from pmgp.plots import (
    plot_backtest,
    plot_band,
    plot_comparison,
    plot_components,
    plot_coverage,
    plot_effects,
    plot_groups,
    plot_loo,
    plot_map,
)
from pmgp.posterior import Posterior
from pmgp.posterior.posterior import load
from pmgp.posterior.posterior import unpickle as unpickle  # Saved posteriors name it here.
from pmgp.search import KernelSearch, lengthscale_prior, search_kernel
from pmgp.solvers.vecchia.option import Vecchia

__version__ = version("pmgp")
__all__ = [
    "ApproximationWarning",
    "Backtest",
    "BandComparison",
    "ConjugateGP",
    "ConvergenceWarning",
    "FixedComparison",
    "GroupMeans",
    "JitterWarning",
    "KernelSearch",
    "LaplaceGP",
    "LatentGP",
    "MissingDataWarning",
    "NeighborCheck",
    "Offset",
    "Posterior",
    "RefitNeededError",
    "Vecchia",
    "backtest",
    "band_coverage",
    "bias_aware_band",
    "check_neighbors",
    "compare_bands",
    "compare_fixed",
    "cov",
    "coverage_study",
    "explain",
    "gam",
    "lengthscale_prior",
    "load",
    "loo",
    "loo_residuals",
    "one_step_scores",
    "plot_backtest",
    "plot_band",
    "plot_comparison",
    "plot_components",
    "plot_coverage",
    "plot_effects",
    "plot_groups",
    "plot_loo",
    "plot_map",
    "sample",
    "sample_posterior_predictive",
    "search_kernel",
    "theory",
    "to_arviz",
]
