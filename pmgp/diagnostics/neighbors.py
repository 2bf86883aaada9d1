"""Measures the error of the nearest-neighbour approximation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.conditioning.discrepancy import LIMITS, Discrepancy
from pmgp.data.aliases import TableLike
from pmgp.diagnostics.report import Report
from pmgp.posterior import Posterior, access
from pmgp.posterior.results import check_count
from pmgp.posterior.validation.neighbour_errors import NeighbourErrors

Array = np.ndarray

# Each limit's column in the table, and its name in the report.
_NAMES = {"mean_rms": "the means", "sd_rms": "the sds", "log_evidence_per_row": "the evidence"}


@dataclass(frozen=True, eq=False, repr=False)
class NeighborCheck(Report):
    """The result of `check_neighbors`. It prints as a report, and as a table in Jupyter.

    Attributes
    ----------
    table
        A row for each better result, "more neighbors" and "exact on a patch". It has the `rows` of
        data and the new `points` that were compared; the change in `log_evidence`, also per row;
        and the root mean square and the largest change of the means, in the better result's sds
        (`mean_rms`, `mean_max`), and of the sds, as a share of those (`sd_rms`, `sd_max`).
    neighbors
        The number that was checked.
    better_scales
        What to pass as `scales`, if the fitted lengthscales are far from those that the neighbours
        were found by. Otherwise None.

    Examples
    --------
    >>> X = np.random.default_rng(1).random((300, 2))
    >>> few = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, ls=0.3), solver=pmgp.Vecchia(3))
    >>> pmgp.check_neighbors(few.condition(X, X[:, 0], 0.1), X[:50] + 0.01).suffice
    False
    """

    table: pd.DataFrame
    neighbors: int
    better_scales: tuple[float, ...] | None

    def _moving(self) -> list[str]:
        pairs = zip(_NAMES.items(), LIMITS, strict=True)
        return [words for (name, words), most in pairs if (self.table[name].abs() > most).any()]

    @property
    def suffice(self) -> bool:
        """Whether means move by at most 0.1 sd, sds by 3%, and the log evidence by 0.01 a row."""
        return not self._moving()

    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        names = f"with {2 * self.neighbors} neighbors", "exact on a patch"
        rows = []
        for name, each in zip(names, self.table.itertuples(), strict=True):
            rows += [
                (name, f"{each.rows:,} rows, {each.points:,} new points"),
                ("  means move by", f"{each.mean_rms:.3f} sd (at most {each.mean_max:.3f})"),
                ("  sds move by", f"{each.sd_rms:.1%} (at most {each.sd_max:.1%})"),
                (
                    "  log evidence moves by",
                    f"{each.log_evidence:+,.2f} ({each.log_evidence_per_row:+.4f} a row)",
                ),
            ]
        if self.better_scales:
            advice = f"call for other neighbors: pass scales={list(self.better_scales)}"
            rows.append(("the fitted lengthscales", advice))
        if self.suffice:
            return f"{self.neighbors} neighbors suffice.", rows
        moving = " and ".join(", ".join(self._moving()).rsplit(", ", 1))
        return f"{self.neighbors} neighbors are too few for {moving}. Pass more.", rows


def check_neighbors(
    post: Posterior,
    Xnew: TableLike,
    *,
    patch: int = 2000,
    fixed: Mapping[str, ArrayLike] | None = None,
) -> NeighborCheck:
    """Say whether `Vecchia` has enough neighbours for the posterior of f at these inputs.

    It sets the means, the sds and the evidence beside those with twice the neighbours, and beside
    the exact ones on a patch of the data. Under a likelihood, all three have the same Gaussian
    sites. Of several fields and their sum, it reports the worst.

    It says nothing of whether the model suits the data.

    Parameters
    ----------
    post
        A posterior from `solver=pmgp.Vecchia()`.
    Xnew
        The inputs that you predict at. Up to 2,000 of them are used in each comparison.
    patch
        How many rows the exact solver gets: those nearest to the middle of `Xnew`.
    fixed
        The hyperparameters to check at. By default they are the mean of the draws, or for a
        `LatentGP` the last draw.

    Examples
    --------
    >>> X = np.random.default_rng(1).random((300, 2))
    >>> near = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern12(2, ls=0.3), solver=pmgp.Vecchia())
    >>> print(pmgp.check_neighbors(near.condition(X, X[:, 0], 0.1), X[:50] + 0.01))
    20 neighbors suffice.
      with 40 neighbors        300 rows, 50 new points
    ...
    """
    access.check_posterior(post)
    patch = check_count("patch", patch)
    if not isinstance(fixed, Mapping | None) or isinstance(fixed, xr.Dataset | xr.DataTree):
        raise TypeError("fixed must be a dict of values, such as pm.find_MAP returns.")
    errors = NeighbourErrors(post, Xnew, fixed)
    count = errors.layout.count
    if patch <= 2 * count and patch < errors.fit.n:
        raise ValueError(
            f"patch is {patch}, and on so few rows {count} neighbors are exact. Pass {20 * count}."
        )
    found = {
        "exact on a patch": errors.against_exact_on_patch(patch),
        "more neighbors": errors.against_more_neighbours(2 * count),
    }
    if not found["more neighbors"].means.size:
        raise ValueError(
            "f is known exactly at all of Xnew. Pass inputs between those of the data."
        )
    table = pd.DataFrame.from_dict({k: _row(found[k]) for k in reversed(found)}, orient="index")
    return NeighborCheck(table, count, errors.better_scales())


def _row(moved: Discrepancy) -> dict[str, float]:
    row = {
        "rows": moved.rows,
        "points": moved.means.size,
        "log_evidence": moved.log_evidence,
        "log_evidence_per_row": moved.log_evidence / moved.rows,
    }
    for name, values in (("mean", moved.means), ("sd", moved.sds)):
        sizes = np.abs(values) if values.size else np.full(1, np.nan)
        row |= {f"{name}_rms": np.sqrt(np.mean(sizes**2)), f"{name}_max": sizes.max()}
    return row
