"""The frequentist distribution of the posterior mean, over repeated noise in y."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import NOISE
from pmgp.algebra.points import Target
from pmgp.conditioning.conditioned import Conditioned
from pmgp.data.aliases import TableLike
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior.execution import Execution
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.predict.new_points import NewPoints
from pmgp.posterior.terms import summands
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray


class SamplingDistribution:
    """At fixed hyperparameters the posterior mean is wᵀy with w = K⁻¹k*, linear in y.

    So under noise of covariance Σ it has the covariance wᵀΣw. `noise` is always the diagonal of Σ:
    one value, or one for each row of the data.
    """

    def __init__(self, post: Posterior, Xnew: TableLike) -> None:
        fit, quantity = post._fit, post._quantity
        fit.require_data("The coverage of a band")
        fit.regression.observation.require_additive_noise(
            "The coverage of a band", "Simulate data and refit."
        )
        if fit.draws.count > 1 or fit.first.scale_prior.size:
            raise ValueError(
                "post has draws of its hyperparameters, or a scale_prior, so its mean is not "
                "linear in y. Pass gp.posterior(point) or gp.condition(X, y, sigma)."
            )
        if quantity.summands != summands.whole(fit.regression).summands or (
            quantity.is_contrast or quantity.centred
        ):
            raise ValueError("post is a component or a difference. Pass the whole posterior.")
        self.fit = fit
        self.query, inputs = post._query(Xnew, Execution())
        self.coordinates = inputs.coordinates

    @property
    def has_white_noise(self) -> bool:
        """Whether `sigma` leaves the rows independent."""
        return all(term.summand != NOISE for term in self.fit.structure.form.terms)

    @cached_property
    def model_noise(self) -> Array:
        """The variance that the white part of `sigma` gives the rows."""
        graph = self.fit.structure.white_variance(self.fit.regression.X, summands=[NOISE])
        return Evaluator([graph], self.fit.draws.fixed, self.fit.draws.drawn)(0)[0]

    @cached_property
    def _targets(self) -> list[Target]:
        return [self._target(points) for _, points in self.query.blocks()]

    @staticmethod
    def _target(points: NewPoints) -> Target:
        return Target(points.at(0)[0], points.selections[0])

    def _run[T](self, work: Callable[[Conditioned], T]) -> T:
        [result] = self.fit.each_draw(lambda conditioned, _: work(conditioned), Execution(), 1)
        return result

    def variance(self, noise: Array) -> Array:
        """Return the variance of the mean, (replicates, m), with no n × m matrix."""
        return self._run(
            lambda fitted: np.hstack([fitted.sampling_variance(t, noise) for t in self._targets])
        )

    def _means(self, R: Array) -> Array:
        """Return wᵀR, (m, columns), for a single data set with no missing rows."""

        def work(fitted: Conditioned) -> Array:
            [part] = fitted.batch_solvers
            rows = np.ascontiguousarray(R[part.rows()])
            return part.run(
                lambda s: np.vstack([s.predict(rows, t, "none")[0] for t in self._targets])
            )

        return self._run(work)

    def _weights(self, target: Target, rows: Array) -> Array:
        def work(fitted: Conditioned) -> Array:
            [part], terms = fitted.batch_solvers, target.among(fitted.terms)
            cross = matrix(terms, target.points.take(rows), part.batch.points).T.copy()
            weights = np.zeros((fitted.n, len(rows)))
            weights[part.rows()] = part.run(lambda solver: solver.solve(cross))
            return weights

        return self._run(work)

    def covariance(self, noise: Array) -> Array:
        """Return the covariance of the mean, (m, m). It costs one solve for each new input."""
        self.fit.planner.method.require("sampling covariance")
        columns = []
        for target in self._targets:
            m = len(target.points)
            for rows in np.array_split(np.arange(m), min(m, m * self.fit.n // BLOCK_ENTRIES + 1)):
                columns.append(self._means(noise[:, None] * self._weights(target, rows)))
        return np.hstack(columns)

    def errors(self, noise: Array, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """Yield `count` draws of wᵀε with ε ~ N(0, Σ), in chunks of the shape (some, m)."""
        n = self.fit.n
        size = max(BLOCK_ENTRIES // (n + len(self.query.X)), 1)
        for start in range(0, count, size):
            normals = rng.standard_normal((n, min(size, count - start)))
            yield self._means(np.sqrt(noise)[:, None] * normals).T
