"""`LaplaceGP`: any log-concave likelihood, with f integrated out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pymc as pm
from pytensor.tensor import TensorVariable

from pmgp.binding import binding
from pmgp.binding.binding import Arguments
from pmgp.binding.recorded_solver import record_solver
from pmgp.binding.regression import Regression
from pmgp.data.aliases import Duration, Numeric, TableLike
from pmgp.gp.base import GP, whole_posterior
from pmgp.gp.neighbours import with_fitted_neighbours
from pmgp.gp.ops import observations
from pmgp.gp.ops.conditional import ConditionalLaw
from pmgp.gp.ops.variable import add_variable
from pmgp.likelihoods.laplace_model import LAPLACE_COST, LaplaceModel
from pmgp.posterior import Posterior
from pmgp.posterior.quantity import check_predicts


class LaplaceGP(GP):
    """A Gaussian process under any smooth log-concave likelihood, by Laplace's approximation.

    f is integrated out, so NUTS samples only hyperparameters. The approximation is close for large
    counts and can be poor for binary data. `LatentGP` takes the same calls and is exact, and
    `compare_bands` tests one against the other.

    The parameters are those of `ConjugateGP`.

    Examples
    --------
    >>> with pm.Model():
    ...     ell = pm.InverseGamma("ell", 5, 5)
    ...     gp = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, ls=ell))
    ...     y = gp.observe("y", [0, 1, 2.5], [3, 0, 1], lambda f: pm.Poisson.dist(pm.math.exp(f)))
    >>> gp.posterior({"ell": 1.0})
    <Posterior: 3 rows, state_space solver (approximate, by Laplace: centre off by ...), ...>
    """

    _FIRST_CALL = "observe"

    def _observed(
        self,
        arguments: Arguments,
        likelihood: object,
        data: Mapping[str, Numeric] | None,
        model: pm.Model,
    ) -> tuple[Regression, Any]:
        regression = self._bind(arguments, model)
        regression.options.method.require("sites")
        outcome = observations.read_outcome(regression, likelihood, data)
        observations.require_suitable(regression, outcome)
        regression, best = with_fitted_neighbours(regression, outcome)
        return regression.observed_by(LaplaceModel(outcome)), best

    def observe(
        self,
        name: str,
        X: TableLike | None = None,
        y: Numeric | None = None,
        likelihood: Callable[..., TensorVariable] | None = None,
        data: Mapping[str, Numeric] | None = None,
        *,
        Xs: Sequence[TableLike] | None = None,
        time_unit: Duration | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        """Add the observations to the model, with f integrated out.

        Parameters
        ----------
        name, X, y, Xs, time_unit, **kwargs
            As in `ConjugateGP.marginal_likelihood`. `y` is one vector, with NaN for a gap.
        likelihood
            A function from f to a PyMC distribution with independent rows, such as
            `lambda f: pm.Poisson.dist(pm.math.exp(f))`. It may use the model's random variables.
        data
            Values by row, which reach `likelihood` as keywords: `{"exposure": e}`.

        Examples
        --------
        >>> def counts(f, exposure):
        ...     return pm.Poisson.dist(exposure * pm.math.exp(level + f))
        >>> with pm.Model() as model:
        ...     level = pm.Normal("level")
        ...     gp = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
        ...     y = gp.observe("y", [0, 1, 2], [3, 0, 1], counts, {"exposure": [2, 1, 1]})
        >>> model.free_RVs
        [level]
        """
        X = self._first_inputs(X, Xs, kwargs)
        model, arguments = pm.modelcontext(None), Arguments(X, y, 0.0, None, time_unit)
        regression, best = self._observed(arguments, likelihood, data, model.root)
        regression = regression.placed(model.name_for(name))
        outcome = regression.observation.require_outcome("observe")
        pilot, shift = observations.pilot_of(regression, outcome, model.root, best)
        variance = regression.structure.mean_variance(regression.X)
        parameters = [pilot.mode - shift, variance, *regression.prior.flat()[1:], *outcome.inputs]
        observed = observations.observed_as(regression, outcome)
        law = observations.Laplace(regression, outcome, observed.dtype)
        variable = add_variable(name, parameters, law, observed=observed, **kwargs)
        record_solver(regression)
        self._model, self._regression, self._arguments = model.root, regression, arguments.copied()
        return variable

    def condition(
        self,
        X: TableLike,
        y: Numeric,
        likelihood: Callable[..., TensorVariable],
        data: Mapping[str, Numeric] | None = None,
        *,
        time_unit: Duration | None = None,
        progressbar: bool = True,
    ) -> Posterior:
        """Return the posterior for fixed hyperparameters, with no model and no graph compile.

        The arguments are those of `observe` and `posterior`.

        Examples
        --------
        >>> fixed = pmgp.LaplaceGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
        >>> binary = fixed.condition([0, 1, 2], [1, 1, 0], lambda f: pm.Bernoulli.dist(logit_p=f))
        >>> binary.band([0.5], transform=pm.math.invlogit)["mean"].values.round(2).tolist()
        [0.61]
        """
        arguments = Arguments(X, y, 0.0, None, time_unit)
        regression = self._observed(arguments, likelihood, data, None)[0]
        return whole_posterior(regression, None, progressbar=progressbar)

    def conditional(
        self, name: str, Xnew: TableLike, given: Mapping[str, Any] | None = None, **kwargs: object
    ) -> TensorVariable:
        """Add f at new inputs to the model, for predictive sampling after `pm.sample`.

        For one summand, pass `given={"gp": total}`. Other keywords go on to PyMC.

        Examples
        --------
        >>> with pm.Model():
        ...     gp = pmgp.LaplaceGP(cov_func=rough)
        ...     y = gp.observe("y", [0, 1, 2], [1, 1, 0], lambda f: pm.Bernoulli.dist(logit_p=f))
        ...     f = gp.conditional("f", [0.5, 3])
        >>> f.type.shape
        (2,)
        """
        given = dict(given or {})
        if not isinstance(total := given.pop("gp", self), LaplaceGP) or given:
            raise ValueError('given takes only "gp": the sum of LaplaceGPs that has the data.')
        regression = total._own()
        quantity = self._part_of(total, regression)
        Xnew, now = binding.new_inputs(regression, Xnew)
        check_predicts(regression, [quantity], now)
        law = ConditionalLaw.of(name, regression, quantity, Xnew, None, None)
        return add_variable(name, law.original, law, **kwargs)

    def explain(self, X: TableLike | None = None) -> str:
        """Say which solver runs and its time; if that is long, each obstacle and what helps.

        `X` is as in `ConjugateGP.explain`.

        Examples
        --------
        >>> print(pmgp.LaplaceGP(cov_func=rough).explain([0, 1, 2]))
        Laplace's approximation: a gradient takes about 10 times as long as one of the solver's.
        state_space solver (a state of size 2), n = 3: ...
        """
        regression, note = self._to_explain(X)
        return f"{LAPLACE_COST}\n{observations.with_sites(regression).explain()}{note}"
