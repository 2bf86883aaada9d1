"""How well each observation is predicted from the others."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from pmgp.diagnostics.report import input_names
from pmgp.plots import _axes
from pmgp.posterior.arviz import array_stats


def plot_loo(residuals: xr.Dataset, ax: _axes.AxesLike = None, *, x: str | None = None) -> Any:
    """Draw the calibration of the leave-one-out predictions, and return the two axes.

    The first panel has the distribution function of LOO-PIT less a uniform one's, with the
    p-value of ArviZ's uniformity test, which allows for the values' dependence. The second has
    the standardised residuals.

    Parameters
    ----------
    residuals
        The result of `loo_residuals`.
    ax
        Two axes to draw in.
    x
        The input to draw the residuals against. If several vary, it is the prediction by default.

    Examples
    --------
    >>> pit_ax, residual_ax = pmgp.plot_loo(pmgp.loo_residuals(post))
    """
    if not isinstance(residuals, xr.Dataset) or not {"pit", "residual"} <= set(residuals):
        raise TypeError("residuals must be the result of pmgp.loo_residuals(post).")
    if x is None:
        residuals = residuals.drop_vars(["row", "replicate"], errors="ignore")
        if not input_names(residuals) or len(_axes.varying_inputs(residuals)) > 1:
            x = "leave-one-out mean"
            residuals = residuals.assign_coords({x: residuals["mean"].variable})
    x = _axes.horizontal(residuals, x)
    axes = left, right = _axes.panels(ax, 2, columns=2, height=3)
    # The test takes no value of exactly 0 or 1, which a far outlier rounds to.
    pit = np.sort(residuals["pit"].to_numpy()).clip(1e-15, 1 - 1e-15)
    count = len(pit)
    p_value = float(array_stats().uniformity_test(pit)[0]) if count > 1 else np.nan
    corners = np.r_[0, np.repeat(pit, 2), 1]
    left.axhline(0, color=_axes.ink(), lw=0.8)
    left.plot(corners, np.repeat(np.arange(count + 1) / count, 2) - corners, color="C0")
    reach = max(1.5 / np.sqrt(count), *np.abs(left.get_ylim()))
    left.set(xlabel="LOO-PIT", ylabel="ECDF − uniform", ylim=(-reach, reach))
    left.set_title(f"Uniformity: p = {p_value:.2g}", fontsize="medium")
    right.axhspan(-1.96, 1.96, color=_axes.ink(), alpha=0.1, lw=0)
    right.scatter(_axes.positions(residuals, x), residuals["residual"], s=10, color="C0")
    outside = float((np.abs(residuals["residual"]) > 1.96).mean())
    right.set_title(f"{outside:.1%} beyond ±1.96", fontsize="medium")
    right.set_ylabel("standardised residual")
    _axes.label_axis(right.xaxis, residuals, x)
    return axes
