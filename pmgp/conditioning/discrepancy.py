"""How far an approximate solver's results are from those of a better one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmgp.algebra.form import NOISE, Form
from pmgp.algebra.points import Points, Target
from pmgp.conditioning.conditioned import Conditioned
from pmgp.errors import InseparableError
from pmgp.solvers.choice import Requested
from pmgp.solvers.observations import Observations
from pmgp.solvers.planner import Planner

Array = np.ndarray

# The largest acceptable change: of the means, in sds; of the sds; and of a row's evidence.
LIMITS = 0.1, 0.03, 0.01
# An sd below this share of the prior's is rounding error, at an input that is known exactly.
_KNOWN = 1e-5


class Discrepancy(NamedTuple):
    """An approximation against a better result. Arrays are by point and replicate."""

    rows: int
    log_evidence: float
    means: Array  # in the better result's sds
    sds: Array  # the approximate over the better one, less 1

    @property
    def shares(self) -> Array:
        """The three changes, as shares of their `LIMITS`."""
        spreads = (np.sqrt(np.sum(x**2) / max(x.size, 1)) for x in (self.means, self.sds))
        return np.array([*spreads, abs(self.log_evidence) / self.rows]) / LIMITS


def on_rows(data: Observations, rows: Array) -> Observations:
    kept = np.isfinite(data.y[:, rows]).any(axis=1)
    return replace(
        data,
        y=data.y[:, rows][kept],
        mean=np.broadcast_to(data.mean, data.y.shape)[:, rows][kept],
        noise=data.noise[rows] if len(data.noise) > 1 else data.noise,
        points=data.points.take(rows),
    )


class Results:
    """One solver's posterior at some new points."""

    def __init__(
        self, form: Form, solver: Requested, data: Observations, new: Points, slack: float = 1.0
    ) -> None:
        self.planner, self.data, self.new = Planner(form, solver), data, new
        self.planner.slack = slack
        self._conditioned = Conditioned(self.planner, data)
        self._moments: dict[frozenset[int], tuple[Array, Array]] = {}

    @cached_property
    def log_evidence(self) -> float:
        return self._conditioned.log_evidence().sum()

    def moments(self, terms: frozenset[int]) -> tuple[Array, Array]:
        if terms not in self._moments:
            means, variances = self._conditioned.predict(Target(self.new, terms), "diagonal")
            self._moments[terms] = means, np.sqrt(variances * self._conditioned.scale[0][:, None])
        return self._moments[terms]

    @property
    def variance(self) -> float:
        """The mean variance of f at the new points, before any `scale_prior` factor."""
        sds = self.moments(frozenset(term.index for term in self.planner.form.terms))[1]
        return float(np.mean(sds**2 / self._conditioned.scale[0][:, None]))

    def against(self, better: Results) -> Iterator[Discrepancy]:
        """Yield the discrepancy of f, and then that of each of several approximated summands."""
        terms = [term for term in self.planner.form.terms if term.summand != NOISE]
        local = self.planner.method.approximated(self.planner.form.terms)
        prior = np.sqrt(sum(abs(self.data.points.scale(term)) for term in local))
        summands = sorted({term.summand for term in local} - {NOISE})
        parts = [[x for x in terms if x.summand == each] for each in summands if summands[1:]]
        for part in (terms, *parts):
            chosen = frozenset(term.index for term in part)
            with suppress(InseparableError), np.errstate(all="ignore"):
                (means, sds), (centres, spreads) = self.moments(chosen), better.moments(chosen)
                free = np.maximum(sds, spreads) > _KNOWN * prior
                spreads = np.maximum(spreads[free], _KNOWN * prior)
                found = Discrepancy(
                    int(np.isfinite(self.data.y).sum()),
                    better.log_evidence - self.log_evidence,
                    (centres - means)[free] / spreads,
                    sds[free] / spreads - 1,
                )
            yield found


def worst(found: Sequence[Discrepancy]) -> Discrepancy:
    """Return the means that move the most, with the sds that do."""
    means, sds = (max(found, key=lambda each: each.shares[i]) for i in range(2))
    return means._replace(sds=sds.sds)
