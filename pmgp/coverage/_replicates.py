"""Simulates, fits and scores replicates, in whichever thread or process is asked to."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from scipy import special

from pmgp.coverage import _refits
from pmgp.coverage._analysis import Analysis, Truth, rounding, true_noise, truth_at
from pmgp.data.aliases import TableLike
from pmgp.data.labels import common_rows, row_labels
from pmgp.gp.base import whole_posterior
from pmgp.jit.threads import one_blas_thread
from pmgp.posterior import Posterior

Array = np.ndarray

# What a fit may raise on unlucky data. Anything else is a fault in the set-up, and ends the study.
_FIT_ERRORS = ValueError, ArithmeticError, RuntimeError


class ReplicateResult(NamedTuple):
    """One replicate. If `failure` says why it failed, it has nothing else."""

    error: Array = np.zeros(0)  # (m,) the mean less the truth
    width: Array = np.zeros(0)
    covered: Array = np.zeros(0)  # by the pointwise band
    all_covered: bool = False  # by the band that was asked for
    divergences: int = 0
    failure: str = ""


class SimulatedData(NamedTuple):
    X: Any
    y: Array
    seed: int  # for the fit and its band


@dataclass(frozen=True)
class Design:
    """Simulates data sets. Each depends only on the seed and the replicate's number."""

    X: Any  # inputs, or a function of a generator
    truth: Truth
    sigma: Any
    true_sigma: Any
    seed: int

    @cached_property
    def _fixed_values(self) -> Array:
        return truth_at(self.truth, self.X, "X")

    def simulate(self, replicate: int) -> SimulatedData:
        rng = np.random.default_rng([self.seed, replicate])
        X = self.X(rng) if callable(self.X) else self.X
        values = truth_at(self.truth, X, "X") if callable(self.X) else self._fixed_values
        common_rows({"X": row_labels(X), "true_sigma": row_labels(self.true_sigma)})
        sd = np.sqrt(true_noise(self.sigma, self.true_sigma, len(values)))
        return SimulatedData(
            X, values + sd * rng.standard_normal(len(values)), int(rng.integers(2**31))
        )


@dataclass(frozen=True)
class Study:
    """One coverage simulation: how its data are drawn and fitted, and which band is scored."""

    design: Design
    analysis: Analysis
    Xnew: TableLike
    wanted: Array  # the truth at Xnew
    prob: float
    widening: Mapping[str, Any] | None  # the options of a simultaneous band
    refit: str | None
    point: Mapping[str, Any] | None
    sample_kwargs: Mapping[str, Any]
    # If every replicate has the same band about its mean: a simultaneous one's half-width.
    alike: bool = False
    shared_half: Array | None = None

    @cached_property
    def _fitter(self) -> _refits.MapRefit | _refits.NutsRefit:
        first = self.analysis.regression(*self.design.simulate(0)[:2])
        if self.refit == "map":
            return _refits.MapRefit(self.analysis, first)
        return _refits.NutsRefit(self.analysis, first, self.sample_kwargs)

    def _outcome(
        self, mean: Array, pointwise: Array, band: Array, divergences: int = 0
    ) -> ReplicateResult:
        slack = rounding(self.wanted, mean)
        own, whole = (
            (lower - slack <= self.wanted) & (self.wanted <= upper + slack)
            for lower, upper in (pointwise, band)
        )
        return ReplicateResult(mean - self.wanted, band[1] - band[0], own, whole.all(), divergences)

    def _together(self, replicates: range) -> list[ReplicateResult]:
        """Fit many replicates in one solve, which fixed inputs and hyperparameters allow."""
        y = np.array([self.design.simulate(each).y for each in replicates])
        post = whole_posterior(self.analysis.regression(self.design.X, y), self.point)
        found, signs = post.predict(self.Xnew, progressbar=False), np.array([[-1], [1]])
        half = special.ndtri((1 + self.prob) / 2) * found["sd"].to_numpy()[0]
        wide = half if self.shared_half is None else self.shared_half
        means = found["mean"].to_numpy()
        return [self._outcome(mean, mean + signs * half, mean + signs * wide) for mean in means]

    def _band(self, post: Posterior, **options: Any) -> Array:
        band = post.band(self.Xnew, self.prob, progressbar=False, **options)
        return np.array([band["mean"], band["lower"], band["upper"]])

    def _alone(self, replicate: int) -> ReplicateResult:
        """Fit one replicate on its own."""
        X, y, seed = self.design.simulate(replicate)
        fitter = self._fitter if self.refit else None
        try:
            regression = self.analysis.regression(X, y)
            source, divergences = (
                fitter(np.array(regression.X), y, seed) if fitter else (self.point, 0)
            )
            post = whole_posterior(regression, source)
            band = pointwise = self._band(post)
            if self.widening is not None:
                band = self._band(post, simultaneous=True, random_seed=seed, **self.widening)
        except _FIT_ERRORS as error:
            return ReplicateResult(failure=f"{type(error).__name__}: {error}")
        return self._outcome(pointwise[0], pointwise[1:], band[1:], divergences)

    def run(self, replicates: range) -> list[ReplicateResult]:
        return self._together(replicates) if self.alike else list(map(self._alone, replicates))


_WORKER = threading.local()


def run_pickled(study: bytes, replicates: range) -> list[ReplicateResult]:
    """Run some replicates. Each thread keeps its latest study, and so compiles it once."""
    if getattr(_WORKER, "pickled", None) != study:
        _WORKER.study, _WORKER.pickled = cloudpickle.loads(study), study
    # The rounding of a BLAS call depends on its number of threads.
    with one_blas_thread:
        return _WORKER.study.run(replicates)
