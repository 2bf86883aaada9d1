"""Errors and warnings that callers may want to tell apart."""

from __future__ import annotations

import warnings
from pathlib import Path


class JitterWarning(UserWarning):
    """Noise had to be added before the covariance would factor.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = pmgp.ConjugateGP(cov_func=smooth).condition(np.linspace(0, 1, 30), np.ones(30), 0)
    >>> pmgp.JitterWarning in [each.category for each in caught]
    True
    """


class MissingDataWarning(UserWarning):
    """Some values of y are NaN, and their rows count as not observed.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = pmgp.ConjugateGP(cov_func=rough).condition([0, 1, 2], [1, np.nan, 0], 0.2)
    >>> pmgp.MissingDataWarning in [each.category for each in caught]
    True
    """


class TooLargeError(ValueError, MemoryError):
    """The job cannot fit in memory. Nothing was allocated."""


class InvalidKernelError(ValueError):
    """These parameter values, with these data, do not give a usable covariance."""


class NotPositiveDefiniteError(InvalidKernelError):
    """The covariance of the observations does not factor."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that called pmgp."""
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parent),))
