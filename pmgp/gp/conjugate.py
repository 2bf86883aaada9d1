"""`ConjugateGP`, the drop-in for `pm.gp.Marginal`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pymc as pm
from pymc.gp.cov import BaseCovariance, Constant
from pymc.gp.mean import Zero
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.data.tables import read_table
from pmgp.errors import JitterWarning, warn
from pmgp.gp.checks import Trials, least_jitter, require_room_for_opaque
from pmgp.gp.conditional import ConditionalLaw
from pmgp.gp.marginal import MarginalLaw
from pmgp.gp.variable import GaussianProcess
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.typical import initial_values, typical
from pmgp.posterior import Posterior, levels, summands
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.noise import NewNoise, check_length, check_request, sd_graph
from pmgp.posterior.quantity import Quantity, check_predicts
from pmgp.posterior.summaries import Query
from pmgp.regression import binding
from pmgp.regression.binding import Arguments, bind
from pmgp.regression.regression import Regression
from pmgp.regression.source import as_point, read_source
from pmgp.solvers.choice import Requested, check_solver
from pmgp.solvers.options import PlannerOptions

_NO_MEAN, _NO_KERNEL = Zero(), Constant(0.0)
_GIVEN_KEYS = ("gp", "X", "y", "sigma")


def _options(regression: Regression) -> PlannerOptions:
    return PlannerOptions(regression.structure.form, regression.solver, regression.random_slots)


def _trials(regression: Regression) -> Trials:
    return Trials(regression.graphs, _options(regression), initial_values(regression.model))


def _model_in_context() -> Any:
    model = pm.Model.get_context(error_if_none=False)
    return None if model is None else model.root


def _fitted(
    regression: Regression, source: Any, also: tuple[Any, ...] = (), data: Any = "fitted"
) -> Fit:
    if opaque := len(regression.structure.opaque_slots):
        X = regression.X
        rows = typical(X, regression.model) if isinstance(X, Variable) else X
        require_room_for_opaque(len(rows), opaque)
    tensors = [each for each in also if isinstance(each, Variable)]
    fit = Fit(regression, read_source(regression, source, tensors, data))
    fit.check()
    return fit


def whole_posterior(
    regression: Regression, source: Any, data: str = "fitted", progressbar: bool = False
) -> Posterior:
    with Execution(progressbar).showing() as execution:
        fit = _fitted(regression, source, data=data)
        execution.advance(1.0)
    return Posterior(fit, summands.whole(regression))


def _with_needed_jitter(regression: Regression, jitter_given: bool) -> Regression:
    """Try the regression, and return it with jitter if its noise is too small a constant."""
    trials = _trials(regression)
    trials.hardest()
    if jitter_given or unknowns([regression.inputs.noise]):
        return regression
    if amount := least_jitter(trials):
        warn(
            f"The covariance does not factor with this little noise, so jitter of {amount:.0e} "
            "of the kernel's variance is added in every evaluation. Pass a larger sigma, or "
            "jitter=, to choose the amount.",
            JitterWarning,
        )
        return replace(regression, relative_jitter=amount)
    return regression


def add_likelihood(
    name: str, regression: Regression, jitter_given: bool, is_observed: bool = True, **kwargs: Any
) -> tuple[TensorVariable, Regression]:
    """Add the observations to the model in context. Return them, and the regression as placed."""
    regression = _with_needed_jitter(regression, jitter_given)
    regression = regression.placed(pm.modelcontext(None).name_for(name), is_observed)
    assert regression.likelihood is not None
    observed, mean, *rest = regression.graphs
    if is_observed:
        kwargs["observed"] = regression.y
    if regression.y.ndim == 2 and not {"shape", "size", "dims"} & set(kwargs):
        kwargs["size"] = observed.shape[:1]
    law = MarginalLaw(_options(regression), regression.y.ndim == 2, regression.likelihood.values)
    return GaussianProcess(name, [mean, *rest], law, **kwargs), regression


def model_of(gp: ConjugateGP) -> Any:
    """Return the GP's own model, or else the one in context."""
    return gp._model or pm.Model.get_context(error_if_none=False)


def likelihood_name(gp: ConjugateGP) -> str | None:
    likelihood = gp._regression and gp._regression.likelihood
    return likelihood.name if likelihood else None


def with_other_data(gp: ConjugateGP, X: Any, y: Any, sigma: Any, model: Any) -> Regression:
    """Return the GP with these data, and with the options that its own data came with."""
    own = gp._arguments
    jitter, scale_prior = (None, None) if own is None else (own.jitter, own.scale_prior)
    return gp._bind(Arguments(X, y, sigma, jitter, None, scale_prior), model)


class ConjugateGP(pm.gp.Marginal):
    """A Gaussian process with Gaussian noise, integrated out by the cheapest exact solver.

    It takes the place of `pm.gp.Marginal`, and adds `posterior`, `condition` and `explain`.

    Parameters
    ----------
    mean_func, cov_func
        Any PyMC mean function and covariance function.
    solver
        "auto", or one of "state_space", "banded", "low_rank", "grouped", "toeplitz", "kronecker"
        and "dense". Naming one that cannot apply raises an error with its reason.
        `pmgp.Vecchia()` approximates, for many scattered points.
    time_unit
        The unit that dates and durations in `X` are counted in, such as "D". Dates count from
        1970. It may also be passed with the data.

    Examples
    --------
    >>> import pymc as pm, pmgp
    >>> with pm.Model():
    ...     ell = pm.InverseGamma("ell", 5, 5)
    ...     gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=ell))
    ...     y = gp.marginal_likelihood("y", X=[0, 1, 2.5], y=[1, -0.5, 0.3], sigma=0.2)
    >>> gp.posterior({"ell": 1.0}).solver
    'state_space'
    """

    def __init__(
        self,
        *,
        mean_func: Any = _NO_MEAN,
        cov_func: Any = _NO_KERNEL,
        solver: Requested = "auto",
        time_unit: Any = None,
    ) -> None:
        check_solver(solver)
        if not isinstance(cov_func, BaseCovariance):
            raise TypeError(
                f"cov_func is {cov_func!r}. Pass a PyMC covariance function; "
                "pmgp.cov.from_function makes one from a plain function."
            )
        if not callable(mean_func):
            raise TypeError(f"mean_func is {mean_func!r}. Pass one such as pm.gp.mean.Constant(c).")
        super().__init__(mean_func=mean_func, cov_func=cov_func)
        self.solver, self.time_unit = solver, time_unit
        self._model = _model_in_context()
        self._arguments: Arguments | None = None
        self._regression: Regression | None = None

    def __add__(self, other: Any) -> ConjugateGP:
        if not isinstance(other, ConjugateGP):
            raise TypeError(
                f"Cannot add {type(other).__name__} to ConjugateGP. Make both ConjugateGPs."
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

    def _bind(self, arguments: Arguments, model: Any = None) -> Regression:
        """Return this GP with these data, read as any that it has met were."""
        if arguments.time_unit is None:
            met = self._arguments is not None and self.time_unit is None
            unit = self._arguments.time_unit if met else self.time_unit  # type: ignore[union-attr]
            arguments = replace(arguments, time_unit=unit)
        return bind(self, arguments, model or self._model, self._regression)

    def marginal_likelihood(
        self,
        name: str,
        X: Any,
        y: Any,
        sigma: Any,
        jitter: float | None = None,
        is_observed: bool = True,
        *,
        time_unit: Any = None,
        scale_prior: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Add the observations to the model, with f integrated out.

        Parameters
        ----------
        name
            The random variable's name.
        X
            The inputs, one row for each observation: an array, a list, a pandas or xarray object,
            `pm.Data`, or a tensor that may be random.
        y
            The observations, with NaN where one is missing. A shape of (k, n) is k replicates.
        sigma
            The noise: one sd, one for each row, its n × n covariance matrix, or a covariance
            function.
        jitter
            A variance to add to the noise. By default none is added, unless the noise is a
            constant too small for the covariance to factor. A warning then gives the amount.
        is_observed
            As in PyMC, False makes a free variable.
        time_unit
            The unit for dates and durations in `X`.
        scale_prior
            `(alpha, beta)` of an inverse-gamma prior on an unknown factor of the whole covariance,
            noise included. It is integrated out, so the evidence and the posterior are Student-t.
        **kwargs
            Passed on to PyMC, such as `dims`.

        Examples
        --------
        >>> with pm.Model() as model:
        ...     gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
        ...     y = gp.marginal_likelihood("y", X=[0, 1], y=[1, -0.5], sigma=pm.HalfNormal("sigma"))
        >>> model.observed_RVs
        [y]
        """
        if self._regression is not None and self._regression.likelihood is not None:
            raise ValueError(
                f"This GP already has the likelihood {self._regression.likelihood.name!r}. Make "
                "another ConjugateGP for other data, or hold X and y in pm.Data to change them."
            )
        model, unit = pm.modelcontext(None), self.time_unit if time_unit is None else time_unit
        arguments = Arguments(X, y, sigma, jitter, unit, scale_prior)
        variable, regression = add_likelihood(
            name, self._bind(arguments, model.root), jitter is not None, is_observed, **kwargs
        )
        self._model, self._regression, self._arguments = model.root, regression, arguments.copied()
        noise = sigma if isinstance(sigma, BaseCovariance) else regression.structure.noise
        self.X, self.y, self.sigma = X, y, noise
        return variable

    def _own(self) -> Regression:
        if self._regression is None:
            raise ValueError(
                "This GP has no data. Call marginal_likelihood first. For one summand, use the "
                'sum: total.posterior(idata).component(gp), or given={"gp": total}.'
            )
        return self._regression

    def _given(
        self, given: Mapping[str, Any] | None, jitter: float | None
    ) -> tuple[Regression, Quantity]:
        """Return the regression to condition through, and this GP's part of it."""
        given = dict(given or {})
        if unknown := sorted(set(given) - set(_GIVEN_KEYS)):
            raise ValueError(f"given has the key(s) {unknown}. Use only {list(_GIVEN_KEYS)}.")
        total = given.pop("gp", self)
        if not isinstance(total, ConjugateGP):
            raise TypeError(
                f'given["gp"] is a {type(total).__name__}. Pass the sum of ConjugateGPs.'
            )
        holder = self if self._arguments is not None else total
        changes = given if binding.check_jitter(jitter) is None else given | {"jitter": jitter}
        if holder is total and not changes:
            regression = total._own()
        elif holder._arguments is not None:
            arguments = replace(holder._arguments, **changes)
            regression = bind(
                total,
                arguments,
                holder._model,
                holder._own(),
                in_place_of_first=True,
                report_missing="y" in given,
            )
        elif missing := [key for key in _GIVEN_KEYS[1:] if key not in given]:
            raise ValueError(
                f"This GP has no data, and given lacks {missing}. Call marginal_likelihood first, "
                'or for one summand pass given={"gp": total}.'
            )
        else:
            regression = total._bind(Arguments(**changes))
        whole = summands.whole(regression)
        return regression, whole if total is self else summands.component(
            regression, whole, self, "This GP"
        )

    def conditional(
        self,
        name: str,
        Xnew: Any,
        pred_noise: bool = False,
        given: Mapping[str, Any] | None = None,
        jitter: float | None = None,
        *,
        sigma_new: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Add f at new inputs, given the data, to the model. Its draws are pathwise.

        Parameters
        ----------
        name, Xnew
            The random variable's name, and its inputs.
        pred_noise, sigma_new
            Whether to add the noise; and its sd at the new inputs, if `sigma` goes by row.
        given
            Any of "X", "y" and "sigma" to use in place of the likelihood's, and "gp": the sum that
            this GP is a part of.
        jitter
            A variance to add to the noise, and in the log density to the new inputs too.
        **kwargs
            Passed on to PyMC, such as `dims`.

        Examples
        --------
        >>> with model:
        ...     f = gp.conditional("f", [0.5, 3])
        >>> f.type.shape
        (2,)
        """
        regression, quantity = self._given(given, jitter)
        check_request(regression, pred_noise, sigma_new, "pred_noise")
        sd = None if sigma_new is None else sd_graph(sigma_new, Xnew)
        Xnew, now = binding.new_inputs(regression, Xnew)
        check_predicts(regression, [quantity], now)
        if sd is not None:
            check_length(len(typical(sd, regression.model)), len(now))
        if pred_noise:
            quantity = replace(quantity, summands=quantity.summands | {NOISE})
        law = ConditionalLaw.of(
            name, regression, quantity, Xnew, sd, 0.0 if pred_noise and jitter else jitter
        )
        if given:
            _trials(regression).hardest()
        return GaussianProcess(name, law.original, law, **kwargs)

    def predict(
        self,
        Xnew: Any,
        point: Mapping[str, Any] | None = None,
        diag: bool = False,
        pred_noise: bool = False,
        given: Mapping[str, Any] | None = None,
        jitter: float | None = None,
        model: Any = None,
        *,
        sigma_new: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance at one `point`, or with `diag` the variances.

        The other arguments are those of `conditional`. `model` is accepted, and not needed.

        Examples
        --------
        >>> mean, variance = gp.predict([0.5, 3], point={"sigma": 0.2}, diag=True)
        >>> mean.shape, variance.shape
        ((2,), (2,))
        """
        point = as_point(point)
        regression, quantity = self._given(given, jitter)
        check_request(regression, pred_noise, sigma_new, "pred_noise")
        if regression.likelihood is not None and isinstance(point, Mapping):
            # As in PyMC, y is what the likelihood was given, even where it is a free variable.
            point = {k: v for k, v in point.items() if k != regression.likelihood.name}
        if pred_noise:
            quantity = replace(quantity, summands=quantity.summands | {NOISE})
        fit = _fitted(regression, point, (Xnew, sigma_new))
        X = levels.encode(fit, [quantity], Xnew).values
        noise = None if sigma_new is None else NewNoise(fit.draws, sigma_new, Xnew, len(X))
        query = Query(fit, [quantity], X, noise)
        mean, spread = query.moments() if diag else query.covariance()
        spread = spread**2 if diag else spread
        # PyMC returns one covariance for all replicates, as they share it unless their gaps differ.
        return mean if regression.y.ndim == 2 else mean[0], spread[0] if np.all(
            spread == spread[0]
        ) else spread

    def posterior(
        self,
        source: Any = None,
        *,
        data: Literal["fitted", "current"] = "fitted",
        progressbar: bool = True,
    ) -> Posterior:
        """Return the closed-form posterior of f.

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
        >>> gp.posterior({"sigma": 0.2})
        <Posterior: 3 rows, state_space solver, hyperparameters: fixed>
        """
        if data not in ("fitted", "current"):
            raise ValueError(f'data is {data!r}. Pass "fitted" or "current".')
        return whole_posterior(self._own(), source, data, progressbar)

    def condition(
        self,
        X: Any,
        y: Any,
        sigma: Any,
        *,
        jitter: float | None = None,
        time_unit: Any = None,
        scale_prior: Any = None,
        progressbar: bool = True,
    ) -> Posterior:
        """Return the posterior for fixed hyperparameters, with no model and no graph compile.

        The arguments are those of `marginal_likelihood` and `posterior`. `sigma=0` interpolates.

        Examples
        --------
        >>> fixed = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
        >>> fixed.condition([0, 1], [1, -0.5], sigma=0).predict([1])["mean"].round(9).item()
        -0.5
        """
        regression = self._bind(Arguments(X, y, sigma, jitter, time_unit, scale_prior))
        return whole_posterior(regression, None, progressbar=progressbar)

    def explain(self, X: Any = None) -> str:
        """Say which solver runs and its time; if that is long, each obstacle and what helps.

        It is about the likelihood's data, or about the inputs `X` with some noise. With neither,
        it is about 1,000 scattered inputs. A random lengthscale of `Periodic` or `ExpQuad` is
        taken at the low end of its prior.

        Examples
        --------
        >>> print(pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0)).explain([0, 1, 2]))
        state_space solver (a state of size 2), n = 3: about ... and under 1 MB for each gradient.
        """
        regression, note = self._regression, ""
        if X is not None or regression is None:
            if X is None:
                X, note = (
                    binding.made_up_inputs(self.cov_func),
                    "\nThis is for made-up inputs: pass X for yours.",
                )
            now = typical(X, self._model) if isinstance(X, Variable) else X
            arguments = Arguments(X, np.zeros(len(read_table("X", now).columns[0])), 1.0)
            regression = bind(self, arguments, None) if note else self._bind(arguments)
        return _trials(regression).explain() + note
