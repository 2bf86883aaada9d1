"""Checks of a posterior: against draws, against fixed hyperparameters, and on held-out data."""

from pmgp.diagnostics.bands import BandComparison, compare_bands

__all__ = ["BandComparison", "compare_bands"]
