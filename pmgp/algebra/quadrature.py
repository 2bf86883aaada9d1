"""Adaptive Gauss-Legendre quadrature of many functions at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import special

Array = np.ndarray
# Maps each panel's function number (P,) and nodes (P, nodes) to values (P, nodes) or (P, nodes, p).
type Integrand = Callable[[Array, Array], Array]

_TOLERANCE, _ROUNDING = 1e-13, 4 * np.finfo(float).eps
_FUNCTIONS_AT_ONCE, _PANELS_AT_ONCE = 1024, 1024
_MOST_LEVELS, _MOST_PANELS_EACH, _MOST_PANELS = 120, 2**14, 2**21


def unit_gauss(count: int) -> tuple[Array, Array]:
    nodes, weights = special.roots_legendre(count)
    return (nodes + 1) / 2, weights / 2


def _rules() -> tuple[Array, Array]:
    """Return nodes on [0, 1], with the weights of Gauss's rule and of Lobatto's as two rows.

    Lobatto's, the check, has nodes at the ends and the centre: no peak or jump can hide there.
    """
    gauss, weights = unit_gauss(16)
    lobatto = np.r_[-1.0, special.roots_jacobi(13, 1, 1)[0], 1.0]
    check = 1 / (15 * 14 * special.eval_legendre(14, lobatto) ** 2)
    both = np.array([np.r_[weights, 0 * check], np.r_[0 * weights, check]])
    return np.r_[gauss, (lobatto + 1) / 2], both


_NODES, _WEIGHTS = _rules()


def rounding_of_start(start: Array, length: Array) -> Array:
    """Return the share of `length` by which rounding moves the start of the interval."""
    return _ROUNDING * np.abs(start) / np.where(length > 0, length, np.inf)


def average(
    f: Integrand, grain: Array, name: str, panels: int = 1, least_size: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return each function's mean over [0, 1], (functions, p), and that of its absolute value.

    A panel is halved until two rules agree to 1e-13 of the latter (or of `least_size`), or to what
    rounding the nodes by `grain` would change.
    """
    least = np.broadcast_to(least_size, grain.shape)
    starts = range(0, len(grain), _FUNCTIONS_AT_ONCE)
    found = [_refine(f, first, grain, least, name, panels) for first in starts]
    return np.concatenate([each[0] for each in found]), np.concatenate([each[1] for each in found])


def _measure(f: Integrand, owners: Array, starts: Array, width: float) -> tuple[Array, ...]:
    """Return each panel's integral, error, integral of the magnitude, and range of values."""
    values = f(owners, starts[:, None] + width * _NODES).reshape(len(owners), len(_NODES), -1)
    rules = width * (_WEIGHTS @ values)
    error = np.abs(rules[:, 0] - rules[:, 1]).max(axis=1)
    size = width * (_WEIGHTS[0] @ np.abs(values)).max(axis=1)
    return rules[:, 0], error, size, np.ptp(values, axis=1).max(axis=1)


def _refine(
    f: Integrand, first: int, grain: Array, least: Array, name: str, panels: int
) -> tuple[Array, Array]:
    count, width = min(_FUNCTIONS_AT_ONCE, len(grain) - first), 1 / panels
    owners, starts = np.repeat(np.arange(count), panels), np.tile(np.arange(panels) * width, count)
    total, mass = np.zeros((count, 0)), np.zeros(count)
    for _ in range(_MOST_LEVELS):
        blocks = (slice(i, i + _PANELS_AT_ONCE) for i in range(0, len(owners), _PANELS_AT_ONCE))
        measured = [_measure(f, first + owners[each], starts[each], width) for each in blocks]
        value, error, size, span = map(np.concatenate, zip(*measured, strict=True))
        if not np.isfinite(error).all():
            raise ValueError(
                f"{name} gives NaN or infinity between lower and upper. Pass limits inside its "
                "domain."
            )
        scale = np.maximum(mass + np.bincount(owners, size, count), least[first : first + count])
        moved = grain[first + owners] + _ROUNDING * (starts + width)
        done = error <= _TOLERANCE * scale[owners] + moved * span + 1e-300
        total = total if total.size else np.zeros((count, value.shape[1]))
        np.add.at(total, owners[done], value[done])
        mass += np.bincount(owners[done], size[done], count)
        if done.all():
            return total, mass
        width /= 2
        owners = np.repeat(owners[~done], 2)
        starts = (starts[~done, None] + [0, width]).ravel()
        if len(owners) > _MOST_PANELS or np.bincount(owners).max() > _MOST_PANELS_EACH:
            break
    raise ValueError(
        f"The integral of {name} did not converge: it is too rough, or turns too often, between "
        "lower and upper. Pass shorter intervals, or take post.component of the other terms."
    )
