"""The error of `Vecchia`: against more neighbours, and against the exact GP on a patch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pmgp.algebra.points import Points
from pmgp.conditioning.discrepancy import Discrepancy, Results, on_rows, worst
from pmgp.data.aliases import TableLike
from pmgp.posterior import access
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.predict import new_inputs
from pmgp.posterior.predict.new_points import NewPoints
from pmgp.posterior.terms import summands
from pmgp.solvers.choice import REFERENCE, Requested, approximation_of
from pmgp.solvers.observations import Observations

Array = np.ndarray

# More new points than this would hardly change a root mean square.
_MOST_POINTS = 2000
# Points beyond this share of a patch's radius would have their neighbours cut off by its edge.
_INNER = 0.7
# A row with this share of the mean weight says nothing.
_LEAST_WEIGHT = 1e-6


class NeighbourErrors:
    """How far a Vecchia posterior's means, sds and evidence are from better ones."""

    def __init__(
        self, post: Posterior, Xnew: TableLike, fixed: Mapping[str, ArrayLike] | None
    ) -> None:
        if (method := post._fit.planner.method.approximation) is None:
            raise ValueError(
                f"post is from the {post.solver} solver, which is exact and has no neighbors. "
                "Pass a posterior from solver=pmgp.Vecchia()."
            )
        self.method = method
        is_sampled = post._fit.regression.observation.f is not None
        if is_sampled and fixed is not None:
            raise ValueError("A LatentGP is checked at its last draw. Leave out fixed=.")
        self.fit = fit = (post if is_sampled else access.at_point(post, fixed))._fit
        whole, draw = summands.whole(fit.regression), fit.draws.count - 1
        X = new_inputs.encode(fit, [whole], Xnew).values
        self.new: Points = NewPoints(fit, [whole], X, False).at(draw)[0]
        self.data, self.slack = fit.observations(draw), fit.planner.slack
        if weights := fit.regression.observation.row_weights(fit.regression, fit.draws):
            # Sites around this draw of f, as wide as the likelihood's, stand for the data.
            W = abs(weights(draw))
            S = 1 / np.maximum(W, _LEAST_WEIGHT * W.mean())
            y = self.data.y + np.sqrt(S) * np.random.default_rng(0).standard_normal(len(S))
            self.data, self.slack = replace(self.data, y=y, noise=self.data.noise + S), 1.0
        self.terms = self.fit.structure.form.terms
        self.layout = self.method.layout(self.terms, self.data.points)

    def _discrepancy(self, better: Requested, data: Observations, places: Array) -> Discrepancy:
        if len(places) > _MOST_POINTS:
            places = np.random.default_rng(0).choice(places, _MOST_POINTS, replace=False)
        form, given = self.fit.structure.form, (data, self.new.take(places), self.slack)
        ours, theirs = (Results(form, each, *given) for each in (self.layout, better))
        return worst(list(ours.against(theirs)))

    def against_more_neighbours(self, neighbors: int) -> Discrepancy:
        more = replace(self.layout, count=neighbors)
        return self._discrepancy(more, self.data, np.arange(len(self.new)))

    def against_exact_on_patch(self, size: int) -> Discrepancy:
        """Take the rows nearest to the most central of the new points, and nothing else."""
        data = self.data
        old, new = (
            self.method.coordinates(self.terms, data.points, x) for x in (data.points, self.new)
        )
        centre = new[np.argmin(np.linalg.norm(new - np.median(new, axis=0), axis=1))]
        seen = np.flatnonzero(np.isfinite(data.y).any(axis=0))
        distances = np.linalg.norm(old[seen] - centre, axis=1)
        rows = np.sort(seen[np.argsort(distances, kind="stable")[:size]])
        radius = np.sort(distances)[size - 1] if size < len(seen) else np.inf
        inside = np.linalg.norm(new - centre, axis=1) <= _INNER * radius
        return self._discrepancy(REFERENCE.setting, on_rows(data, rows), np.flatnonzero(inside))

    def better_scales(self) -> tuple[float, ...] | None:
        """Return the scales that suit the fitted lengthscales, if those in use are far from it."""
        method = approximation_of(replace(self.layout, scales=None))
        suited = method.layout_at(self.terms, self.data.points)
        return suited.whole.scales if suited.is_far_from(self.layout) else None
