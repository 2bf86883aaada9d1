"""What a user passes as `solver=`."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

# A metric that is stretched this much from the one that suits the kernel is worth replacing.
_STRETCH = 2.0
_FEWEST_FOR_NEW_POINTS = 60


@dataclass(frozen=True)
class Vecchia:
    """Approximate a GP on many scattered points, in time and memory that grow as n.

    The inputs are put in maximin order, and f at each is conditioned on its nearest earlier ones
    alone. It takes sums and products of stationary kernels, also by group, under any likelihood.
    Terms with finitely many features, such as `Constant` and `Spline`, stay exact.
    `pmgp.check_neighbors` measures the error.

    Parameters
    ----------
    neighbors
        How many inputs each is conditioned on. A new point is conditioned on twice as many. By
        default there are enough for these data, with 60 or more for a new point, and a warning says
        if no number will do.
    scales
        What to divide each column by before nearest neighbours are sought: one number for each
        column that the stationary kernels read, after any warp. Only their ratios matter. By
        default they follow the lengthscales, and any angle, of a quick fit when the model is built.

    Examples
    --------
    >>> X = np.random.default_rng(1).random((2000, 2))
    >>> field = pm.gp.cov.Matern32(2, ls=0.2)
    >>> near = pmgp.ConjugateGP(cov_func=field, solver=pmgp.Vecchia(neighbors=20))
    >>> near.condition(X, np.sin(6 * X[:, 0]), sigma=0.1)
    <Posterior: 2,000 rows, vecchia solver (approximate, 20 neighbors), hyperparameters: fixed>
    """

    neighbors: int | None = None
    scales: Any = None

    def __post_init__(self) -> None:
        count = self.neighbors
        if count is not None:
            if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
                raise ValueError(
                    f"neighbors is {count!r}. Pass a whole number from 1 up, or leave it out."
                )
            object.__setattr__(self, "neighbors", int(count))
        if self.scales is None:
            return
        try:
            scales = np.atleast_1d(np.asarray(self.scales, float))
        except (TypeError, ValueError):
            scales = np.zeros(0)
        if scales.ndim > 1 or not scales.size or not np.all((scales > 0) & (scales < np.inf)):
            raise ValueError(f"scales is {self.scales!r}. Pass a positive number for each column.")
        object.__setattr__(self, "scales", tuple(scales.tolist()))

    def __reduce__(self) -> tuple[object, ...]:
        return Vecchia, (self.neighbors, self.scales)


class Metric(NamedTuple):
    """A lag u, over the `scales`, has the squared length uᵀ · cosines · u."""

    scales: tuple[float, ...]
    cosines: tuple[tuple[float, ...], ...] = ()  # none, if the axes are at right angles

    def on(self, places: list[int]) -> Metric:
        """Return this metric on some of its axes. With no scales, all are 1."""
        if not self.scales:
            return Metric((1.0,) * len(places))
        cosines = tuple(tuple(self.cosines[i][j] for j in places) for i in places if self.cosines)
        return Metric(tuple(self.scales[i] for i in places), cosines)

    def stretch_from(self, other: Metric) -> float:
        """Return the ratio of the axes of the ellipse that the other's circles are to it."""
        ours, theirs = (
            np.array(x.cosines or np.eye(len(x.scales))) / np.outer(x.scales, x.scales)
            for x in (self, other)
        )
        squares = linalg.eigvalsh(ours, theirs)
        return float(np.sqrt(squares[-1] / squares[0])) if squares[0] > 0 else np.inf


class TermLayout(NamedTuple):
    term: int  # its index
    metric: Metric
    values: tuple[tuple[float, ...], ...]  # typical ones, of its scale and its leaves' parameters


@dataclass(frozen=True)
class Layout(Vecchia):
    """The option with all that fixes its neighbours. Traces and saved posteriors hold its bytes."""

    count: int = field(kw_only=True)  # of neighbours
    on_f: bool = field(kw_only=True)  # whether it approximates the prior, or else the density of y
    whole: Metric = field(kw_only=True)  # of the terms' sum, on its sorted axes
    own: tuple[TermLayout, ...] = field(kw_only=True)
    noise: float = field(kw_only=True)  # a row's typical noise variance

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (Layout,), vars(self)

    @property
    def new_count(self) -> int:
        """The neighbours of a new point. In a gap of the data it needs more than any row does."""
        return max(2 * self.count, 0 if self.neighbors else _FEWEST_FOR_NEW_POINTS)

    def is_far_from(self, other: Layout) -> bool:
        pairs = ((x.metric, y.metric) for x, y in zip(self.own, other.own, strict=True))
        return any(x.stretch_from(y) > _STRETCH for x, y in ((self.whole, other.whole), *pairs))

    def as_bytes(self) -> bytes:
        return json.dumps([self.count, self.on_f, self.noise, self.whole, self.own]).encode()

    @classmethod
    def from_bytes(cls, option: Vecchia, record: bytes) -> Layout:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        count, on_f, noise, whole, own = frozen(json.loads(record))
        own = tuple(TermLayout(term, Metric(*metric), values) for term, metric, values in own)
        given = option.neighbors, option.scales
        return cls(*given, count=count, on_f=on_f, noise=noise, whole=Metric(*whole), own=own)

    @property
    def outline(self) -> list[object]:
        """What two layouts of one kernel and one option have in common."""
        sizes = ((x.term, len(x.metric.scales), *map(len, x.values)) for x in self.own)
        given = self.neighbors and self.count, self.scales and self.whole.scales
        return [len(self.whole.scales), *given, *sizes]
