"""Moments and bands of a function of f, such as a rate or a probability."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.interpreter import interpret

Array = np.ndarray

# The trapezoid rule on a normal density, in sds. Half of its nodes give the check on it.
_NODES = np.linspace(-9, 9, 49)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
# Where that fails, adaptive Gauss-Lobatto quadrature runs out to where the density underflows.
_FURTHEST, _FIRST_PANELS, _MOST_HALVINGS, _MOST_PANELS = 38.0, 38, 45, 2000
_LOBATTO = np.r_[-1, special.roots_jacobi(7, 1, 1)[0], 1]
_LOBATTO_WEIGHTS = 2 / (72 * special.eval_legendre(8, _LOBATTO) ** 2)
_TOLERANCE = 1e-8
# The function may be undefined on this share of the probability, as a Box-Cox inverse is far below.
_NEGLIGIBLE = 1e-6
_HELD_ENTRIES = 2**19

_NO_MEAN = (
    "transform has no {moment} that can be found at some of Xnew: {reason}. Apply the function to "
    "post.draw(Xnew), or if it is monotone, to the lower and upper of post.band(Xnew)."
)


class Transform:
    """A function g written in NumPy or in PyTensor, applied to each entry."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        if not callable(function):
            raise TypeError(f"transform is {function!r}. Pass a function, such as np.exp.")
        self.function: Callable[[Array], Array] = function
        with np.errstate(all="ignore"):
            tried = function(np.array([0.25, 0.5]))
        if isinstance(tried, Variable):
            if unknowns([tried]):
                raise ValueError(
                    "transform uses a random variable. Put that into mean_func or cov_func, or "
                    "apply it to post.draw(Xnew)."
                )
            f = pt.dvector()
            self.function = interpret([f], function(f))
        whole, part = (self._applied(np.array(x)) for x in ([0.25, 0.5, 2.0], [0.5, 0.25]))
        if whole.shape != (3,) or not np.allclose(whole[1::-1], part, equal_nan=True):
            raise ValueError(
                "transform must give one value for each that it gets, from that one alone, as "
                "np.exp does. Apply anything else to post.draw(Xnew)."
            )

    def _applied(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(values), float)

    def __call__(self, values: Array) -> Array:
        return self._applied(values.ravel()).reshape(values.shape)

    def moments(self, means: Array, scales: Array, df: Array, count: int = 2) -> Array:
        """Return E g(f), and with a `count` of 2 Var g(f), for each f ~ N(mean, scale²)."""
        if np.isfinite(df).any():
            reason = "with scale_prior the posterior is Student-t, whose tails may be too heavy"
            raise ValueError(_NO_MEAN.format(moment="mean", reason=reason))
        flat, step = (means.ravel(), scales.ravel()), _HELD_ENTRIES // len(_NODES)
        found = np.empty((count, means.size))
        with np.errstate(all="ignore"):
            for some in (slice(start, start + step) for start in range(0, means.size, step)):
                found[:, some] = self._moments(flat[0][some], flat[1][some], count)
        return found.reshape(count, *means.shape)

    def _moments(self, means: Array, sds: Array, count: int) -> Array:
        values, found = self(means + sds * _NODES[:, None]), np.zeros((count, len(means)))
        for power in range(1, count + 1):
            terms = _WEIGHTS[:, None] * (values - found[0]) ** power
            found[power - 1], size = terms.sum(axis=0), np.abs(terms).sum(axis=0)
            # Deviations from the mean hold no more digits than the values do.
            size += (power > 1) * 1e-7 * np.sqrt(size) * np.abs(found[0]) + 1e-20 * found[0] ** 2
            coarse = 2 * terms[::2].sum(axis=0)
            error = abs(found[power - 1] - coarse) + np.abs(terms[[0, -1]]).sum(axis=0)
            is_hard = ~((error <= _TOLERANCE * size) & (size < np.inf)) & (sds > 0)
            hard = np.flatnonzero(is_hard)
            for some in (hard[start : start + 1000] for start in range(0, len(hard), 1000)):
                centre = found[0, some] if power > 1 else np.zeros(len(some))
                found[power - 1, some] = self._adaptive(means[some], sds[some], centre, power)
        if not np.isfinite(found).all():
            raise ValueError(_NO_MEAN.format(moment="mean", reason="it is not finite there"))
        return found

    def _adaptive(self, means: Array, sds: Array, centres: Array, power: int) -> Array:
        """Return E (g(f) − centre)^power, halving each panel until its halves agree with it."""
        count, moment = len(means), "mean" if power == 1 else "sd"

        def integrals(owner: Array, middle: Array, half: float) -> tuple[Array, Array]:
            """Return each panel's share, and the probability in it where g is not a number."""
            z = middle + half * _LOBATTO[:, None]
            root = np.exp(-(z**2) / (2 * power)) / (2 * np.pi) ** (0.5 / power)
            terms = ((self(means[owner] + sds[owner] * z) - centres[owner]) * root) ** power
            defined, weights = np.isfinite(terms), half * _LOBATTO_WEIGHTS
            return weights @ np.where(defined, terms, 0.0), weights @ (root**power * ~defined)

        half = _FURTHEST / _FIRST_PANELS
        owner = np.repeat(np.arange(count), _FIRST_PANELS)
        middle = np.tile(half * np.arange(1 - _FIRST_PANELS, _FIRST_PANELS, 2), count)
        whole, lost = integrals(owner, middle, half)
        sizes, overflows = np.abs(whole).reshape(count, -1), lost.reshape(count, -1) > 0
        # The integrand must have died out before the range ends, or g overflows.
        ends = self(means[:, None] + sds[:, None] * middle.reshape(count, -1))
        is_last = np.pad(np.isinf(ends) & overflows, ((0, 0), (1, 1)), constant_values=True)
        outermost = np.sum(sizes, axis=1, where=is_last[:, 2:] | is_last[:, :-2])
        if np.any(outermost > _TOLERANCE * sizes.sum(axis=1) + 1e-250):
            raise ValueError(
                _NO_MEAN.format(moment=moment, reason="it grows too fast in the tails")
            )
        total, undefined, allowed = *np.zeros((2, count)), _TOLERANCE * sizes.sum(axis=1) / 10
        allowed += (power > 1) * 1e-15 * np.sqrt(sizes.sum(axis=1)) * np.abs(centres)
        for _ in range(_MOST_HALVINGS):
            half, middles = half / 2, np.add.outer([-half / 2, half / 2], middle)
            found = integrals(np.tile(owner, 2), middles.ravel(), half)
            halves, lost = (each.reshape(2, -1) for each in found)
            done = np.abs(halves.sum(axis=0) - whole) <= allowed[owner]
            total += np.bincount(owner[done], halves.sum(axis=0)[done], count)
            undefined += np.bincount(owner[done], lost.sum(axis=0)[done], count)
            owner, middle = np.tile(owner[~done], 2), middles[:, ~done].ravel()
            whole = halves[:, ~done].ravel()
            if not 0 < len(owner) <= _MOST_PANELS * count:
                break
        if len(owner):
            raise ValueError(
                _NO_MEAN.format(moment=moment, reason="its integral does not converge")
            )
        if np.any(undefined > _NEGLIGIBLE):
            reason = f"it is undefined with a probability of {undefined.max():.2g}"
            raise ValueError(_NO_MEAN.format(moment=moment, reason=reason))
        return total

    def edges(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return g(lower) and g(upper) in order, for a monotone g."""
        values = self(np.linspace(lower, upper, 17))
        steps, rounding = np.diff(values, axis=0), 1e-12 * np.abs(values[1:])
        if np.isnan(values).any() or (np.any(steps > rounding) and np.any(steps < -rounding)):
            raise ValueError(
                "transform must be defined, and monotone, across the band. For any other function, "
                "use post.predict(Xnew, transform=...), or apply it to post.draw(Xnew)."
            )
        return np.minimum(values[0], values[-1]), np.maximum(values[0], values[-1])
