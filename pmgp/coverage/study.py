"""Coverage by repeated simulation and refitting."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.progress_bar import create_simple_progress
from scipy import stats

from pmgp.binding.regression import Regression
from pmgp.coverage import _refits, _simultaneous
from pmgp.coverage._analysis import Analysis, Truth, random_names, truth_at
from pmgp.coverage._replicates import Design, ReplicateResult, Study, run_pickled
from pmgp.data.aliases import Numeric, Seed, TableLike
from pmgp.data.times import as_coordinates
from pmgp.data.traces import is_trace
from pmgp.errors import warn
from pmgp.gp import ConjugateGP
from pmgp.gp.base import whole_posterior
from pmgp.jit.threads import one_blas_thread
from pmgp.posterior import results
from pmgp.posterior.predict.sampling_distribution import SamplingDistribution
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

_OWN_SAMPLER_OPTIONS = frozenset({"seed", "cores", "progress_bar", "save_warmup"})


class FailedReplicateWarning(UserWarning):
    """Some replicates of a coverage study could not be fitted.

    Examples
    --------
    >>> issubclass(pmgp.coverage.FailedReplicateWarning, UserWarning)
    True
    """


def coverage_study(
    gp: ConjugateGP,
    X: TableLike,
    truth: Truth,
    sigma: Numeric,
    Xnew: TableLike,
    prob: float = 0.95,
    simultaneous: bool = False,
    *,
    replicates: int = 200,
    true_sigma: ArrayLike | None = None,
    refit: Literal["map", "nuts"] | None = None,
    point: Mapping[str, ArrayLike] | None = None,
    model: pm.Model | None = None,
    sample_kwargs: Mapping[str, Any] | None = None,
    shape: str = "pointwise",
    draws: int = 4000,
    random_seed: Seed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Simulate data from `truth`, fit the GP and check its band, many times over.

    Parameters
    ----------
    gp, truth, sigma, Xnew, prob, simultaneous, true_sigma, point, shape, draws
        As for `band_coverage`. If `sigma` is a random variable, `true_sigma` is needed.
    X
        The inputs, or a function from a NumPy generator to inputs for a random design.
    replicates
        The number of data sets.
    refit
        How random hyperparameters are fitted to each data set: "map" or "nuts".
    model
        The model that holds their priors. By default it is the one that `gp` has its likelihood
        in, or else the one in context. It is copied, and compiled once for each worker.
    sample_kwargs
        Options of `nutpie.sample`. The default is 2 chains of 500 + 500 draws.
    random_seed
        A seed gives the same result on any executor.
    progressbar, executor
        Whether to show progress, and any `concurrent.futures` executor to spread the replicates
        over, such as a Dask client's `get_executor()`.

    Returns
    -------
    xarray.Dataset
        `coverage`, with an exact 95% binomial interval from `coverage_lower` to `coverage_upper`:
        along `point`, or for a simultaneous band one number, with `pointwise_coverage` beside it.
        Along `point`, the mean `width` and the `bias` and `sampling_sd` of the posterior mean.
        Along `replicate`, its `sup_error` over `Xnew`, `failed`, the reason `failure`, and for
        NUTS `divergences`. `coverage` is among the fits that worked. Its interval counts failures
        as misses at the lower end and as hits at the upper.

    Examples
    --------
    >>> fixed = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
    >>> study = pmgp.coverage_study(
    ...     fixed, np.linspace(0, 3, 30), np.sin, 0.1, [1.0, 2.0], random_seed=1, progressbar=False
    ... )
    >>> study["coverage"].shape, study["sup_error"].shape
    ((2,), (200,))
    """
    _simultaneous.check_band(prob, simultaneous, shape, draws)
    replicates = results.check_count("replicates", replicates)
    analysis, wanted = Analysis.of(gp, sigma, model), truth_at(truth, Xnew, "Xnew")
    require_memory(64.0 * replicates * (len(wanted) + 10), "The study", "Pass fewer replicates.")
    rng = np.random.default_rng(random_seed)
    design = Design(X, truth, sigma, true_sigma, int(rng.integers(2**63)))
    first = design.simulate(0)
    regression = analysis.regression(first.X, first.y)
    coordinates = regression.encoding.encode("Xnew", Xnew).coordinates
    _check_refit(analysis, regression, refit, point, sample_kwargs)
    widening = {"shape": shape, "draws": draws} if simultaneous else None
    study = Study(design, analysis, Xnew, wanted, prob, widening, refit, point, sample_kwargs or {})
    size = 1 if refit == "nuts" else 8
    with one_blas_thread:
        if refit is None and not callable(X) and regression.scale_prior.type.shape == (0,):
            size = int(np.clip(BLOCK_ENTRIES // (len(first.y) + len(wanted)), 1, 500))
            study = replace(study, alike=True)
            if simultaneous:
                sampling = SamplingDistribution(whole_posterior(regression, point), Xnew)
                halves = _simultaneous.half_widths(sampling, prob, shape, draws, rng)
                study = replace(study, shared_half=halves[1])
        pieces = [range(i, min(i + size, replicates)) for i in range(0, replicates, size)]
        outcomes = _run(study, pieces, progressbar, executor)
    found = _summary(outcomes, simultaneous, refit == "nuts")
    found.attrs = {"prob": float(prob), "simultaneous": int(simultaneous), "refit": refit or "none"}
    return found.assign_coords(as_coordinates(coordinates))


def _check_refit(
    analysis: Analysis,
    regression: Regression,
    refit: str | None,
    point: object,
    options: Mapping[str, object] | None,
) -> None:
    names = random_names(regression)
    if refit not in (None, "map", "nuts"):
        raise ValueError(f'refit is {refit!r}. Pass "map", "nuts", or None to fix the values.')
    if options and (refit != "nuts" or _OWN_SAMPLER_OPTIONS & set(options)):
        raise ValueError(
            f'sample_kwargs is for refit="nuts", and may not hold {sorted(_OWN_SAMPLER_OPTIONS)}. '
            "Pass random_seed, executor and progressbar to the study itself."
        )
    if refit is None:
        if is_trace(point) or (names and point is None):
            raise ValueError(
                f'The GP depends on {names}. Pass refit="map" or refit="nuts" to fit them to each '
                "data set, or point= with one value for each."
            )
        return
    if not names or point is not None:
        cause = "point fixes the hyperparameters" if names else "no hyperparameter is random"
        raise ValueError(f"refit is {refit!r}, but {cause}. Leave refit out.")
    if analysis.model is None:
        raise ValueError(
            f"refit needs the priors of {names}. Pass model=, or call it in `with model`."
        )
    _refits.priors(analysis, regression)


def _run(
    study: Study, pieces: list[range], progressbar: bool, executor: Executor | None
) -> list[ReplicateResult]:
    if executor is not None:
        done = executor.map(partial(run_pickled, cloudpickle.dumps(study)), pieces)
    else:
        # A refit takes over the model's variables, so it works on a copy.
        done = map(
            (cloudpickle.loads(cloudpickle.dumps(study)) if study.refit else study).run, pieces
        )
    outcomes: list[ReplicateResult] = []
    progress = create_simple_progress(progressbar)
    with progress:
        bar = progress.add_task("Simulating ...", completed=0, total=pieces[-1].stop)
        for some in done:
            outcomes += some
            progress.advance(bar, len(some))
    return outcomes


def _binomial(hits: Array, unknown: int, total: int) -> tuple[Array, Array]:
    """Return Clopper and Pearson's 95% interval, widened to cover any outcome of failed fits."""
    most = hits + unknown
    lower = np.where(hits > 0, stats.beta.ppf(0.025, hits, total - hits + 1), 0.0)
    return lower, np.where(most < total, stats.beta.ppf(0.975, most + 1, total - most), 1.0)


def _summary(outcomes: list[ReplicateResult], simultaneous: bool, sampled: bool) -> xr.Dataset:
    failures = np.array([each.failure for each in outcomes])
    failed, total = failures != "", len(outcomes)
    if failed.all():
        raise ValueError(f"All {total} replicates failed. The first raised {failures[0]}")
    if failed.any():
        warn(
            f"{failed.sum()} of {total} replicates failed; `failure` holds the reasons, and the "
            f"coverage's interval allows for them. The first raised {failures[failed][0]}",
            FailedReplicateWarning,
        )
    error, width, covered, all_covered, *_ = map(
        np.array, zip(*(each for each in outcomes if not each.failure), strict=True)
    )
    sup_error = np.full(total, np.nan)
    sup_error[~failed] = np.abs(error).max(axis=1)
    dims, hits = ((), all_covered) if simultaneous else ("point", covered)
    lower, upper = _binomial(hits.sum(axis=0), failed.sum(), total)
    spread = error.std(axis=0, ddof=1) if len(error) > 1 else np.full(error.shape[1], np.nan)
    variables = {
        "coverage": (dims, hits.mean(axis=0)),
        "coverage_lower": (dims, lower),
        "coverage_upper": (dims, upper),
        "width": ("point", width.mean(axis=0)),
        "bias": ("point", error.mean(axis=0)),
        "sampling_sd": ("point", spread),
        "sup_error": ("replicate", sup_error),
        "failed": ("replicate", failed),
        "failure": ("replicate", failures),
    }
    if simultaneous:
        variables["pointwise_coverage"] = "point", covered.mean(axis=0)
    if sampled:
        variables["divergences"] = "replicate", np.array([each.divergences for each in outcomes])
    return xr.Dataset(variables)
