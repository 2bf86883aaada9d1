"""`ConjugateGP`, the drop-in for `pm.gp.Marginal`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE
from pmgp.algebra.validity import with_cholesky_factor
from pmgp.binding import binding
from pmgp.binding.binding import Arguments, bind
from pmgp.binding.recorded_solver import record_solver
from pmgp.binding.regression import Regression
from pmgp.binding.source import as_point
from pmgp.data.aliases import Duration, Noise, Numeric, TableLike
from pmgp.data.labels import row_labels
from pmgp.errors import JitterWarning, warn
from pmgp.gp.base import GP, fitted, read_given, trials_of, whole_posterior
from pmgp.gp.checks import least_jitter
from pmgp.gp.neighbours import with_fitted_neighbours
from pmgp.gp.ops.conditional import ConditionalLaw
from pmgp.gp.ops.marginal import MarginalLaw
from pmgp.gp.ops.variable import add_variable
from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.typical import typical
from pmgp.posterior import Posterior
from pmgp.posterior.predict import new_inputs
from pmgp.posterior.predict.noise import NewNoise, check_length, check_request, sd_graph
from pmgp.posterior.predict.summaries import Query
from pmgp.posterior.quantity import Quantity, check_predicts

_GIVEN_KEYS = ("gp", "X", "y", "sigma")


def _with_needed_jitter(regression: Regression, jitter_given: bool) -> Regression:
    """Try the regression, and return it with jitter if its noise is too small a constant."""
    trials = trials_of(regression)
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
    name: str,
    regression: Regression,
    jitter_given: bool,
    is_observed: bool = True,
    **kwargs: object,
) -> tuple[TensorVariable, Regression]:
    """Add the observations to the model in context. Return them, and the regression as placed."""
    regression = _with_needed_jitter(regression, jitter_given)
    regression = with_fitted_neighbours(regression)[0]
    regression = regression.placed(pm.modelcontext(None).name_for(name), is_observed)
    assert regression.likelihood is not None
    observed, mean, *rest = regression.graphs
    if is_observed:
        kwargs["observed"] = regression.y
    if regression.y.ndim == 2 and not {"shape", "size", "dims"} & set(kwargs):
        kwargs["size"] = observed.shape[:1]
    law = MarginalLaw(regression.options, regression.y.ndim == 2, regression.likelihood.values)
    law.regression = regression
    variable = add_variable(name, [mean, *rest], law, **kwargs)
    record_solver(regression)
    return variable, regression


def model_of(gp: ConjugateGP) -> pm.Model:
    """Return the GP's own model, or else the one in context."""
    return gp._model or pm.Model.get_context(error_if_none=False)


def likelihood_name(gp: ConjugateGP) -> str | None:
    likelihood = gp._regression and gp._regression.likelihood
    return likelihood.name if likelihood else None


def with_other_data(
    gp: ConjugateGP, X: TableLike, y: Numeric, sigma: Noise, model: pm.Model
) -> Regression:
    """Return the GP with these data, and with the options that its own data came with."""
    own = gp._arguments
    jitter, scale_prior = (None, None) if own is None else (own.jitter, own.scale_prior)
    return gp._bind(Arguments(X, y, sigma, jitter, None, scale_prior), model)


class ConjugateGP(GP, pm.gp.Marginal):
    """A Gaussian process with Gaussian noise, integrated out by the cheapest exact solver.

    It takes the place of `pm.gp.Marginal`, and adds `posterior`, `condition` and `explain`.

    Parameters
    ----------
    mean_func, cov_func
        Any PyMC mean function and covariance function.
    solver
        "auto", or one of "state_space", "banded", "low_rank", "grouped", "areas", "toeplitz",
        "kronecker" and "dense". Naming one that cannot apply raises an error with its reason.
        `pmgp.Vecchia()` approximates, for many scattered points.
    time_unit
        The unit that dates and durations in `X` are counted in, such as "D". Dates count from
        1970. It may also be passed with the data.
    cov_funcs
        In the place of `cov_func`, a kernel for each axis of a grid. Their product is the kernel.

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

    _FIRST_CALL = "marginal_likelihood"

    def prior(self, *args: object, **kwargs: object) -> Any:
        """Refuse: f is integrated out here.

        Examples
        --------
        >>> gp.prior("f", [0, 1])
        Traceback (most recent call last):
        NotImplementedError: ConjugateGP integrates f out, ...
        """
        raise NotImplementedError(
            "ConjugateGP integrates f out, so f is no variable of the model. To feed f into "
            "anything else, use pmgp.LatentGP.prior."
        )

    def marginal_likelihood(
        self,
        name: str,
        X: TableLike | None = None,
        y: Numeric | None = None,
        sigma: Noise | None = None,
        jitter: float | None = None,
        is_observed: bool = True,
        *,
        Xs: Sequence[TableLike] | None = None,
        time_unit: Duration | None = None,
        scale_prior: Sequence[Numeric] | None = None,
        **kwargs: object,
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
        Xs
            In the place of `X`, the axes of a grid, as in `pm.gp.MarginalKron`.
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
        X = self._first_inputs(X, Xs, kwargs)
        model, unit = pm.modelcontext(None), self.time_unit if time_unit is None else time_unit
        arguments = Arguments(X, y, sigma, jitter, unit, scale_prior)
        variable, regression = add_likelihood(
            name, self._bind(arguments, model.root), jitter is not None, is_observed, **kwargs
        )
        self._model, self._regression, self._arguments = model.root, regression, arguments.copied()
        noise = sigma if isinstance(sigma, BaseCovariance) else regression.structure.noise
        self.X, self.y, self.sigma = X, y, noise
        return variable

    def _given(
        self, given: Mapping[str, Any] | None, jitter: float | None
    ) -> tuple[Regression, Quantity]:
        """Return the regression to condition through, and this GP's part of it."""
        total, given = read_given(given, _GIVEN_KEYS, self, ConjugateGP)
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
        return regression, self._part_of(total, regression)

    def conditional(
        self,
        name: str,
        Xnew: TableLike,
        pred_noise: bool = False,
        given: Mapping[str, Any] | None = None,
        jitter: float | None = None,
        *,
        sigma_new: Noise | None = None,
        **kwargs: object,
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
        sd = None if sigma_new is None else sd_graph(sigma_new, row_labels(Xnew))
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
            trials_of(regression).hardest()
        return add_variable(name, law.original, law, **kwargs)

    def predict(
        self,
        Xnew: TableLike,
        point: Mapping[str, Any] | None = None,
        diag: bool = False,
        pred_noise: bool = False,
        given: Mapping[str, Any] | None = None,
        jitter: float | None = None,
        model: pm.Model | None = None,
        *,
        sigma_new: Noise | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance at one `point`, or with `diag` the variances.

        The other arguments are those of `conditional`. `model` is accepted, and not needed. The
        covariance has a Cholesky factor, as `pm.MvNormal` needs: where rounding would leave it
        none, its diagonal is raised by about that rounding error.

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
        binding.refuse_other_models(regression, Xnew, () if point is None else point)
        fit = fitted(regression, point, (Xnew, sigma_new))
        X = new_inputs.encode(fit, [quantity], Xnew).values
        noise = (
            None if sigma_new is None else NewNoise(fit.draws, sigma_new, row_labels(Xnew), len(X))
        )
        query = Query(fit, [quantity], X, noise)
        mean, spread = query.moments() if diag else query.covariance()
        spread = spread**2 if diag else np.array([with_cholesky_factor(each) for each in spread])
        # PyMC returns one covariance for all replicates, as they share it unless their gaps differ.
        return mean if regression.y.ndim == 2 else mean[0], spread[0] if np.all(
            spread == spread[0]
        ) else spread

    def condition(
        self,
        X: TableLike,
        y: Numeric,
        sigma: Noise,
        *,
        jitter: float | None = None,
        time_unit: Duration | None = None,
        scale_prior: Sequence[Numeric] | None = None,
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
        return whole_posterior(with_fitted_neighbours(regression)[0], None, progressbar=progressbar)

    def explain(self, X: TableLike | None = None) -> str:
        """Say which solver runs and its time; if that is long, each obstacle and what helps.

        It is about the likelihood's data, or about the inputs `X` with some noise. With neither,
        it is about 1,000 scattered inputs. A random lengthscale of `Periodic` or `ExpQuad` is
        taken at the low end of its prior.

        Examples
        --------
        >>> print(pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0)).explain([0, 1, 2]))
        state_space solver (a state of size 2), n = 3: about ... and under 1 MB for each gradient.
        """
        regression, note = self._to_explain(X)
        return trials_of(regression).explain() + note
