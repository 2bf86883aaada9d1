"""The greedy search over kernels."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from pymc.progress_bar import create_simple_progress

from pmgp.data.aliases import Duration, Seed, TableLike
from pmgp.jit.threads import one_blas_thread
from pmgp.posterior.results import check_count
from pmgp.search.candidate import Candidate, Fitted, fit
from pmgp.search.factors import base_kernels
from pmgp.search.moves import neighbours
from pmgp.search.result import KernelSearch, summarise
from pmgp.search.series import Series
from pmgp.solvers.memory import require_memory

_MOST_HARMONICS = 20
# A refit of the same kernel can gain this much from the optimiser's tolerance alone.
_LEAST_GAIN = 0.1


def search_kernel(
    X: TableLike,
    y: ArrayLike,
    *,
    time_unit: Duration | None = None,
    bases: Sequence[str] = ("smooth", "rough", "periodic", "linear"),
    max_steps: int = 5,
    restarts: int = 3,
    harmonics: int = 4,
    random_seed: Seed = 0,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> KernelSearch:
    """Search sums and products of base kernels for the one that best explains a series.

    It starts from noise around a constant. Each step fits every kernel that adds, changes or drops
    one term, and moves to the best. The score is the maximised log evidence less (log n)/2 for each
    hyperparameter, as in BIC. It stops when no step raises that.

    Parameters
    ----------
    X, y, time_unit
        One column of inputs, the observations with NaN where one is missing, and the unit for
        dates and durations in `X`.
    bases
        Any of "smooth" (`Matern52`), "rough" (`Matern12`), "periodic" (`pmgp.cov.Fourier`) and
        "linear". A term is one of these or a product of two, and every fit costs O(n).
    max_steps
        The most steps to take, and so the most terms.
    restarts
        The number of starts for each kernel. A new period starts at that many periodogram peaks.
    harmonics
        The number in a periodic kernel, at most 20. Sharp shapes need more.
    random_seed
        For the restarts. A seed gives the same result on any executor.
    progressbar, executor
        Whether to show progress, and any `concurrent.futures` executor to spread the fits over.

    Examples
    --------
    >>> x = np.arange(60.0)
    >>> noise = 0.2 * np.random.default_rng(1).normal(size=60)
    >>> found = pmgp.search_kernel(
    ...     x, np.sin(2 * np.pi * x / 7) + noise, bases=["periodic", "linear"], progressbar=False
    ... )
    >>> found.table.index[0], round(found.point["period_1"], 1)
    ('periodic', 7.0)
    """
    max_steps, restarts = check_count("max_steps", max_steps), check_count("restarts", restarts)
    if check_count("harmonics", harmonics) > _MOST_HARMONICS:
        raise ValueError(f"harmonics is {harmonics}. Pass at most {_MOST_HARMONICS}.")
    known = base_kernels(int(harmonics))
    if isinstance(bases, str) or not len(bases) or not all(each in list(known) for each in bases):
        raise ValueError(f"bases is {bases!r}. Pass a list of one or more of {list(known)}.")
    factors = [factor for name, factor in known.items() if name in bases]
    series, rng = Series.of(X, y, time_unit), np.random.default_rng(random_seed)
    require_memory(2000.0 * series.most_cycles, "The periodogram", "Pass fewer rows.")

    run = map if executor is None else executor.map
    progress = create_simple_progress(progressbar)
    # Held throughout, so that fits in threads do not undo one another's limit.
    with progress, one_blas_thread:
        best = fit(series, [Candidate()])
        tried: dict[str, Fitted] = {best.candidate.name: best}
        finished = False
        for step in range(1, max_steps + 1):
            starts = neighbours(series, best, factors, restarts, rng)
            bar = progress.add_task(f"Step {step} ...", completed=0, total=len(starts))
            for name, each in zip(starts, run(partial(fit, series), starts.values()), strict=True):
                if name not in tried or each.penalised > tried[name].penalised:
                    tried[name] = each
                progress.advance(bar)
            previous, best = best, max(tried.values(), key=lambda each: each.penalised)
            if finished := best.penalised < previous.penalised + _LEAST_GAIN:
                break
    return summarise(series, list(tried.values()), finished, time_unit)
