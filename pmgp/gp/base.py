"""What the three kinds of GP share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
from pymc.gp.cov import BaseCovariance, Constant
from pymc.gp.gp import Base
from pymc.gp.mean import Mean, Zero
from pytensor.graph.basic import Variable

from pmgp.binding import binding
from pmgp.binding.binding import Arguments, bind
from pmgp.binding.earlier_traces import as_sampled
from pmgp.binding.recorded_solver import with_recorded_solver
from pmgp.binding.regression import Regression
from pmgp.binding.source import read_source
from pmgp.data.aliases import Duration, Source, TableLike
from pmgp.data.tables import read_table
from pmgp.gp.checks import Trials, require_room_for_opaque
from pmgp.gp.porting import inputs_of, product_over_axes, refuse_others
from pmgp.gp.prior import prior_process
from pmgp.graphs.evaluator import Evaluator
from pmgp.graphs.typical import initial_values, typical
from pmgp.likelihoods.suitability import check_rows
from pmgp.posterior import Posterior
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.quantity import Quantity
from pmgp.posterior.terms import summands
from pmgp.solvers.choice import Requested, method_of

_NO_MEAN, _NO_KERNEL = Zero(), Constant(0.0)


def trials_of(regression: Regression) -> Trials:
    return Trials(regression.graphs, regression.options, initial_values(regression.model))


def fitted(
    regression: Regression,
    source: Source,
    also: tuple[Any, ...] = (),
    data: Any = "fitted",
) -> Fit:
    if opaque := len(regression.structure.opaque_slots):
        X = regression.X
        rows = typical(X, regression.model) if isinstance(X, Variable) else X
        require_room_for_opaque(len(rows), opaque)
    regression = with_recorded_solver(regression, source)
    tensors = [each for each in also if isinstance(each, Variable)]
    draws = read_source(regression, source, tensors, data)
    regression.observation.check_draws(draws)
    regression = as_sampled(regression, draws.fixed, draws.drawn, draws.has_earlier_jitter)
    if (outcome := regression.observation.outcome) is not None:
        # They may have been set since the model was built.
        graphs = [regression.y, regression.prior.mean, *outcome.inputs]
        y, mean, *inputs = Evaluator(graphs, draws.fixed, draws.drawn)(0)
        check_rows(outcome.rows, y, inputs, outcome.names, mean[0])
    fit = Fit(regression, draws)
    fit.check()
    return fit


def whole_posterior(
    regression: Regression, source: Source, data: str = "fitted", progressbar: bool = False
) -> Posterior:
    with Execution(progressbar).showing() as execution:
        fit = fitted(regression, source, data=data)
        execution.advance(1.0)
    return Posterior(fit, summands.whole(regression))


def read_given[T: GP](
    given: Mapping[str, Any] | None, keys: tuple[str, ...], gp: T, kind: type[T]
) -> tuple[T, dict[str, Any]]:
    """Return the sum that `given` names, or else `gp`, and its other entries."""
    rest = dict(given or {})
    if unknown := sorted(set(rest) - set(keys)):
        raise ValueError(f"given has the key(s) {unknown}. Use only {list(keys)}.")
    if not isinstance(total := rest.pop("gp", gp), kind):
        raise TypeError(
            f'given["gp"] is a {type(total).__name__}. Pass the sum of {kind.__name__}s.'
        )
    return total, rest


class GP(Base):
    """A mean and a kernel, with the data that they have met."""

    # The call that gives it data.
    _FIRST_CALL: str
    # If `pmgp.gam` made it: each hyperparameter's prior, in words.
    priors: pd.Series | None = None

    def __init__(
        self,
        *,
        mean_func: Mean = _NO_MEAN,
        cov_func: BaseCovariance = _NO_KERNEL,
        solver: Requested = "auto",
        time_unit: Duration | None = None,
        cov_funcs: Sequence[BaseCovariance] | None = None,
        **others: object,
    ) -> None:
        refuse_others(type(self).__name__, others)
        method_of(solver)
        if cov_funcs is not None and cov_func is not _NO_KERNEL:
            raise TypeError("Pass either cov_func, or one kernel for each axis as cov_funcs.")
        cov_func = cov_func if cov_funcs is None else product_over_axes(cov_funcs)
        if not isinstance(cov_func, BaseCovariance):
            raise TypeError(
                f"cov_func is {cov_func!r}. Pass a PyMC covariance function; "
                "pmgp.cov.from_function makes one from a plain function."
            )
        if not callable(mean_func):
            raise TypeError(f"mean_func is {mean_func!r}. Pass one such as pm.gp.mean.Constant(c).")
        Base.__init__(self, mean_func=mean_func, cov_func=cov_func)
        self.solver, self.time_unit, self.cov_funcs = solver, time_unit, cov_funcs
        model = pm.Model.get_context(error_if_none=False)
        self._model = None if model is None else model.root
        self._arguments: Arguments | None = None
        self._regression: Regression | None = None

    def __add__(self, other: object) -> Self:
        kind: Any = next(each for each in type(self).__mro__ if each.__module__.startswith("pmgp."))
        if not isinstance(other, kind):
            raise TypeError(
                f"Cannot add {type(other).__name__} to {kind.__name__}. Make both {kind.__name__}s."
            )
        options: dict[str, Any] = {}
        for name, default in (("solver", "auto"), ("time_unit", None)):
            values = {getattr(self, name), getattr(other, name)} - {default}
            if len(values) > 1:
                raise ValueError(
                    f"The two GPs have different values of {name}. Give them the same."
                )
            options[name] = values.pop() if values else default
        mean_func, cov_func = self.mean_func + other.mean_func, self.cov_func + other.cov_func
        total = type(self)(mean_func=mean_func, cov_func=cov_func, **options)
        total._model = self._model or other._model
        return total

    def _bind(self, arguments: Arguments, model: pm.Model | None = None) -> Regression:
        """Return this GP with these data, read as any that it has met were."""
        if arguments.time_unit is None:
            met = self._arguments is not None and self.time_unit is None
            unit = self._arguments.time_unit if met else self.time_unit  # type: ignore[union-attr]
            arguments = replace(arguments, time_unit=unit)
        return bind(self, arguments, model or self._model, self._regression)

    def _first_inputs(
        self, X: TableLike | None, Xs: Sequence[TableLike] | None, options: Mapping[str, Any]
    ) -> Any:
        """Return the inputs of the call that gives this GP its data, which there is one of."""
        refuse_others(type(self).__name__, options, may_pass_on=True)
        if self._regression is not None and self._regression.likelihood is not None:
            raise ValueError(
                f"This GP already has the likelihood {self._regression.likelihood.name!r}. Make "
                f"another {type(self).__name__} for other data, or hold X and y in pm.Data to "
                "change them."
            )
        return inputs_of(X, Xs, self.cov_funcs)

    def _own(self) -> Regression:
        if self._regression is None:
            raise ValueError(
                f"This GP has no data. Call {self._FIRST_CALL} first. For one summand, use the "
                'sum: total.posterior(idata).component(gp), or given={"gp": total}.'
            )
        return self._regression

    def _part_of(self, total: GP, regression: Regression) -> Quantity:
        """Return this GP as a quantity of `regression`, which is that of the sum `total`."""
        whole = summands.whole(regression)
        return whole if total is self else summands.component(regression, whole, self, "This GP")

    def _without_y(self, X: TableLike, time_unit: Duration | None = None) -> Arguments:
        now = typical(X, self._model) if isinstance(X, Variable) else X
        return Arguments(X, np.zeros(len(read_table("X", now).columns[0])), 1.0, None, time_unit)

    def _to_explain(self, X: TableLike) -> tuple[Regression, str]:
        """Return the GP with its own data, or these inputs, or made-up ones and a note of that."""
        if X is not None:
            return self._bind(self._without_y(X)), ""
        if self._regression is not None:
            return self._regression, ""
        arguments = self._without_y(binding.made_up_inputs(self.cov_func, means=[self.mean_func]))
        return bind(self, arguments, None), "\nThis is for made-up inputs: pass X for yours."

    def posterior(
        self,
        source: Source = None,
        *,
        data: Literal["fitted", "current"] = "fitted",
        progressbar: bool = True,
    ) -> Posterior:
        """Return the posterior of f.

        Parameters
        ----------
        source
            The result of `pm.sample`, a point such as `pm.find_MAP` returns, or nothing if no
            hyperparameter is random. Draws come with the data that they were fitted to, whatever
            `pm.set_data` has done since. A point takes the data as they stand.
        data
            "fitted" refuses draws that belong to another model or to other data. "current" takes
            only the hyperparameters from them, unchecked, and conditions on the data as they stand.
        progressbar
            Show a bar if the first solve takes over a second.

        Examples
        --------
        >>> with pm.Model():
        ...     gp = pmgp.ConjugateGP(cov_func=rough)
        ...     y = gp.marginal_likelihood("y", [0, 1, 2], [1, 0, 1], pm.HalfNormal("sigma"))
        >>> gp.posterior({"sigma": 0.2})
        <Posterior: 3 rows, state_space solver, hyperparameters: fixed>
        """
        if data not in ("fitted", "current"):
            raise ValueError(f'data is {data!r}. Pass "fitted" or "current".')
        return whole_posterior(self._own(), source, data, progressbar)

    def prior_process(self, source: Source = None, *, X: TableLike | None = None) -> Posterior:
        """Return the prior of f as a `Posterior` that has seen no data, with the same methods.

        Parameters
        ----------
        source
            The result of `pm.sample_prior_predictive`, a dict of values, or nothing if no
            hyperparameter is random.
        X
            Inputs that say what the columns hold, and that centring averages over. By default they
            are the likelihood's. A GP with none needs them only for dates, labels and centring.

        Examples
        --------
        >>> prior = pmgp.ConjugateGP(cov_func=4 * pm.gp.cov.Matern32(1, ls=1.0)).prior_process()
        >>> prior.band([0, 10])["upper"].values.round(2).tolist()
        [3.92, 3.92]
        """
        return prior_process(self, self._regression, self._bind, source, X)
