"""What is tried when a covariance loses too many digits: 32 of them, and only then jitter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.points import Points
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.solvers.seam import Plan

Array = np.ndarray

# Past this share of the kernel's variance, a failure to factor is no longer rounding error.
_MOST_JITTER = 1e-8


def jitter_ladder(plan: Plan, noise: Array) -> Iterator[float]:
    """Yield the relative amounts of jitter to try, smallest first."""
    least, most = plan.least_jitter(noise), max(_MOST_JITTER, plan.ample_jitter)
    powers = (10.0**power for power in itertools.count(round(np.log10(least))))
    yield from itertools.takewhile(lambda amount: amount < 10 * most, powers)
    raise InvalidKernelError(
        f"The covariance does not factor, even with {most:.0e} of the kernel's variance added, so "
        "cov_func is not positive semi-definite or has no variance. pmgp.cov.check(cov_func, X) "
        "shows where it fails."
    )


def rounded_variance(plan: Plan, points: Points) -> float:
    """Return the variance that jitter is a share of."""
    return diagonal(plan.rounded_terms or plan.terms, points).mean()


def in_enough_digits[T](plan: Plan, points: Points, work: Callable[[Points], T]) -> T:
    """Return `work` on these points in doubles, or else in double-doubles."""
    try:
        return work(points)
    except NotPositiveDefiniteError:
        if not plan.can_extend:
            raise
    return work(points.in_extended())
