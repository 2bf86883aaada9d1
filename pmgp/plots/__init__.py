"""Figures. Each takes `ax`, returns what it drew, and loads Matplotlib only when called."""

from pmgp.plots.backtests import plot_backtest
from pmgp.plots.bands import plot_band, plot_components, plot_groups
from pmgp.plots.calibration import plot_loo
from pmgp.plots.comparison import plot_comparison
from pmgp.plots.coverage import plot_coverage
from pmgp.plots.effects import plot_effects
from pmgp.plots.maps import plot_map

__all__ = [
    "plot_backtest",
    "plot_band",
    "plot_comparison",
    "plot_components",
    "plot_coverage",
    "plot_effects",
    "plot_groups",
    "plot_loo",
    "plot_map",
]
