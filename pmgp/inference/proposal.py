"""Proposals for the independence sampler: mixtures of Student-t, fitted to weighted points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg, special

Array = np.ndarray

_DF, _MOST_PARTS, _EM_STEPS = 10.0, 6, 15
_SKEWS, _POWERS = np.linspace(-0.9, 0.9, 13), np.array([0.5, 0.65, 0.8, 1.0])


@dataclass(frozen=True)
class Warp:
    """Each coordinate's map to sinh(power · asinh(u) − skew), for u = (x − centre) / scale.

    It makes a skewed or heavy-tailed margin nearly normal (Jones and Pewsey, 2009).
    """

    centre: Array | float = 0.0
    scale: Array | float = 1.0
    skew: Array | float = 0.0
    power: Array | float = 1.0

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return the image of each entry, and the log of its slope."""
        u = (x - self.centre) / self.scale
        inner = self.power * np.arcsinh(u) - self.skew
        return np.sinh(inner), np.log(self.power * np.cosh(inner) / (self.scale * np.hypot(1, u)))

    def backward(self, y: Array) -> Array:
        return self.centre + self.scale * np.sinh((np.arcsinh(y) + self.skew) / self.power)

    @classmethod
    def fitted(cls, points: Array, weights: Array) -> Warp:
        """Return the maps under which each margin is most likely normal, from a grid."""
        quartiles = np.quantile(
            points, [0.16, 0.5, 0.84], 0, weights=weights, method="inverted_cdf"
        )
        centre, scale = quartiles[1], np.maximum(quartiles[2] - quartiles[0], 1e-12)
        grid = [(skew, power) for skew in _SKEWS for power in _POWERS]
        scores = []
        for skew, power in grid:
            y, log_slope = cls(centre, scale, skew, power).forward(points)
            scores.append(
                weights @ log_slope - np.log(weights @ (y - weights @ y) ** 2 + 1e-300) / 2
            )
        return cls(centre, scale, *np.array(grid)[np.argmax(scores, axis=0)].T)


@dataclass(frozen=True)
class Student:
    """A Student-t with the scale matrix root rootᵀ, in the coordinates of `warp`."""

    centre: Array
    root: Array
    df: float = _DF
    warp: Warp | None = None

    def squares(self, y: Array) -> Array:
        return np.sum(((y - self.centre) @ linalg.inv(self.root).T) ** 2, axis=1)

    def log_density_at(self, squares: Array) -> Array:
        half, size = self.df / 2, len(self.centre)
        constant = special.gammaln(half + size / 2) - special.gammaln(half)
        constant -= size / 2 * np.log(np.pi * self.df) + np.linalg.slogdet(self.root)[1]
        return constant - (half + size / 2) * np.log1p(squares / self.df)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        normals = rng.standard_normal((count, len(self.centre))) @ self.root.T
        y = self.centre + normals * np.sqrt(self.df / rng.chisquare(self.df, (count, 1)))
        return y if self.warp is None else self.warp.backward(y)


@dataclass(frozen=True)
class Mixture:
    parts: Sequence[Student]
    shares: Array = field(default_factory=lambda: np.ones(1))

    @classmethod
    def of(cls, *weighted: tuple[float, Mixture]) -> Mixture:
        shares = np.concatenate([weight * each.shares for weight, each in weighted])
        return cls([part for _, each in weighted for part in each.parts], shares / shares.sum())

    def log_density(self, points: Array) -> Array:
        images: dict[int, tuple[Array, Array]] = {id(None): (points, np.zeros((1, 1)))}
        logs = []
        for part, share in zip(self.parts, self.shares, strict=True):
            if part.warp is not None and id(part.warp) not in images:
                images[id(part.warp)] = part.warp.forward(points)
            y, log_slopes = images[id(part.warp)]
            logs.append(
                np.log(share) + part.log_density_at(part.squares(y)) + log_slopes.sum(axis=1)
            )
        return np.logaddexp.reduce(logs, axis=0)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        counts = rng.multinomial(count, self.shares)
        parts = [part.draw(own, rng) for part, own in zip(self.parts, counts, strict=True)]
        return rng.permutation(np.vstack(parts))

    def widened(self) -> Mixture:
        """Return this mixture with heavy tails, which keep the importance weights bounded."""
        return replace(self, parts=[replace(x, root=1.5 * x.root, df=3.0) for x in self.parts])


def effective_share(log_weights: Array) -> float:
    """Return the share of the points that equal weights would need to say as much."""
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / np.sum(special.softmax(log_weights) ** 2) / len(log_weights))


def tamed(log_weights: Array, least: int) -> Array:
    """Return weights that add up to 1, with the largest cut down to the `least`-th."""
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    return special.softmax(np.minimum(log_weights, finite[-min(least, len(finite))]))


def _covariance(y: Array, weights: Array) -> Array:
    centred = y - weights @ y / weights.sum()
    return (weights[:, None] * centred).T @ centred / weights.sum()


def fitted(points: Array, weights: Array, modes: Mixture, rng: np.random.Generator) -> Mixture:
    """Return a mixture by weighted maximum likelihood, with as many parts as the points support.

    With several `modes`, each gets a mixture of its own, from the points that are likeliest its.
    """
    if len(modes.parts) == 1:
        return _fitted_to_one(points, weights, rng)
    nearest = np.argmax([x.log_density_at(x.squares(points)) for x in modes.parts], axis=0)
    found = []
    for place, part in enumerate(modes.parts):
        own = weights * (nearest == place)
        enough = own.sum() ** 2 > 3 * (len(part.centre) + 2) * np.sum(own**2)
        mixture = _fitted_to_one(points, own / own.sum(), rng) if enough else Mixture([part])
        found.append((own.sum() + 0.005, mixture))
    return Mixture.of(*found)


def _fitted_to_one(points: Array, weights: Array, rng: np.random.Generator) -> Mixture:
    """Expectation-maximisation, with each part's scale shrunk towards that of all the points."""
    matters = weights > 1e-4 * weights.max()
    points, weights = points[matters], weights[matters] / weights[matters].sum()
    warp, size, worth = Warp.fitted(points, weights), points.shape[1], 1 / np.sum(weights**2)
    y = warp.forward(points)[0]
    overall = _covariance(y, weights)
    overall += np.diag(np.diag(overall) * size / worth + 1e-12)
    count = int(np.clip(worth / (3 * size * (size + 3)), 1, _MOST_PARTS))
    centres = rng.choice(y, count, replace=False, p=weights)
    parts = [Student(each, linalg.cholesky(overall, lower=True)) for each in centres]
    shares, borrowed = np.full(count, 1 / count), (size + 2) / worth
    for _ in range(_EM_STEPS if count > 1 else 4):
        squares = np.array([part.squares(y) for part in parts])
        logs = [part.log_density_at(own) for part, own in zip(parts, squares, strict=True)]
        owned = weights * special.softmax(np.log(shares)[:, None] + logs, axis=0) + 1e-300
        totals, parts = owned.sum(axis=1), []
        for own, total in zip(owned * (_DF + size) / (_DF + squares), totals, strict=True):
            scale = (own.sum() * _covariance(y, own) + borrowed * overall) / (total + borrowed)
            parts.append(Student(own @ y / own.sum(), linalg.cholesky(scale, lower=True)))
        shares = (totals + 0.01) / (totals + 0.01).sum()
    return Mixture([replace(part, warp=warp) for part in parts], shares)
