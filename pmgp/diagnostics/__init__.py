"""Checks of a posterior: against draws, against fixed hyperparameters, and on held-out data."""

from pmgp.diagnostics.backtests import Backtest, backtest
from pmgp.diagnostics.bands import BandComparison, compare_bands
from pmgp.diagnostics.fixed import FixedComparison, compare_fixed
from pmgp.diagnostics.held_out import loo, loo_residuals, one_step_scores
from pmgp.diagnostics.neighbors import NeighborCheck, check_neighbors
from pmgp.diagnostics.tree import to_arviz

__all__ = [
    "Backtest",
    "BandComparison",
    "FixedComparison",
    "NeighborCheck",
    "backtest",
    "check_neighbors",
    "compare_bands",
    "compare_fixed",
    "loo",
    "loo_residuals",
    "one_step_scores",
    "to_arviz",
]
