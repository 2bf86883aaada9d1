"""A block's Gaussian stand-in for its likelihood, and the graphs that follow from it.

The stand-in is N(ỹ | η, S), row by row. For a normal likelihood it is the likelihood. Otherwise it
is a quadratic fit to each row's log likelihood, and the weight w = p(y | η) / N(ỹ | η, S) makes up
the difference exactly, however poor the fit. With η₀ from the prior and ε ~ N(0, S),

    η = ỹ − ε − S (K + S)⁻¹ (ỹ − η₀ − ε)

is a draw given the stand-in (Matheron's rule), and the evidence is the stand-in's times E w.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pmgp.graphs.folding import Folder
from pmgp.graphs.formula import without_unused_gradients
from pmgp.inference.covariance import NoisyCovariance
from pmgp.inference.reading import Block
from pmgp.likelihoods.laplace import LaplaceSites, Sites, laplace_inputs
from pmgp.likelihoods.rows import RowLikelihood
from pmgp.solvers.observations import EvidenceInputs

Array = np.ndarray
# No site is wider than this many times the prior's variance.
_WIDEST = 1e6


class Draw(NamedTuple):
    """η = centre + deviation, given the stand-in."""

    log_evidence: TensorVariable  # the stand-in's
    log_determinant: TensorVariable  # of K + S
    centre: TensorVariable
    deviation: TensorVariable


class Estimate(NamedTuple):
    """From the draws η = centre ± deviation, whose skews cancel."""

    log_evidence: TensorVariable  # its exponential is unbiased
    log_odds: TensorVariable  # of the first draw's weight over the second's
    centre: TensorVariable
    deviation: TensorVariable


class RowLaw:
    """A block's likelihood as a function of η, when it is not normal."""

    def __init__(self, block: Block, folder: Folder) -> None:
        self.block, self.folder, self.y = block, folder, pt.constant(block.y)
        f = pt.dvector("f")
        distribution = graph_replace(block.distribution, {block.eta: f}, strict=False)
        above = set(ancestors([distribution]))
        self.inputs = [each for each in folder.inputs if each in above]
        stand_ins = {each: each.type() for each in self.inputs}
        distribution = graph_replace(distribution, stand_ins) if stand_ins else distribution
        self.rows = RowLikelihood(distribution, f, list(stand_ins.values()), 0)
        self.variance = block.kernel.variance(folder)
        self.parameters = folder(self.rows.parameters(self.y, self.inputs))

    def __call__(self, eta: TensorVariable | Array) -> TensorVariable:
        return self.rows.logp_given(pt.as_tensor(eta), self.y, self.parameters)

    @cached_property
    def mode(self) -> list[TensorVariable]:
        """The mode of η, and the variances of Laplace's sites there."""
        block, kernel = self.block, self.block.kernel
        prior = EvidenceInputs(None, block.mean[None], kernel.white, None, kernel.slots)
        inputs = laplace_inputs(prior, pt.constant(self.variance), self.rows, self.y, self.inputs)
        flat = self.folder([pt.as_tensor(each) for each in inputs.flat()])
        sites = Sites(*LaplaceSites(kernel.options, self.rows, rough=True)(*flat))
        return self.folder([sites.mean, sites.variances])


class StandIn:
    """A Gaussian in the place of a likelihood: a quadratic in each row's linear predictor η.

    `around` is the mean and the variance of η that the quadratic is fitted over.

    `at_the_fit` evaluates a graph at parameters that go with those. The sites follow the
    likelihood's own parameters, unless they are `fixed` at those.
    """

    def __init__(
        self,
        block: Block,
        folder: Folder,
        law: RowLaw | None = None,
        around: tuple[Array, Array] | None = None,
        at_the_fit: Callable[[TensorVariable], Array] | None = None,
        fixed: bool = False,
    ) -> None:
        self.block, self.law, self.around, pattern = block, law, around, None
        if law is None or around is None:
            values, variances = pt.constant(block.y), pt.square(block.sd)
        else:
            # These three points give the mean slope and curvature over a normal η, to fifth order.
            centre, step = around[0], np.sqrt(3 * around[1])
            below, middle, above = (law(centre + side * step) for side in (-1, 0, 1))
            slope, bend = (above - below) / (2 * step), (above + below - 2 * middle) / step**2
            is_usable = ~(pt.isnan(bend) | pt.isinf(bend))
            variances = 1 / pt.maximum(pt.switch(is_usable, -bend, 0), 1 / (_WIDEST * law.variance))
            slope = pt.switch(is_usable, slope, 0)
            if at_the_fit and fixed:
                slope, variances = (pt.constant(at_the_fit(x)) for x in (slope, variances))
            is_reducible = block.kernel.fixed_features is not None and block.kernel.has_no_white
            if at_the_fit and is_reducible and not isinstance(folder([variances])[0], Constant):
                # Sites that move by one factor let the features be reduced once.
                pattern = at_the_fit(variances)
                factor = (1 / pattern).sum() / (1 / variances).sum(keepdims=True)
                variances = factor * pattern
            values = centre + variances * slope
        self.values, self.variances = folder([values, variances])
        self.covariance = NoisyCovariance(
            block.kernel, self.variances if pattern is None else factor, folder, pattern
        )

    def log_weight(self, eta: TensorVariable) -> TensorVariable:
        assert self.law is not None
        own = (self.values - eta) ** 2 / self.variances + pt.log(2 * np.pi * self.variances)
        total = pt.sum(self.law(eta) + own / 2)
        return pt.switch(pt.isnan(total), -np.inf, total)

    def log_evidence(self) -> TensorVariable:
        """Return the log evidence: exact for a normal likelihood, and else weighted at the centre.

        Far from the η that they were fitted at, the quadratics overshoot. That weight undoes it.
        """
        if self.law is None:
            return self.covariance.log_density(self.values, self.block.mean)
        own, _, centre, _ = self._solved()
        return own + self.log_weight(centre)

    def _solved(self, *others: TensorVariable) -> tuple[TensorVariable, ...]:
        """Return the log evidence, log det(K + S), the mean of η, and S (K + S)⁻¹ others."""
        residuals = self.values - self.block.mean
        solved, log_determinant = self.covariance.solve(pt.stack([residuals, *others], 1))
        size = log_determinant + len(self.block.y) * np.log(2 * np.pi)
        own = -((residuals * solved[:, 0]).sum() + size) / 2
        scaled = self.variances[:, None] * solved
        return own, log_determinant, self.values - scaled[:, 0], scaled[:, 1:]

    def _left(self, noise: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return ε for these standard normals, and ỹ − η₀ − ε."""
        error = pt.sqrt(self.variances) * noise
        return error, self.values - self.block.eta.ravel() - error

    def draw(self, noise: TensorVariable) -> Draw:
        error, left = self._left(noise)
        own, log_determinant, centre, scaled = self._solved(self.values - self.block.mean - left)
        deviation = scaled[:, 0] - error
        # In units of √S the deviation is never longer than the normals, unless rounding is all
        # that is left of it, as at a prior sd of 1e16.
        length = sum((each**2).sum() for each in (noise, *self.block.normals))
        is_sound = (deviation**2 / self.variances).sum() < 2 * length
        return Draw(pt.switch(is_sound, own, -np.inf), log_determinant, centre, deviation)

    def estimate(self, noise: TensorVariable) -> Estimate:
        own, _, centre, deviation = self.draw(noise)
        first, second = (self.log_weight(centre + side * deviation) for side in (1, -1))
        log_evidence = own + pt.logaddexp(first, second) - np.log(2)
        return Estimate(log_evidence, first - second, centre, deviation)

    def shift(self, noise: TensorVariable) -> TensorVariable:
        """Return what must be added to ỹ for Matheron's rule to give the draw of `estimate`."""
        return pt.zeros(1)

    def log_joint(self, noise: TensorVariable) -> TensorVariable:
        """Return the evidence times one draw's weight, with a gradient in all the normals."""
        error, left = self._left(noise)
        eta = self.values - error - self.variances * self.covariance.solve_with_gradient(left)
        return self.covariance.log_density(self.values, self.block.mean) + self.log_weight(eta)

    @property
    def _basis(self) -> Array | None:
        """The whitened rows' directions that say anything of the normals, if they are few."""
        return self.covariance.basis if self.block.kernel.has_no_white else None

    @property
    def equations(self) -> int:
        """How many `conditioning_step` solves. A normal likelihood needs noise in those alone."""
        return len(self.block.y) if self._basis is None else self._basis.shape[1]

    def conditioning_step(
        self, noise: TensorVariable, shift: TensorVariable, weights: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable, list[TensorVariable]]:
        """Return one step of Matheron's rule on the normals z, for η = mean + B z.

        The results are the misfit ỹ − η − ε − S a in units of √S, and then a and z after adding
        δ = (K + S)⁻¹ misfit and Bᵀδ. From a = 0 the first step is exact but for rounding, which
        further steps remove.
        """
        block, covariance, S = self.block, self.covariance, self.variances
        left = self.values + shift - block.eta.ravel()
        if self._basis is None:
            misfit = left - pt.sqrt(S) * noise - S * weights
            step = by_row = covariance.solve(misfit[:, None])[0][:, 0]
        else:
            basis, S = self._basis / covariance.sd, covariance.noise
            error = pt.sqrt(S) * (noise if self.law is None else noise @ self._basis)
            misfit = left @ basis - error - S * weights
            step = covariance.solve_inside(misfit[:, None])[0][:, 0]
            by_row = basis @ step
        known = {block.eta: by_row.reshape(block.eta.type.shape)}
        moves = pt.grad(None, block.normals, known_grads=known, disconnected_inputs="ignore")
        moved = [z + move for z, move in zip(block.normals, moves, strict=True)]
        after, *moved = without_unused_gradients([weights + step, *moved])
        return abs(misfit / pt.sqrt(S)).max(), after, moved
