"""Moves draws of f to the posterior given more rows or fewer, with exact importance weights.

Take any Gaussian sites (ỹ, S), with Z_A their evidence on the rows A, and q_A their posterior. Then

    p(f, y_A) = Z_A q_A(f) Π r(fᵢ),   r = likelihood / site, over the rows A.

A linear map takes a draw f of q_A to a draw f′ of q_B. With m_A(R) the posterior mean for data R:

    adding rows:    f′ = f + m_B(ỹ − f − ε on the new rows, and 0 on A),   ε ~ N(0, S)
    removing rows:  f′ = f + m_B(ỹ − y*) − m_A(ỹ − y*),   y* from the prior, with the sites' noise

Applied to draws of the true posterior given A, it gives that given B with the weights

    Z_B Π_B r(f′) / (Z_A Π_A r(f)).

The sites only decide how even those are: good ones leave r nearly flat.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.algebra.points import Points, Target
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.likelihood import without_jitter
from pmgp.conditioning.prior import draw_prior
from pmgp.conditioning.products import rows_as_new_points
from pmgp.graphs.evaluator import Evaluator
from pmgp.jit.arrays import DOUBLE, contiguous, log_sum
from pmgp.jit.replayed import Replayed
from pmgp.likelihoods.laplace import LaplaceInputs, LaplaceSites, Sites
from pmgp.likelihoods.observation_model import DrawJob, Extended, Values
from pmgp.likelihoods.refits import Fold, Refits, predicted_f, replayed_folds
from pmgp.solvers.options import kept_planner
from pmgp.solvers.seam import Solver

Array = np.ndarray

# No site is wider than this many prior sds, or lies further than that from the mode.
_WIDEST = 1e3
# Held rows are predicted from f′ + ε, since noise-free f′ would need double-doubles. ε has this
# share of each site's variance, and biases a prediction by about that share of an sd.
_NUGGET = 1e-3
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


class _Draw(NamedTuple):
    """One draw's arrays by row. The sites' `values`, like f, are less the prior's mean."""

    f: Array
    values: Array
    variances: Array
    mean: Array
    white: Array  # the variance of the white terms and of any jitter in f
    points: Points
    parameters: Sequence[Array]  # the likelihood's
    prior_variance: Array = np.zeros(1)


class Transport:
    """Draws whose f is NaN in the rows that came after sampling, moved to all the rows or to folds.

    Its random numbers are seeded by the draw's number, so a result can be repeated.
    """

    def __init__(self, formula: LaplaceSites, inputs: LaplaceInputs, values: Values) -> None:
        self.likelihood, self.options = formula.likelihood, formula.options
        sites, self.slots = Sites(*formula(*inputs.flat())), len(inputs.slots)
        graphs = [inputs.y, inputs.variance, sites.mean, *inputs.slots, *inputs.parameters]
        self.values = Evaluator(graphs, values.fixed, values.drawn)
        self.seen = np.flatnonzero(~np.isnan(self.values(0)[0]))
        self.count = values.count

    def _solved(self, at: _Draw, rows: Array, R: Array) -> tuple[Array, Array]:
        """Return m(R) at these rows, and their log Z, given these rows."""
        S = at.variances[rows]

        def work(solver: Solver) -> tuple[Array, Array]:
            quadratic, log_determinant = solver.evidence(contiguous(at.values[rows][:, None]))
            solved = solver.solve(contiguous(R[:, None]))[:, 0]
            return R - S * solved, -0.5 * (quadratic + log_determinant)

        planner = kept_planner(self.options)
        return without_jitter(planner, at.points.take(rows), at.white[rows] + S, work)

    def _log_ratio(self, at: _Draw, rows: Array, f: Array) -> Array:
        """Return Σ log r(f) over these rows. The powers of 2π cancel those of Z."""
        whole = DOUBLE.copy(at.mean)
        whole[rows] = at.mean[rows] + f
        log_likelihood = np.broadcast_to(
            self.likelihood.checked(whole, *at.parameters)[0], whole.shape
        )
        S = at.variances[rows]
        return (log_likelihood[rows] + (at.values[rows] - f) ** 2 / (2 * S)).sum() + log_sum(S) / 2

    def _draw(self, conditioned: Conditioned, draw: int) -> _Draw:
        """Return the draw with Laplace's sites, refitted to averages over their own posterior."""
        _, variance, mode, *rest = (np.asarray(each, float) for each in self.values(draw))
        data, n, seen, sd = conditioned.observations, conditioned.n, self.seen, np.sqrt(variance)
        mean, white = (
            np.broadcast_to(each, n).astype(float) for each in (data.mean[0], data.noise)
        )
        points, parameters = Points(rest[: self.slots], self.options.form.roles), rest[self.slots :]

        def expansion(f: Array) -> Array:
            return np.array(np.broadcast_arrays(*self.likelihood.expansion(f, *parameters), f)[1:3])

        def site_variances(slope: Array, weight: Array) -> Array:
            least = np.maximum(abs(slope), 1 / (_WIDEST * sd)) / (_WIDEST * sd)
            return 1 / np.maximum(weight, least)

        at_mode, spread = expansion(mode), np.zeros(n)
        S = site_variances(*at_mode)[seen]
        precisions = without_jitter(
            kept_planner(self.options),
            points.take(seen),
            white[seen] + S,
            lambda x: x.precision_diagonal(),
        )
        spread[seen] = np.sqrt(np.maximum(S * (1 - S * precisions), 0.0))
        each = (w * expansion(mode + x * spread) for x, w in zip(_NODES, _WEIGHTS, strict=True))
        averages = sum(each) / _WEIGHTS.sum()
        slope, weight = np.where(np.isfinite(averages).all(axis=0), averages, at_mode)
        S = site_variances(slope, weight)
        f, values = data.y[0] - mean, mode + S * slope - mean
        return _Draw(f, values, S, mean, white, points, parameters, variance)

    def _to_all_rows(
        self, conditioned: Conditioned, at: _Draw, rng: np.random.Generator
    ) -> tuple[_Draw, Array, Array]:
        """Return the draw given all the rows; log Z Π r for the sampler's rows, and for all."""
        seen, is_new = self.seen, np.isnan(at.f)
        old = seen[~is_new[seen]]
        before = self._solved(at, old, at.f[old])[1] + self._log_ratio(at, old, at.f[old])
        if not is_new.any():
            return at, before, before
        f, terms, rows = (
            at.f.copy(),
            frozenset(x.index for x in conditioned.terms),
            rows_as_new_points(at.points),
        )
        new = rows.take(np.flatnonzero(is_new))
        f[is_new] = conditioned.draw(new, [terms], [(at.white[is_new], [0])], 1, rng)[0, 0, 0]
        noise = np.sqrt(at.variances) * rng.standard_normal(len(f))
        R = np.where(is_new, at.values - f - noise, 0.0)[seen]
        shift, evidence = self._solved(at, seen, R)
        f[seen] += shift
        if len(unseen := np.setdiff1d(np.arange(len(f)), seen)):
            f[unseen] += without_jitter(
                kept_planner(self.options),
                at.points.take(seen),
                (at.white + at.variances)[seen],
                lambda solver: solver.predict(R[:, None], Target(rows.take(unseen), terms), "none"),
            )[0][:, 0]
        return at._replace(f=f), before, evidence + self._log_ratio(at, seen, f[seen])

    def extended(self, conditioned: Conditioned, draw: int) -> Extended:
        at, rng = self._draw(conditioned, draw), np.random.default_rng(draw)
        at, before, after = self._to_all_rows(conditioned, at, rng)
        return Extended(0.0, _log_weight(after - before).item(), at.f + at.mean)

    def refits(self, folds: Sequence[Fold]) -> DrawJob[Refits]:
        varying = [*range(5), *(place + 2 for place in self.values.varying if place > 2)]
        return partial(self._refits, replayed_folds(self._to_fold, folds, varying, self.count))

    def _refits(self, folds: Sequence[Replayed], conditioned: Conditioned, draw: int) -> Refits:
        at, rng, seen = self._draw(conditioned, draw), np.random.default_rng(draw), self.seen
        at, before, after = self._to_all_rows(conditioned, at, rng)
        planner, points = kept_planner(self.options), at.points.take(seen)
        prior = draw_prior(planner, conditioned.terms, points, planner.harmonics(points), 1, rng)
        noise = np.sqrt(at.white + at.variances)[seen] * rng.standard_normal(len(seen))
        misfit, rest = np.zeros((2, conditioned.n))
        misfit[seen] = at.values[seen] - prior[:, 0] - noise
        rest[seen] = at.f[seen] - self._solved(at, seen, misfit[seen])[0]
        nugget = _NUGGET * np.fmin(at.variances, at.prior_variance)
        pieces = np.array([rest, misfit, nugget, np.sqrt(nugget) * rng.standard_normal(len(rest))])
        arrays = pieces, *at[1:5], *at.points.values, *at.parameters
        means, variances, weights = zip(*(fold(*arrays) for fold in folds), strict=True)
        log_weights = _log_weight(np.hstack([*weights, after]) - before)
        return Refits(np.hstack(means), np.hstack(variances), log_weights)

    def _to_fold(self, fold: Fold, pieces: Array, *arrays: Array) -> list[Array]:
        """Return f's moments at the held rows given f′ + ε at the kept ones, and log Z Π r(f′).

        `pieces` holds f − m_A(ỹ − y*), ỹ − y*, the variance of ε, and ε.
        """
        points = Points(arrays[4 : 4 + self.slots], self.options.form.roles)
        at = _Draw(
            pieces[0], arrays[0], arrays[1], arrays[2], arrays[3], points, arrays[4 + self.slots :]
        )
        kept, held, f, weight = fold.kept, fold.held, np.zeros(0), np.zeros(1)
        if len(kept):
            shift, evidence = self._solved(at, kept, pieces[1][kept])
            f = at.f[kept] + shift
            weight = evidence + self._log_ratio(at, kept, f)
        noise, noisy = (at.white + pieces[2])[kept], f + pieces[3][kept]
        mean, variance = predicted_f(kept_planner(self.options), points, kept, noise, noisy, held)
        return [at.mean[held] + mean, variance + at.white[held], weight]


def _log_weight(values: Array) -> Array:
    """A draw that has moved to where the likelihood is 0 or undefined has next to no weight."""
    return np.where(np.isfinite(values), values, -1e10)
