"""Checks that a kernel's numbers fit its form and make a valid covariance."""

from __future__ import annotations

import numpy as np
from scipy import linalg

from pmgp.algebra.covariance import matrix
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Points, Role
from pmgp.errors import InvalidKernelError

# An eigenvalue below this share of the mean variance is no rounding error.
CLEARLY_NEGATIVE = -1e-6


def check_kernel(terms: tuple[KernelTerm, ...], points: Points) -> None:
    """Raise if the kernel is unusable at these points. Each check relies on those before it."""
    check_shapes(terms, points)
    check_values(terms, points)
    check_semidefinite(terms, points)


def check_shapes(terms: tuple[KernelTerm, ...], points: Points) -> None:
    """Raise if an array has a shape that the compiled loops would read past."""
    n = len(points)
    for leaf in leaves_of(terms):
        if points.roles[leaf.slot] is Role.ROWS and len(points.values[leaf.slot]) != n:
            raise ValueError(
                f"A function inside {leaf.name} returned {len(points.values[leaf.slot])} rows for "
                f"{n} inputs. Return one row for each input."
            )
        for name, slot in zip(leaf.parameter_names, leaf.parameters, strict=True):
            size = points.values[slot].size
            allowed = (1, leaf.width) if name in leaf.by_column else (1,)
            if name not in leaf.matrices and size not in allowed:
                raise ValueError(
                    f"{leaf.name} has {size} values of {name} for {leaf.width} column(s). Pass "
                    f"one value{', or one for each active column' * (len(allowed) > 1)}."
                )


def check_values(terms: tuple[KernelTerm, ...], points: Points) -> None:
    """Raise if a number is one that no kernel can use."""
    for term in terms:
        if not np.isfinite(points.scale(term)):
            raise InvalidKernelError(f"The scale of {term.name} is {points.scale(term)}.")
    for leaf in leaves_of(terms):
        if not np.isfinite(points.values[leaf.slot]).all():
            raise InvalidKernelError(
                f"{leaf.name} gives NaN or infinity at these inputs. Check its hyperparameters, "
                "and that any group is a position in the vectors that go by group."
            )
        for name, slot in zip(leaf.parameter_names, leaf.parameters, strict=True):
            value = points.values[slot]
            if np.isnan(value).any() or (name not in leaf.may_be_zero and not value.all()):
                raise InvalidKernelError(f"{leaf.name} has {name}={value}. Pass a positive number.")


def has_negative_scale(terms: tuple[KernelTerm, ...], points: Points) -> bool:
    return any(points.values[term.scale] < 0 for term in terms)


def check_semidefinite(
    terms: tuple[KernelTerm, ...], points: Points, most_rows: int = 1000
) -> None:
    """Raise if the kernel is clearly not positive semi-definite on a spread of the rows.

    Sums and products of valid leaves with positive scales need no look.
    """
    doubtful = not all(leaf.is_always_valid for leaf in leaves_of(terms))
    if not doubtful and not has_negative_scale(terms, points):
        return
    rows = points.take(np.unique(np.linspace(0, len(points) - 1, most_rows).astype(np.intp)))
    K = matrix(terms, rows, rows)
    limit = CLEARLY_NEGATIVE * np.abs(np.diag(K)).mean()
    if not np.isfinite(K).all():
        raise InvalidKernelError("cov_func gives NaN or infinity. Check its hyperparameters.")
    advice = "pmgp.cov.check(cov_func, X) shows where it fails."
    if np.any(limit > K - K.T):
        raise InvalidKernelError(f"cov_func is not symmetric, so it is no covariance. {advice}")
    try:
        np.linalg.cholesky(K - (limit - 1e-300) * np.eye(len(K)))
    except np.linalg.LinAlgError:
        raise InvalidKernelError(
            "cov_func is not positive semi-definite: on X it has the eigenvalue "
            f"{np.linalg.eigvalsh(K)[0]:.3g}. Use positive scales, and Cosine on one column only. "
            + advice
        ) from None


def with_cholesky_factor(covariance: np.ndarray) -> np.ndarray:
    """Return a semi-definite matrix, (m, m), with its diagonal raised past its rounding error.

    The result factors even with m ε of each variance taken off, so any LAPACK will factor it.
    """
    covariance, rounding = (covariance + covariance.T) / 2, len(covariance) * np.finfo(float).eps
    variances, shift = np.diag(covariance), 0.0
    while np.isfinite(covariance).all():
        trial = covariance + np.diag(shift - rounding * (variances + shift))
        if not linalg.lapack.dpotrf(trial, overwrite_a=True)[1]:
            break
        shift = 8 * shift or 2 * rounding * variances.max() or 1e-300
    return covariance + np.diag(np.full(len(covariance), shift))
