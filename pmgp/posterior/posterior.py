"""The `Posterior` that users hold."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.data.aliases import Numeric, Seed, TableLike
from pmgp.data.columns import Inputs
from pmgp.data.labels import row_labels
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.integrals import intervals
from pmgp.posterior.io import envelope, files, pickling, record, version1
from pmgp.posterior.predict import new_inputs, outcomes, simultaneous_band, totals
from pmgp.posterior.predict.noise import NewNoise, check_request
from pmgp.posterior.predict.predictive import SIMULATED_DRAWS
from pmgp.posterior.predict.summaries import Query
from pmgp.posterior.predict.transform import Transform
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.tensors import inputs as tensor_inputs
from pmgp.posterior.tensors.moments import moments
from pmgp.posterior.terms import coefficients, group_labels, summands, term_summary
from pmgp.posterior.terms.parts import parts_within
from pmgp.posterior.terms.summands import Part
from pmgp.posterior.validation import data_rows, updating

_BEING_PICKLED: ContextVar[tuple[Fit, ...]] = ContextVar("being_pickled", default=())


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The posterior of f: one Gaussian process, or an equal mixture of one for each draw.

    Get one from any GP's `posterior` or `condition`. It is immutable and holds its
    own copy of the data. Results are xarray objects along the dimension `point`, with the inputs
    as coordinates, and along `replicate` if `y` had several rows.

    Methods that loop over draws take `progressbar`, and `executor`: any `concurrent.futures`
    executor, such as a Dask client's, to spread the draws over. By default they use threads.

    Examples
    --------
    >>> import pymc as pm, pmgp
    >>> gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
    >>> post = gp.condition([0, 1, 2.5], [1, -0.5, 0.3], sigma=0.2)
    >>> post.predict([0.5, 3])["mean"].values.round(3).tolist()
    [0.239, 0.281]
    """

    _fit: Fit
    _quantity: Quantity

    def __repr__(self) -> str:
        draws = self._fit.draws
        values = f"{len(draws.chains)} × {len(draws.draws)} draws" if draws.sampled else "fixed"
        if draws.origin is not None:
            values += f", reweighted and worth {draws.origin.effective:,.0f}"
        if not self._fit.has_data:
            return f"<Posterior: no data, hyperparameters: {values}>"
        fit = self._fit
        method = fit.regression.observation.note(fit.regression)
        method += "" if fit.accuracy is None else f": {fit.accuracy}"
        note = ", ".join(filter(None, [fit.choice.plan.approximation, method]))
        solver = f"{self.solver} solver" + f" ({note})" * bool(note)
        return f"<Posterior: {self._fit.n:,} rows, {solver}, hyperparameters: {values}>"

    def __reduce__(self) -> tuple[object, ...]:
        # A user's function may read an object that also holds this posterior.
        if self._fit in (outer := _BEING_PICKLED.get()):
            return type(None), ()
        token = _BEING_PICKLED.set((*outer, self._fit))
        try:
            return unpickle, envelope.seal(record.describe(self._fit, self._quantity))
        finally:
            _BEING_PICKLED.reset(token)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the kernel, the mean, the data, the draws and the chosen view to one file.

        `pmgp.load` reads it. A file that is already there is replaced, or if anything fails, left
        as it was.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     post.derivative().save(f"{folder}/slope.pkl")
        ...     slope = pmgp.load(f"{folder}/slope.pkl")
        >>> slope.predict([0.5])["mean"].values.round(2).tolist()
        [-1.72]
        """
        contents = pickle.dumps(self, protocol=5)
        try:
            pickle.loads(contents)
        except envelope.UnreadableError as error:
            raise pickle.PicklingError(
                f"The posterior was not saved, as it would not load again: {error.__cause__!r}. "
                "Let your functions read only numbers, tensors and kernels, and no GP's data."
            ) from error
        files.write(path, contents)

    @property
    def solver(self) -> str:
        """The outermost solver, by the name that `solver=` takes, such as "dense" or "toeplitz"."""
        return self._fit.choice.plan.name

    @property
    def data(self) -> xr.DataArray:
        """A copy of the `y` that it was conditioned on, with `X` as coordinates.

        If `y` is a free variable, or the f of `LatentGP.prior`, it has each draw's values.
        """
        fit, y = self._fit, self._fit.observed.copy()
        if not fit.has_data:
            return results.label(fit, y, results.data_coordinates(fit)).rename("y")[:0]
        if fit.y_varies and fit.regression.observation.outcome is None:
            y = np.array([fit.observations(draw).y for draw in range(fit.draws.count)])
        return (
            results.label(fit, y, results.data_coordinates(fit)).rename("y").drop_attrs(deep=False)
        )

    @property
    def terms(self) -> list[str]:
        """The names that `component` takes: those of the summands, and of any varying mean."""
        return list(parts_within(self._fit.regression, self._quantity))

    def explain(self) -> str:
        """Say which solver runs and its time; if that is long, each obstacle and what helps.

        Examples
        --------
        >>> print(post.explain())
        state_space solver (a state of size 2), n = 3: ...
        """
        return self._fit.explain()

    def _query(
        self,
        Xnew: TableLike,
        execution: Execution,
        noise: bool = False,
        sigma_new: Numeric | None = None,
        quantities: Sequence[Quantity] = (),
    ) -> tuple[Query, Inputs]:
        fit, quantities = self._fit, quantities or [self._quantity]
        if noise:
            fit.regression.observation.require_additive_noise(
                "This, with noise=True,", "Use post.draw(Xnew, noise=True)."
            )
        check_request(fit.regression, noise, sigma_new)
        if noise and self._quantity.order:
            raise ValueError("noise=True has no meaning for a derivative: noise has none.")
        if noise:
            quantities = [replace(each, summands=each.summands | {NOISE}) for each in quantities]
        inputs = new_inputs.encode(fit, quantities, Xnew)
        given = (
            None
            if sigma_new is None
            else NewNoise(fit.draws, sigma_new, row_labels(Xnew), len(inputs.values))
        )
        return Query(fit, quantities, inputs.values, given, execution), inputs

    def _observations(
        self, Xnew: TableLike, data: Mapping[str, Numeric] | None, execution: Execution
    ) -> tuple[outcomes.NewObservations, Inputs]:
        query, inputs = self._query(Xnew, execution)
        return outcomes.NewObservations(query, row_labels(Xnew), data), inputs

    def predict(
        self,
        Xnew: TableLike,
        noise: bool = False,
        per_draw: bool = False,
        *,
        sigma_new: Numeric | None = None,
        data: Mapping[str, Numeric] | None = None,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Return the `mean` and `sd` at each new input.

        Parameters
        ----------
        Xnew
            New inputs, in any form that `X` may take.
        noise
            Predict a new observation, not f.
        per_draw
            Return each hyperparameter draw's result, over `(chain, draw, point)`, not their
            mixture's. With `scale_prior`, it also holds the Student-t `scale` and `df`.
        sigma_new
            The sd of the white noise at the new inputs. It is needed where `sigma` goes by row.
            Numbers, a tensor of variables that the trace holds, or values over `(chain, draw,
            point)`.
        data
            With `noise` under a `likelihood`, its values by row at the new inputs. The result is
            then that of 10,000 simulated observations or more, with a fixed seed.
        transform
            A function of each value, such as `np.exp`. The mean and the sd are then its own.

        Examples
        --------
        >>> post.predict([0.5], noise=True)["sd"].values.round(3).tolist()
        [0.48]
        """
        fit, execution = self._fit, Execution(progressbar, executor)
        function = None if transform is None else Transform(transform)
        if (
            outcomes.noise_is_from_likelihood(fit, noise, sigma_new, data)
            and not per_draw
            and function is None
        ):
            new, inputs = self._observations(Xnew, data, execution)
            mean, sd, *_ = new.summary(0.5, SIMULATED_DRAWS, 0)
            return results.dataset(fit, inputs.coordinates, {"kind": "simulated"}, mean=mean, sd=sd)
        query, inputs = self._query(Xnew, execution, noise, sigma_new)
        attrs = {} if function is None else {"transformed": 1}
        if per_draw:
            means, scales, df = query.per_draw(function)
            return results.by_draw(
                fit, inputs.coordinates, means, scales, df[..., None]
            ).assign_attrs(attrs)
        mean, sd = query.moments(function)
        return results.dataset(fit, inputs.coordinates, attrs, mean=mean, sd=sd)

    def covariance(
        self,
        Xnew: TableLike,
        noise: bool = False,
        *,
        sigma_new: Numeric | None = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.DataArray:
        """Return the posterior covariance, over `(point, other_point)`.

        Examples
        --------
        >>> post.covariance([0.5, 3]).shape
        (2, 2)
        """
        query, inputs = self._query(Xnew, Execution(progressbar, executor), noise, sigma_new)
        dims = "point", "other_point"
        return results.label(self._fit, query.covariance()[1], inputs.coordinates, dims).rename(
            "covariance"
        )

    def as_tensor(
        self, X: TableLike, diag: bool = False, *, draws: int = 100, progressbar: bool = True
    ) -> tuple[TensorVariable, TensorVariable]:
        """Return the mean (m,) and the covariance (m, m) at symbolic inputs, as PyTensor tensors.

        They depend on `X` alone and have gradients in it, so they can enter another model or an
        optimiser. The data are factored once, here. Any replicates make a first axis.

        Parameters
        ----------
        X
            A tensor with a row for each point, or a dict of columns by name. In a dict, some may
            be numbers, dates or labels, and one value stands for every row. A tensor for dates
            counts `time_unit` from 1970.
        diag
            Return the variances (m,) in place of the covariance.
        draws
            The moments are those of the mixture of this many evenly spaced hyperparameter draws,
            or of all if there are no more. Each evaluation's cost is in proportion.

        Examples
        --------
        >>> import pytensor.tensor as pt
        >>> x = pt.dvector("x")
        >>> mean, variance = post.as_tensor(x, diag=True)
        >>> pt.grad(mean.sum(), x).eval({x: [0.5]}, mode="FAST_COMPILE").round(2).tolist()
        [-1.72]
        """
        fit, quantity, count = self._fit, self._quantity, results.check_count("draws", draws)
        inputs = tensor_inputs.encode(fit, quantity, X)
        return moments(fit, quantity, inputs, diag, count, Execution(progressbar))

    def band(
        self,
        Xnew: TableLike,
        prob: float = 0.95,
        simultaneous: bool = False,
        noise: bool = False,
        *,
        sigma_new: Numeric | None = None,
        data: Mapping[str, Numeric] | None = None,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
        shape: str = "pointwise",
        draws: int = 10_000,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Return the `mean` and a credible band from `lower` to `upper`.

        A pointwise band is exact: its edges are quantiles of the mixture.

        Parameters
        ----------
        Xnew, noise, sigma_new
            As in `predict`. Under a `likelihood`, a band with `noise` is of simulated observations.
        data
            With `noise`, the likelihood's values by row at the new inputs: `{"exposure": e}`.
        transform
            A monotone function, such as `np.exp`. The band and the mean are then its own.
        prob
            The posterior probability inside the band.
        simultaneous
            Hold the whole curve, at all the given points together, with probability `prob`. The
            result then also has `critical_value` and its Monte Carlo error `critical_value_mcse`.
        shape
            For a simultaneous band: "pointwise" multiplies the pointwise half-widths by the
            critical value, and "constant" makes the critical value the half-width everywhere.
        draws, random_seed
            For a simultaneous band, or simulated observations: the least number of draws, and their
            seed.

        Examples
        --------
        >>> band = post.band([0.5], prob=0.9)
        >>> round(band["lower"].item(), 2), round(band["upper"].item(), 2)
        (-0.48, 0.96)
        """
        results.check_prob(prob)
        simultaneous_band.check_shape(shape, simultaneous)
        fit, draws = self._fit, results.check_count("draws", draws)
        execution = Execution(progressbar, executor)
        function = None if transform is None else Transform(transform)
        attrs = {
            "prob": float(prob),
            "kind": "analytic" if fit.draws.count > 1 else "fixed",
            "simultaneous": int(simultaneous),
            "noise": int(noise),
        }
        attrs |= {} if fit.has_data else {"prior": 1}
        attrs |= {} if function is None else {"transformed": 1}
        if outcomes.noise_is_from_likelihood(fit, noise, sigma_new, data):
            if simultaneous or function:
                raise ValueError(
                    "A band of simulated observations is pointwise, and on their own scale. Leave "
                    "out simultaneous and transform, or use post.draw(Xnew, noise=True)."
                )
            new, inputs = self._observations(Xnew, data, execution)
            mean, _, lower, upper, _ = new.summary(prob, draws, random_seed)
            attrs["kind"] = "simulated"
            return results.dataset(
                fit, inputs.coordinates, attrs, mean=mean, lower=lower, upper=upper
            )
        query, inputs = self._query(Xnew, execution, noise, sigma_new)
        if function is None:
            mean, lower, upper = query.band(prob)
            mean_of_f = mean
        else:
            mean_of_f, lower, upper, mean = query.band(prob, function)
        extra = {}
        if simultaneous:
            lower, upper, *found = simultaneous_band.widen(
                query, (mean_of_f, lower, upper), prob, shape, draws, random_seed
            )
            labelled = (results.label(fit, each, dims=()) for each in found)
            extra = dict(zip(("critical_value", "critical_value_mcse"), labelled, strict=True))
        lower, upper = (lower, upper) if function is None else function.edges(lower, upper)
        return results.dataset(
            fit, inputs.coordinates, attrs, mean=mean, lower=lower, upper=upper
        ).assign(extra)

    def total(
        self,
        Xnew: TableLike,
        weights: ArrayLike | str | None = None,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
        by: ArrayLike | str | None = None,
        prob: float = 0.95,
        *,
        draws: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Return the `mean`, `sd`, `lower` and `upper` of Σ weights · transform(f) over new rows.

        A sum of up to about 2,900 rows with no transform is exact. Any other comes from joint
        draws, which are added up as they are made, and `attrs` has their number.

        Parameters
        ----------
        Xnew
            The rows to add up, such as the cells of a grid in each year.
        weights
            A number, one for each row, or the name of a column of `Xnew`: a cell's area, say.
        transform
            A function of each value, such as `np.exp`.
        by
            A label for each row, or the name of a column of `Xnew`. Each label gets a total.
        prob
            The posterior probability between `lower` and `upper`.
        draws, random_seed
            The least number of curves, spread evenly over the hyperparameter draws, and their
            seed. By default there are 10,000, falling to 1,000 for the largest grids, and where
            the hyperparameter draws are costly they are thinned, to 200 at the least.

        Examples
        --------
        >>> sums = post.total([0.5, 1.5, 3], weights=2, by=["west", "west", "east"])
        >>> sums["mean"].round(2).to_series().to_dict()
        {'east': 0.56, 'west': -0.28}
        """
        results.check_prob(prob)
        draws = None if draws is None else results.check_count("draws", draws)
        query, inputs = self._query(Xnew, Execution(progressbar, executor))
        summed = totals.Summed.read(Xnew, inputs.coordinates, len(query.X), weights, by)
        function = None if transform is None else Transform(transform)
        return totals.Totals(query, summed, function, prob).dataset(draws, random_seed)

    def _per_chain(self, draws: int | None) -> int:
        return len(self._fit.draws.draws) if draws is None else results.check_count("draws", draws)

    def _draw(
        self, query: Query, inputs: Inputs, draws: int | None, seed: Seed
    ) -> list[xr.DataArray]:
        count = self._per_chain(draws)
        return [
            results.label(self._fit, each, inputs.coordinates)
            for each in query.all_draws(count, seed)
        ]

    def draw(
        self,
        Xnew: TableLike,
        draws: int | None = None,
        *,
        noise: bool = False,
        sigma_new: Numeric | None = None,
        data: Mapping[str, Numeric] | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.DataArray:
        """Return joint draws over `(chain, draw, point)`.

        There is one for each hyperparameter draw, unless `draws` gives the number in each chain.
        They are then spread evenly over that chain's hyperparameter draws. With `noise` they are
        new observations, and `sigma_new` and `data` are as in `band`.

        Examples
        --------
        >>> post.draw([0.5, 1.5, 3], draws=100, random_seed=1).shape
        (1, 100, 3)
        """
        fit, execution = self._fit, Execution(progressbar, executor)
        if outcomes.noise_is_from_likelihood(fit, noise, sigma_new, data):
            new, inputs = self._observations(Xnew, data, execution)
            values = new.joint(self._per_chain(draws), random_seed)
            return results.label(fit, values, inputs.coordinates).rename("y")
        query, inputs = self._query(Xnew, execution, noise, sigma_new)
        return self._draw(query, inputs, draws, random_seed)[0].rename("f")

    def draw_components(
        self,
        parts: Mapping[str, Any] | Sequence[str],
        Xnew: TableLike,
        draws: int | None = None,
        *,
        center: bool = False,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Return joint draws of each named part, which add up to draws of their sum.

        `parts` is a dict of what `component` takes, or a list of names. `center` is as there.
        An input with the name of a part becomes the coordinate `x_<name>`.

        Examples
        --------
        >>> both = total.draw_components({"smooth": smooth, "rough": rough}, [0.5, 3], draws=10)
        >>> (both["smooth"] + both["rough"]).shape
        (1, 10, 2)
        """
        if isinstance(parts, list | tuple) and all(isinstance(each, str) for each in parts):
            parts = {name: name for name in parts}
        results.check_named("parts", parts)
        assert isinstance(parts, Mapping)
        quantities = [self.component(part, center)._quantity for part in parts.values()]
        query, inputs = self._query(Xnew, Execution(progressbar, executor), quantities=quantities)
        # A term is often called after its column.
        shown = {f"x_{k}" if k in parts else k: v for k, v in inputs.coordinates.items()}
        inputs = Inputs(inputs.values, shown)
        return xr.Dataset(
            dict(zip(parts, self._draw(query, inputs, draws, random_seed), strict=True))
        )

    def log_evidence(
        self, *, progressbar: bool = True, executor: Executor | None = None
    ) -> xr.DataArray | float:
        """Return the log marginal likelihood: over `(chain, draw)`, or a float if all is fixed.

        Examples
        --------
        >>> round(post.log_evidence(), 4)
        -3.8442
        """
        total = self.evidence_terms(progressbar=progressbar, executor=executor)["log_evidence"]
        return total if total.ndim else total.item()

    def evidence_terms(
        self, *, progressbar: bool = True, executor: Executor | None = None
    ) -> xr.Dataset:
        """Split the log evidence into `fit + complexity + constant`, summed over any replicates.

        `complexity` is −(log det K)/2, and `fit` is −(rᵀK⁻¹r)/2 for the residuals r, or its
        Student-t counterpart with `scale_prior`. For `LaplaceGP` they are the height of the mode
        and −(log det (I + K W))/2.

        Examples
        --------
        >>> terms = post.evidence_terms()
        >>> round(terms["fit"].item(), 3), round(terms["complexity"].item(), 3)
        (-1.186, 0.099)
        """
        return data_rows.evidence_terms(self._fit, Execution(progressbar, executor))

    def leave_one_out(
        self,
        groups: ArrayLike | None = None,
        *,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Predict each observation from all the others, exactly, for each hyperparameter draw.

        The result has `mean`, `sd` and `log_density` over `(chain, draw, point)`, and NaN at rows
        that are not observed. `groups` is a column's name or place, or a label for each row. It
        leaves whole groups out, and `log_density` is then each group's, along `group`.
        `pmgp.loo` weighs the draws and sums these up. Under a `likelihood`, `mean` and `sd` are
        those of f.

        Examples
        --------
        >>> post.leave_one_out()["log_density"].values.round(3).tolist()
        [[[-1.787, -1.462, -1.037]]]
        """
        return data_rows.leave_out(self._fit, groups, Execution(progressbar, executor))

    def one_step_ahead(
        self, dim: int | str = 0, *, progressbar: bool = True, executor: Executor | None = None
    ) -> xr.Dataset:
        """Predict each observation from those before it along `dim`, as `leave_one_out` does.

        Rows at the same time count as earlier if they stand higher in the data.

        Examples
        --------
        >>> round(post.one_step_ahead()["log_density"].sum().item(), 4)
        -3.8442
        """
        return data_rows.one_step(self._fit, dim, 0, Execution(progressbar, executor))

    def _about(self, quantity: Quantity) -> Posterior:
        return Posterior(self._fit, quantity)

    def component(self, part: Part, center: bool = False) -> Posterior:
        """Return the posterior of one summand, or of a list of them, given all the data.

        New inputs need only the columns that the part reads.

        Parameters
        ----------
        part
            One of the names in `terms`; or a GP, with its mean, or a covariance function, without,
            that was added in.
        center
            Subtract the part's mean over the observed rows. The data cannot say which summand holds
            the overall level, and without this a part's band is mostly that doubt.

        Examples
        --------
        >>> smooth, rough = 0.25 * pm.gp.cov.ExpQuad(1, ls=3.0), pm.gp.cov.Matern32(1, ls=1.0)
        >>> total = pmgp.ConjugateGP(cov_func=smooth + rough).condition([0, 1], [1, -0.5], 0.2)
        >>> total.component(smooth).predict([0.5])["mean"].values.round(3).tolist()
        [0.061]
        """
        quantity = summands.component(self._fit.regression, self._quantity, part)
        return self._about(summands.centred(self._fit, quantity) if center else quantity)

    def summary(
        self,
        prob: float = 0.95,
        *,
        draws: int = 400,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> pd.DataFrame:
        """Return a row for each term and one for the noise, with a `mean`, `lower` and `upper` of:

        - `amplitude`: its prior sd, as a root mean square over the observed rows.
        - `lengthscale` and `period`, where it has them: in the column's units, or in `time_unit`.
        - `edf`: its effective degrees of freedom. The noise has those that are left.
        - `share`: its variance over the observed rows, as a share of the sum for all the terms and
          the noise.

        Under a `likelihood` there is no row for noise, and a `LatentGP` has no `edf`.

        Parameters
        ----------
        prob
            The posterior probability between `lower` and `upper`.
        draws, random_seed
            How many curves `share` rests on, and their seed. `edf` uses their hyperparameters.

        Examples
        --------
        >>> total.summary(random_seed=1)["edf"]["mean"].round(2).to_dict()
        {'ExpQuad': 0.37, 'Matern32': 2.49, 'noise': 0.13}
        """
        results.check_prob(prob)
        count, execution = results.check_count("draws", draws), Execution(progressbar, executor)
        return term_summary.table(self._fit, self._quantity, prob, count, random_seed, execution)

    def update(
        self,
        X: TableLike,
        y: ArrayLike,
        *,
        sigma_new: Numeric | None = None,
        data: Mapping[str, Numeric] | None = None,
        new_groups: bool = False,
        repeats: bool = False,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> Posterior:
        """Return the posterior given these rows too, without sampling again.

        It is exact for fixed hyperparameters. Draws are reweighted by the evidence of all the rows
        added since sampling, and resampled to equal weights. Draws of a `LatentGP`'s f are moved
        towards the new rows first.

        Parameters
        ----------
        X, y
            The new rows, in any form that the first ones could take but a tensor.
        sigma_new
            Their noise, as in `predict`. It is needed where `sigma` goes by row.
        data
            Under a `likelihood`, its values by row: `{"exposure": e}`.
        new_groups
            Take labels that are not yet known as new groups, and not as misspellings.
        repeats
            Take rows that equal earlier ones, in inputs and y, as new, and not as sent twice.

        Raises
        ------
        RefitNeededError
            If the weights cannot be trusted.

        Examples
        --------
        >>> post.update([3.0], [0.9]).predict([3])["mean"].values.round(2).tolist()
        [0.84]
        """
        rows, view = updating.NewRows(X, y, sigma_new, data, new_groups, repeats), self._quantity
        return Posterior(
            updating.updated(self._fit, view, rows, Execution(progressbar, executor)), view
        )

    def derivative(self, dim: int | str | None = None, order: int = 1) -> Posterior:
        """Return the posterior of a derivative along one column, per `time_unit` for dates.

        By default it is the one column that the posterior depends on, or else the first.

        Examples
        --------
        >>> post.derivative().predict([0.5])["mean"].values.round(2).tolist()
        [-1.72]
        """
        return self._about(summands.derivative(self._fit, self._quantity, dim, order))

    def integral(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        *,
        dim: int | str | None = None,
        at: Any = None,
        breaks: ArrayLike | None = None,
        prob: float | None = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.Dataset:
        """Return the `mean` and `sd` of the integral over each interval, per `time_unit` for dates.

        Half-integer Matérn, cosine, periodic and oscillator kernels and their products, `ExpQuad`,
        `RatQuad`, Brownian kernels and constants have closed forms. Anything else, such as a mean
        function, features, a warp or your own kernel, is integrated by adaptive Gauss-Legendre
        quadrature to rounding level, and raises an error if that does not converge. `WhiteNoise`
        integrates to zero.

        Parameters
        ----------
        lower, upper
            The limits: one value, or one for each interval. They become the coordinates
            `lower_limit` and `upper_limit`. If `upper < lower`, the integral changes sign.
        dim, at
            With several input columns: the one to integrate along, and a dict from each other
            one's name or place to its value, or its values.
        breaks
            Inputs at which a mean function or a feature has a narrow bump, a jump or a kink. pmgp
            finds those of a function written in PyTensor. It can only scan one written in NumPy,
            and warns of that unless it is given `breaks`, which may be empty.
        prob
            Also return a credible interval from `lower` to `upper`: exact mixture quantiles.

        Examples
        --------
        >>> area = post.integral(0, [1, 2.5], prob=0.9)
        >>> area["mean"].values.round(2).tolist(), area["sd"].values.round(2).tolist()
        ([0.24, -0.02], [0.29, 0.61])
        """
        if prob is not None:
            results.check_prob(prob)
        fit, execution = self._fit, Execution(progressbar, executor)
        query, coordinates = intervals.query(
            fit, self._quantity, lower, upper, dim, at, breaks, execution
        )
        if prob is None:
            mean, sd = query.moments()
            return results.dataset(fit, coordinates, mean=mean, sd=sd)
        mean, sd, low, high = query.summary(prob)
        attrs = {"prob": float(prob)}
        return results.dataset(fit, coordinates, attrs, mean=mean, sd=sd, lower=low, upper=high)

    def draw_integral(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        draws: int | None = None,
        *,
        dim: int | str | None = None,
        at: Any = None,
        breaks: ArrayLike | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> xr.DataArray:
        """Return joint draws of the integrals over `(chain, draw, point)`.

        The arguments are those of `integral` and `draw`. It forms the intervals' covariance.

        Examples
        --------
        >>> post.draw_integral([0, 1], [1, 2.5], draws=100, random_seed=1).shape
        (1, 100, 2)
        """
        fit, execution = self._fit, Execution(progressbar, executor)
        query, coordinates = intervals.query(
            fit, self._quantity, lower, upper, dim, at, breaks, execution
        )
        inputs = Inputs(query.X, coordinates)
        return self._draw(query, inputs, draws, random_seed)[0].rename("integral")

    def population(self) -> Posterior:
        """Return the posterior of what all groups share: all but `ByGroup` and `GroupMeans`.

        New inputs may then leave out the group column.

        Examples
        --------
        >>> hierarchy.population().predict([0.5, 1.5]).sizes["point"]
        2
        """
        shared = self._quantity.summands - summands.grouped_summands(self._fit)
        means = summands.by_group(self._quantity, False)
        return self._about(replace(self._quantity, summands=shared, means=means))

    def deviation(self) -> Posterior:
        """Return the posterior of how each group differs: the `ByGroup` and `GroupMeans` terms.

        Examples
        --------
        >>> hierarchy.deviation().group("a").predict([0.5]).sizes["point"]
        1
        """
        own = self._quantity.summands & summands.grouped_summands(self._fit)
        means = summands.by_group(self._quantity, True)
        return self._about(replace(self._quantity, summands=own, means=means))

    def _set_groups(self, column: int | str | None, *weighted: tuple[float, Hashable]) -> Posterior:
        place = group_labels.group_column(self._fit, column)
        if place in self._quantity.settings[0][1]:
            raise ValueError(
                "That column's group is already chosen. Start from the whole posterior."
            )
        settings = tuple(
            (weight * sign, {**setting, place: group_labels.code_of(self._fit, place, label)})
            for weight, setting in self._quantity.settings
            for sign, label in weighted
        )
        return self._about(replace(self._quantity, settings=settings))

    def group(self, label: Hashable, column: int | str | None = None) -> Posterior:
        """Return the posterior of one group's curve, or of one of a `Coregion`'s outputs.

        New inputs may leave out its column. `column` is needed if there are several such.

        Examples
        --------
        >>> hierarchy.group("a").band([0.5, 1.5]).sizes["point"]
        2
        """
        return self._set_groups(column, (1.0, label))

    def difference(
        self, first: Hashable, second: Hashable, column: int | str | None = None
    ) -> Posterior:
        """Return the posterior of the first group's curve less the second's.

        Examples
        --------
        >>> hierarchy.difference("a", "b").band([0.5, 1.5]).sizes["point"]
        2
        """
        return self._set_groups(column, (1.0, first), (-1.0, second))

    def new_group(
        self,
        *,
        amplitude: Numeric | None = None,
        ls: Numeric | None = None,
        mean: Numeric | None = None,
    ) -> Posterior:
        """Return a posterior that takes any unseen label, or a column left out, as a new group.

        Parameters
        ----------
        amplitude, ls
            The new group's values, where `ByGroup` has one for each group: a number, or an array
            over `(chain, draw)`. With several such terms, a dict from each `ByGroup` to its value.
        mean
            Its mean, likewise, where the model has a `GroupMeans`.

        Examples
        --------
        >>> hierarchy.new_group().predict([0.5]).sizes["point"]
        1
        """
        group_labels.require_groups(self._fit)
        given = {"amplitude": amplitude, "ls": ls, "mean": mean}
        spares = group_labels.new_group_values(
            self._fit, {k: v for k, v in given.items() if v is not None}
        )
        return self._about(replace(self._quantity, new_groups=spares))

    def coefficients(
        self, part: Part, prob: float = 0.95, *, covariance: bool = False, progressbar: bool = True
    ) -> xr.Dataset:
        """Return the exact `mean`, `sd`, `lower` and `upper` of a linear term's weights.

        `part` is a `Constant`, a `Linear` or a finite-feature kernel in the sum, or a `ByGroup` of
        one. The dimensions are its group columns, then `coefficient`. With `covariance`, the
        result also holds that, with `other_` before the names of the second set of dimensions.

        Examples
        --------
        >>> line = pmgp.cov.Features(1, None, weight_cov=100.0, names=["slope"])
        >>> fitted = pmgp.ConjugateGP(cov_func=line).condition([1, 2, 3], [2, 4, 6], 0.1)
        >>> fitted.coefficients(line)["mean"].values.round(3).tolist()
        [2.0]
        """
        results.check_prob(prob)
        return coefficients.summary(
            self._fit, self._quantity, part, prob, covariance, Execution(progressbar)
        )

    def draw_coefficients(
        self,
        parts: Mapping[str, Any],
        draws: int | None = None,
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Return joint draws of the named linear terms' weights, which `az.summary` reads.

        Examples
        --------
        >>> fitted.draw_coefficients({"beta": line}, draws=100, random_seed=1)["beta"].shape
        (1, 100, 1)
        """
        results.check_named("parts", parts)
        count = self._per_chain(draws)
        return coefficients.draws(
            self._fit, self._quantity, parts, count, random_seed, Execution(progressbar)
        )


def load(path: str | os.PathLike[str]) -> Posterior:
    """Return the posterior that `Posterior.save`, `pickle` or `cloudpickle` wrote to a file.

    Loading runs code, as any pickle does, so load only files that you trust.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     post.save(f"{folder}/post.pkl")
    ...     print(pmgp.load(f"{folder}/post.pkl"))
    <Posterior: 3 rows, state_space solver, hyperparameters: fixed>
    """
    loaded = files.read(path)
    if version1.is_old_posterior(loaded):
        with envelope.rebuilding("Load it with the pmgp and the PyMC that wrote it"):
            return Posterior(*record.rebuild(version1.upgrade(loaded)))
    if not isinstance(loaded, Posterior):
        raise files.not_a_posterior(path, f"it holds a {type(loaded).__name__}")
    return loaded


def unpickle(format_version: int, *contents: Any) -> Posterior:
    """Build a pickled posterior. Every file names this function, as `pmgp.unpickle`."""
    with envelope.opened(format_version, *contents) as payload:
        return Posterior(*record.rebuild(payload))


unpickle.__module__ = pickling.ENTRY_POINT[0]
