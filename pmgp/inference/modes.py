"""Finds the modes of a log density, and its curvature there, from values alone.

All the searches take their steps together, so that the density is asked for few, large batches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Array = np.ndarray
type LogDensity = Callable[[Array], Array]

# Differences are taken this many sds apart.
_STEP = 0.1
_LENGTHS = np.array([2.0, 1.0, 0.4, 0.1])
_MOST_STEPS, _LONGEST_STEP = 40, 8.0
# A mode with this much less log mass than the best is negligible.
_NEGLIGIBLE = 14.0
_SCAN_POINTS, _MOST_OTHERS = 240, 6


@dataclass
class Peak:
    """The normal approximation has the covariance root rootᵀ."""

    point: Array
    root: Array
    value: float = -np.inf
    found: bool = False

    @property
    def log_mass(self) -> float:
        return self.value + np.linalg.slogdet(self.root)[1]

    def distance(self, point: Array) -> float:
        return float(np.linalg.norm(np.linalg.solve(self.root, point - self.point)))


def _stencil(size: int) -> Array:
    eye, (i, j) = np.eye(size), np.triu_indices(size, 1)
    return _STEP * np.vstack([eye, -eye, eye[i] + eye[j]])


def _newton_step(mode: Peak, values: Array) -> Array:
    """Move the root to the curvature that the stencil shows, and return Newton's step."""
    size = len(mode.point)
    if not np.isfinite(values).all():
        mode.root = mode.root / 10
        return np.zeros(size)
    up, down, both = np.split(values - mode.value, [size, 2 * size])
    curvature, (i, j) = np.diag(up + down), np.triu_indices(size, 1)
    curvature[i, j] = curvature[j, i] = both - up[i] - up[j]
    precisions, axes = np.linalg.eigh(-curvature / _STEP**2)
    scales = np.clip(abs(precisions), 0.1, 1e8) ** -0.5
    step = (up - down) / (2 * _STEP) @ axes * scales
    length = np.linalg.norm(step)
    mode.root = mode.root @ axes * scales
    mode.found = bool(length < 0.15 and precisions.min() > 0.3 and precisions.max() < 3)
    # Far from the mode a long step is right, so it is cut only where the curvature is not trusted.
    longest = np.inf if precisions.min() > 0.1 else _LONGEST_STEP
    return mode.root @ step * min(1.0, longest / max(length, 1e-300))


def _without_repeats(modes: Sequence[Peak]) -> list[Peak]:
    kept: list[Peak] = []
    for mode in sorted(modes, key=lambda each: -each.value):
        if all(
            better.distance(mode.point) > 2 or mode.distance(better.point) > 2 for better in kept
        ):
            kept.append(mode)
    return kept


def climb(log_density: LogDensity, modes: Sequence[Peak]) -> list[Peak]:
    """Return the distinct modes that these starts lead to, the one with the most mass first."""
    stencil = _stencil(len(modes[0].point))
    for mode, value in zip(modes, log_density(np.array([x.point for x in modes])), strict=True):
        mode.value, mode.found = value, not len(stencil)
    modes = [each for each in modes if np.isfinite(each.value)]
    for _ in range(_MOST_STEPS):
        if not (moving := [each for each in modes if not each.found]):
            break
        around = log_density(np.vstack([x.point + stencil @ x.root.T for x in moving]))
        steps = map(_newton_step, moving, around.reshape(len(moving), -1))
        tried = np.array(
            [x.point + np.outer(_LENGTHS, step) for x, step in zip(moving, steps, strict=True)]
        )
        values = log_density(tried.reshape(-1, tried.shape[2])).reshape(len(moving), -1)
        for mode, points, own in zip(moving, tried, values, strict=True):
            if own.max() > mode.value:
                mode.point, mode.value = points[own.argmax()], own.max()
            elif not mode.found:
                mode.root = mode.root / 4
        modes = _without_repeats(modes)
    best = max((each.log_mass for each in modes), default=0.0)
    return sorted((x for x in modes if x.log_mass > best - _NEGLIGIBLE), key=lambda x: -x.log_mass)


def search(log_density: LogDensity, first: Peak, spread: Array, count: int) -> list[Peak]:
    """Return the modes from `first`, and from up to `count` of the points in `spread`.

    Those are good points that are far from each other. Then come the best mode's mirror images,
    and the peaks along each coordinate.
    """
    values, centre, sds = log_density(spread), np.median(spread, axis=0), scales_of(spread)
    good = spread[np.argsort(-values)[: max(np.isfinite(values).sum() // 3, 1)]]
    starts = [first.point, good[0]]
    while len(starts) <= min(count, len(good)):
        gaps = np.linalg.norm((good[:, None] - np.array(starts)) / sds, axis=2).min(axis=1)
        starts.append(good[gaps.argmax()])
    root = np.diag(0.3 * sds)
    if not (modes := climb(log_density, [first, *(Peak(each, root) for each in starts[1:])])):
        return modes
    others = _mirrored(log_density, modes[0], centre) + _along_axes(log_density, modes[0], spread)
    others = [each for each in others if all(x.distance(each.point) > 6 for x in modes)]
    return climb(log_density, [*modes, *others[:_MOST_OTHERS]]) if others else modes


def _mirrored(log_density: LogDensity, best: Peak, centre: Array) -> list[Peak]:
    """Return a mode's mirror images that are nearly as high: the data may not tell a sign."""
    flips = 1 - 2 * np.vstack([np.eye(len(centre)), np.ones(len(centre))])
    images = [Peak(x * best.point, x[:, None] * best.root) for x in flips]
    images += [Peak(centre + x * (best.point - centre), x[:, None] * best.root) for x in flips]
    values = log_density(np.array([each.point for each in images]))
    return [x for x, value in zip(images, values, strict=True) if value > best.value - _NEGLIGIBLE]


def _along_axes(log_density: LogDensity, best: Peak, spread: Array) -> list[Peak]:
    """Return the peaks on lines through a mode, one for each coordinate, the highest first."""
    count, centre = max(_SCAN_POINTS // len(best.point), 30), np.median(spread, axis=0)
    ticks = centre + np.outer(np.sinh(np.linspace(-2.3, 2.3, count)), scales_of(spread))
    ticks = np.sort(np.vstack([ticks, best.point]), axis=0)
    lines = np.where(np.eye(len(best.point), dtype=bool)[:, None], ticks, best.point)
    values = log_density(lines.reshape(-1, len(best.point))).reshape(len(lines), -1)
    middle = values[:, 1:-1]
    is_peak = (middle > values[:, :-2] + 1e-3) & (middle > values[:, 2:] + 1e-3)
    return [Peak(each, best.root) for each in lines[:, 1:-1][is_peak][np.argsort(-middle[is_peak])]]


def scales_of(points: Array) -> Array:
    """Return each coordinate's sd, from its quartiles."""
    low, high = np.quantile(points, [0.25, 0.75], axis=0)
    return np.maximum((high - low) / 1.35, 1e-12)
