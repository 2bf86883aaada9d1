"""Measures what fixing the hyperparameters costs."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.data.aliases import Numeric, TableLike
from pmgp.diagnostics.bands import known_points
from pmgp.diagnostics.report import Report, percent, place, span
from pmgp.posterior import Posterior, access
from pmgp.posterior.access import MixtureComponents, Mixtures
from pmgp.posterior.execution import Execution
from pmgp.posterior.predict import mixture
from pmgp.posterior.results import check_prob

Array = np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class FixedComparison(Report):
    """The result of `compare_fixed`. It prints as a report, and as a table in Jupyter.

    Attributes
    ----------
    table
        By point: `analytic_mean`, `analytic_lower`, `analytic_upper` and the same for `fixed_`;
        `mass`, the posterior probability inside the fixed band; `width_ratio`, fixed over
        analytic; the variances `within` and `between` draws; and `between_share` of their sum.
        The mass and the ratios are NaN where f is known exactly.

    Examples
    --------
    >>> import xarray as xr
    >>> mixed = gp.posterior(xr.Dataset({"sigma": ("draw", [0.1, 0.3, 0.5])}))  # or pm.sample()
    >>> pmgp.compare_fixed(mixed, [0.5, 3]).table["mass"].shape
    (2,)
    """

    table: xr.Dataset

    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        table, mass = self.table, self.table["mass"].to_numpy()
        rows = [
            ("posterior mass in the fixed band", span(mass, ".1%")),
            ("width, fixed / analytic", span(table["width_ratio"], ".2f")),
            ("share of variance between draws", span(table["between_share"], ".1%")),
        ]
        band = f"The fixed {percent(table.attrs['prob'])} band"
        if np.isnan(mass).all():
            return f"{band} has no width: f is known at every point.", rows
        least = f"{np.nanmin(mass):.1%} at {place(table, np.nanargmin(mass))}"
        return f"{band} holds {np.nanmean(mass):.1%} of the posterior, and at least {least}.", rows


def compare_fixed(
    post: Posterior,
    Xnew: TableLike,
    prob: float = 0.95,
    *,
    fixed: Mapping[str, ArrayLike] | None = None,
    noise: bool = False,
    sigma_new: Numeric | None = None,
    replicate: int | None = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> FixedComparison:
    """Set the band at one value of the hyperparameters beside the band over their draws.

    Parameters
    ----------
    post
        A posterior over hyperparameter draws, or that of a component, a derivative or a group.
    Xnew, prob, noise, sigma_new, replicate
        As in `compare_bands`.
    fixed
        The values to fix, such as `pm.find_MAP` returns. By default it is the mean of the draws,
        which suits parameters whose sign and order are identified.

    Examples
    --------
    >>> import xarray as xr
    >>> mixed = gp.posterior(xr.Dataset({"sigma": ("draw", [0.1, 0.3, 0.5])}))  # or pm.sample()
    >>> cost = pmgp.compare_fixed(mixed, [0.5], fixed={"sigma": 0.01})
    >>> bool(cost.table["mass"] < 0.95)
    True
    """
    access.check_posterior(post)
    check_prob(prob)
    if access.draw_shape(post) == (1, 1):
        raise ValueError(
            "post has one value of the hyperparameters, so there is nothing to compare it with. "
            "Pass gp.posterior(idata)."
        )
    if not isinstance(fixed, Mapping | None) or isinstance(fixed, xr.Dataset | xr.DataTree):
        raise TypeError("fixed must be a dict of values, such as pm.find_MAP returns.")
    curve = Mixtures(post, Xnew, replicate, noise, sigma_new, Execution(progressbar, executor))
    band = access.at_point(post, fixed).band(Xnew, prob, noise=noise, sigma_new=sigma_new)
    band = band.isel(replicate=curve.replicate, missing_dims="ignore")
    lower, upper = band["lower"].to_numpy(), band["upper"].to_numpy()
    table = access.by_point(
        [_columns(parts, lower[rows], upper[rows], prob) for rows, parts in curve], curve
    ).assign({f"fixed_{name}": band[name].variable for name in ("mean", "lower", "upper")})
    free = ~known_points(table, post)[0]
    widths = (table["analytic_upper"] - table["analytic_lower"]).where(free)
    table["mass"] = table["mass"].where(free)
    table["width_ratio"] = (upper - lower) / widths
    table["between_share"] = table["between"] / (table["within"] + table["between"]).where(free)
    return FixedComparison(table.assign_attrs(prob=float(prob)))


def _columns(parts: MixtureComponents, lower: Array, upper: Array, prob: float) -> dict[str, Array]:
    mass = mixture.component_cdfs(upper, *parts).mean(axis=0)
    mass -= mixture.component_cdfs(lower, *parts).mean(axis=0)
    return {
        "analytic_mean": parts.means.mean(axis=0),
        "analytic_lower": mixture.quantile((1 - prob) / 2, *parts),
        "analytic_upper": mixture.quantile((1 + prob) / 2, *parts),
        "mass": mass,
        "within": parts.variances.mean(axis=0),
        "between": parts.means.var(axis=0),
    }
