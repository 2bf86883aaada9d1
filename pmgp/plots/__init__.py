"""Figures. Each takes `ax`, returns what it drew, and loads Matplotlib only when called."""

from pmgp.plots.bands import plot_band, plot_components, plot_groups
from pmgp.plots.comparison import plot_comparison

__all__ = ["plot_band", "plot_comparison", "plot_components", "plot_groups"]
