"""Errors and warnings that callers may want to tell apart."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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


class ConvergenceWarning(UserWarning):
    """The chains of `pmgp.sample` diverged or did not mix, so the draws may be wrong.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=pmgp.ConvergenceWarning):
    ...     idata = pmgp.sample(model=model, random_seed=1)
    """


class ApproximationWarning(UserWarning):
    """No setting of the approximation that was named is close enough on these data.

    Examples
    --------
    >>> import warnings
    >>> warnings.simplefilter("error", pmgp.ApproximationWarning)
    """


class RefitNeededError(ValueError):
    """Reweighting the draws cannot give the posterior with the new rows. Sample again.

    Examples
    --------
    >>> import arviz as az
    >>> idata = az.from_dict({"posterior": {"sigma": np.linspace(0.1, 0.5, 200)[None]}})
    >>> try:
    ...     gp.posterior(idata).update([1.0, 1.0], [-20, 20])
    ... except pmgp.RefitNeededError:
    ...     print("Time to refit.")
    Time to refit.
    """


class TooLargeError(ValueError, MemoryError):
    """The job cannot fit in memory. Nothing was allocated."""


class InvalidKernelError(ValueError):
    """These parameter values, with these data, do not give a usable covariance."""


class NotPositiveDefiniteError(InvalidKernelError):
    """The covariance of the observations does not factor."""


class InseparableError(ValueError):
    """An approximation gives only the sum of this part and some others."""


class Declined(Exception):
    """A solver, or a kind of kernel, does not offer this. The message says why, and what to do."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that called pmgp."""
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parent),))


# The first message of each kind, latest last. Repeating it lets Python show it only once.
_FAILURES: dict[str, str] = {}


@contextmanager
def shown_if_swallowed() -> Iterator[None]:
    """Warn of an exception on a sampler's thread, where nutpie would drop its message."""
    try:
        yield
    except Exception as error:
        if threading.current_thread() is not threading.main_thread():
            message = f"{type(error).__name__}: {error}"
            kind = re.sub(r"[\d.,e+-]+", "", message)
            _FAILURES[kind] = message = _FAILURES.pop(kind, message)
            warnings.warn(f"The log density raised {message}", RuntimeWarning, stacklevel=1)
        raise


def failure_in_sampling() -> str:
    """Say what the log density last raised on a sampler's thread, or how to find out."""
    if messages := list(_FAILURES.values()):
        return f"Remove the cause and sample again. The last was {messages[-1]}"
    return 'Sample again with nuts_sampler="pymc", which stops and shows the exception.'
