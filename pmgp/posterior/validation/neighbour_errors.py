"""The error of `Vecchia`: against more neighbours, and against the exact GP on a patch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pmgp.algebra.points import Points, Target
from pmgp.conditioning.conditioned import Conditioned
from pmgp.data.aliases import TableLike
from pmgp.posterior import access
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.predict import new_inputs
from pmgp.posterior.predict.new_points import NewPoints
from pmgp.posterior.terms import summands
from pmgp.solvers.choice import REFERENCE, Requested
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray

# More new points than this would hardly change a root mean square.
_MOST_POINTS = 2000
# Points beyond this share of a patch's radius would have their neighbours cut off by its edge.
_INNER = 0.7
# An sd below this share of the prior's is rounding error, at an input that is known exactly.
_KNOWN = 1e-5


class Discrepancy(NamedTuple):
    """An approximation against a better result. Arrays are by point and replicate."""

    rows: int
    log_evidence: float
    means: Array  # in the better result's sds
    sds: Array  # the approximate over the better one, less 1


class NeighbourErrors:
    def __init__(
        self, post: Posterior, Xnew: TableLike, fixed: Mapping[str, ArrayLike] | None
    ) -> None:
        self.method: Any = post._fit.planner.method
        if self.method.is_exact:
            raise ValueError(
                f"post is from the {post.solver} solver, which is exact and has no neighbors. "
                "Pass a posterior from solver=pmgp.Vecchia()."
            )
        self.option, self.fit = self.method.setting, access.at_point(post, fixed)._fit
        self.whole, self.data = summands.whole(self.fit.regression), self.fit.first
        X = new_inputs.encode(self.fit, [self.whole], Xnew).values
        self.new = NewPoints(self.fit, [self.whole], X, False).at(0)[0]
        self.local = self.method.approximated(self.fit.structure.form.terms)

    def _results(self, solver: Requested, data: Observations, new: Points) -> tuple[Any, ...]:
        structure = self.fit.structure
        conditioned = Conditioned(Planner(structure.form, solver), data)
        target = Target(new, self.whole.selection(structure))
        means, variances = conditioned.predict(target, "diagonal")
        sds = np.sqrt(variances * conditioned.scale[0][:, None])
        return conditioned.log_evidence().sum(), means, sds

    def _discrepancy(self, better: Requested, data: Observations, places: Array) -> Discrepancy:
        if len(places) > _MOST_POINTS:
            places = np.random.default_rng(0).choice(places, _MOST_POINTS, replace=False)
        with np.errstate(all="ignore"):
            (evidence, means, sds), (best, centres, spreads) = (
                self._results(each, data, self.new.take(places)) for each in (self.option, better)
            )
        prior = np.sqrt(sum(abs(data.points.scale(term)) for term in self.local))
        free, rows = np.maximum(sds, spreads) > _KNOWN * prior, int(np.isfinite(data.y).sum())
        spreads = np.maximum(spreads[free], _KNOWN * prior)
        return Discrepancy(
            rows, best - evidence, (centres - means)[free] / spreads, sds[free] / spreads - 1
        )

    def against_more_neighbours(self, neighbors: int) -> Discrepancy:
        more = replace(self.option, neighbors=neighbors)
        return self._discrepancy(more, self.data, np.arange(len(self.new)))

    def against_exact_on_patch(self, size: int) -> Discrepancy:
        """Take the rows nearest to the most central of the new points, and nothing else."""
        data = self.data
        old, new = (self.method.coordinates(self.local, x) for x in (data.points, self.new))
        centre = new[np.argmin(np.linalg.norm(new - np.median(new, axis=0), axis=1))]
        seen = np.flatnonzero(np.isfinite(data.y).any(axis=0))
        distances = np.linalg.norm(old[seen] - centre, axis=1)
        rows = np.sort(seen[np.argsort(distances, kind="stable")[:size]])
        radius = np.sort(distances)[size - 1] if size < len(seen) else np.inf
        y = data.y[:, rows]
        kept = np.isfinite(y).any(axis=1)
        patch = replace(
            data,
            y=y[kept],
            mean=np.broadcast_to(data.mean, data.y.shape)[:, rows][kept],
            noise=data.noise[rows] if len(data.noise) > 1 else data.noise,
            points=data.points.take(rows),
        )
        inside = np.linalg.norm(new - centre, axis=1) <= _INNER * radius
        return self._discrepancy(REFERENCE.setting, patch, np.flatnonzero(inside))

    def fitted_scales(self) -> tuple[float, ...]:
        """Return the scales that the fitted lengthscales would have given."""
        return self.method.scales_at(self.local, self.data.points)
