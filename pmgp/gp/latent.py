"""`LatentGP`, the drop-in for `pm.gp.Latent`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.binding import binding
from pmgp.binding.binding import Arguments, bind
from pmgp.binding.fingerprint import SUFFIX, fingerprint
from pmgp.binding.recorded_solver import record_solver
from pmgp.binding.regression import Regression
from pmgp.data.aliases import Duration, Numeric, TableLike
from pmgp.gp.base import GP, read_given
from pmgp.gp.neighbours import with_fitted_neighbours
from pmgp.gp.ops import observations
from pmgp.gp.ops.conditional import ConditionalLaw
from pmgp.gp.ops.marginal import MarginalLaw
from pmgp.gp.ops.shaped import ShapedInputs, ShapedLaw, SitesTransform
from pmgp.gp.ops.variable import add_variable
from pmgp.gp.roots import colouring_of, explain_roots
from pmgp.graphs.typical import typical
from pmgp.likelihoods.jitter import earlier_jitter, noise_given_f
from pmgp.likelihoods.latent_values import LatentValues
from pmgp.likelihoods.sampled_model import SampledModel
from pmgp.posterior.quantity import Quantity, check_predicts
from pmgp.posterior.results import check_count
from pmgp.solvers.root import ROUNDING_JITTER, Jitter

_GIVEN_KEYS = ("gp", "X", "f")


class LatentGP(GP, pm.gp.Latent):
    """A Gaussian process whose values are sampled, so that they may feed anything in a model.

    It takes the place of `pm.gp.Latent`, and adds `observe`, `posterior` and `explain`. A gradient
    is linear in n for state-space kernels, fixed features and groups of those, and uses a grid's
    axes. Other kernels are dense.

    The parameters are those of `ConjugateGP`. `solver="dense"` and `pmgp.Vecchia` also
    choose the square root of the covariance.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     gp = pmgp.LatentGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.InverseGamma("ell", 5, 5)))
    ...     f = gp.prior("f", X=[0, 1, 2.5])
    ...     y = pm.Poisson("y", pm.math.exp(f), observed=[3, 0, 1])
    >>> model.free_RVs
    [ell, f_rotated_]
    """

    _FIRST_CALL = "prior or observe"
    _jitter = Jitter()

    def prior(
        self,
        name: str,
        X: TableLike | None = None,
        n_outputs: int = 1,
        reparameterize: bool = True,
        jitter: float | None = None,
        *,
        Xs: Sequence[TableLike] | None = None,
        time_unit: Duration | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        """Add f at the inputs to the model, as a function of the standard normals `name_rotated_`.

        Parameters
        ----------
        name, X, Xs, time_unit
            As in `ConjugateGP.marginal_likelihood`.
        n_outputs
            How many independent functions to draw. With several, f has the shape (n_outputs, n).
        reparameterize
            If False, f itself is the random variable.
        jitter
            The variance of white noise in f, which lets the covariance factor. By default there is
            none where the factor needs none, and otherwise about 1e-12 of the kernel's variance. A
            chosen amount is in predictions too.
        **kwargs
            Passed on to PyMC, such as `dims`.

        Examples
        --------
        >>> with pm.Model():
        ...     both = pmgp.LatentGP(cov_func=rough).prior("both", [0, 1, 2.5], n_outputs=2)
        >>> both.type.shape
        (2, 3)
        """
        X = self._first_inputs(X, Xs, kwargs)
        model, white = pm.modelcontext(None), Jitter(binding.check_jitter(jitter))
        arguments = replace(self._without_y(X, time_unit), sigma=0.0)
        regression = self._bind(arguments, model.root)
        regression = replace(regression, solver=binding.solver_without_data(regression))
        count = _outputs_in(model, kwargs.get("dims"), check_count("n_outputs", n_outputs))
        if reparameterize:
            holder: Any = LatentValues()
            f = _coloured(name, regression, count, white, kwargs, holder)
        else:
            colouring_of(regression, white)
            noise = noise_given_f(regression.structure, regression.X, white)
            parameters = regression.prior._replace(noise=noise).flat()[1:]
            sized = count is None or "dims" in kwargs
            holder = MarginalLaw(regression.options, count is not None, None)
            f = add_variable(
                name, parameters, holder, **kwargs | ({} if sized else {"size": count})
            )
        regression = regression.observed_by(SampledModel(f, None, white), y=f)
        self._model, self._arguments = model.root, arguments.copied()
        self._regression = holder.regression = regression.placed(model.name_for(name), False)
        self.X, self.f, self.n_outputs, self._jitter = X, f, count or 1, white
        return f

    def observe(
        self,
        name: str,
        X: TableLike | None = None,
        y: Numeric | None = None,
        likelihood: Callable[..., TensorVariable] | None = None,
        data: Mapping[str, Numeric] | None = None,
        *,
        Xs: Sequence[TableLike] | None = None,
        jitter: float | None = None,
        time_unit: Duration | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        """Add the observations, and f as `name + "_f"`, in coordinates that sample well.

        A quick pilot fit shapes the coordinates, and the posterior does not depend on it. The
        likelihood need not be log-concave. The arguments are those of `LaplaceGP.observe`, and
        `jitter` is as in `prior`.

        Examples
        --------
        >>> with pm.Model() as robust:
        ...     outliers = pmgp.LatentGP(cov_func=rough)
        ...     y = outliers.observe("y", [0, 1, 2], [1, 9, 0], lambda f: pm.StudentT.dist(4, f))
        >>> robust.free_RVs, robust.observed_RVs
        ([y_f], [y])
        """
        X = self._first_inputs(X, Xs, kwargs)
        model, white = pm.modelcontext(None), Jitter(binding.check_jitter(jitter))
        arguments = Arguments(X, y, 0.0, None, time_unit)
        regression = self._bind(arguments, model.root)
        regression.options.method.require("sites")
        for taken in (name, f"{name}_f", name + SUFFIX):
            if model.name_for(taken) in model.named_vars:
                raise ValueError(f"The model already has a variable {taken!r}. Pass another name.")
        outcome = observations.read_outcome(regression, likelihood, data)
        regression, best = with_fitted_neighbours(regression, outcome)
        colouring, own = colouring_of(regression, white)
        pilot, shift = observations.pilot_of(regression, outcome, model.root, best)
        structure, prior, law = regression.structure, regression.prior, ShapedLaw(colouring)
        earlier = earlier_jitter(structure, regression.X) if white.is_least else 0.0
        inputs = ShapedInputs(
            pilot.values - shift,
            pilot.variances,
            noise_given_f(structure, regression.X, white),
            own,
            prior._replace(noise=sum(own[1:], own[0]) + earlier),
        )
        f = add_variable(
            f"{name}_f",
            inputs.flat(),
            law,
            default_transform=SitesTransform(law),
            dims=kwargs.get("dims"),
        )
        regression = regression.observed_by(SampledModel(f, outcome, white))
        law.regression = regression = regression.placed(model.name_for(name))
        observed = observations.observed_as(regression, outcome)
        given_f = observations.GivenF(regression, outcome, observed.dtype)
        variable = add_variable(name, [f, *outcome.inputs], given_f, observed=observed, **kwargs)
        record_solver(regression)
        numbers = np.array(fingerprint(regression, {}))
        model.register_data_var(pt.constant(numbers, model.name_for(name + SUFFIX)))
        self._model, self._regression, self._arguments = model.root, regression, arguments.copied()
        self.X, self.f, self.n_outputs, self._jitter = X, f, 1, white
        return variable

    def _given(self, given: Mapping[str, Any] | None) -> tuple[Regression, Quantity]:
        """Return the regression to condition through, and this GP's part of it."""
        total, given = read_given(given, _GIVEN_KEYS, self, LatentGP)
        if len(given) == 1:
            raise ValueError('given has only one of "X" and "f". Pass both, or neither.')
        holder = total if total._regression is not None or self._regression is None else self
        if not given and holder is total:
            regression = total._own()
        else:
            own = holder._regression
            X, f = (given["X"], given["f"]) if given else (holder._arguments.X, holder.f)  # type: ignore[union-attr]
            unit = (holder._arguments or holder).time_unit
            arguments = Arguments(X, f, 0.0, None, total.time_unit or unit)
            regression = bind(total, arguments, holder._model, own, in_place_of_first=bool(own))
            regression = regression.observed_by(SampledModel(regression.y, None, holder._jitter))
        return regression, self._part_of(total, regression)

    def conditional(
        self,
        name: str,
        Xnew: TableLike,
        given: Mapping[str, Any] | None = None,
        jitter: float | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        """Add f at new inputs, given f at the old ones, to the model. Its draws are pathwise.

        Parameters
        ----------
        name, Xnew
            The random variable's name, and its inputs.
        given
            "X" and "f" to use in place of the GP's own, and "gp": the sum that it is a part of.
        jitter
            A variance to add at the new inputs in the log density. By default it is 1e-12 of the
            kernel's. Draws need none.
        **kwargs
            Passed on to PyMC, such as `dims`.

        Examples
        --------
        >>> with pm.Model():
        ...     gp = pmgp.LatentGP(cov_func=rough)
        ...     f, new = gp.prior("f", [0, 1, 2]), gp.conditional("new", [0.5, 3])
        >>> new.type.shape
        (2,)
        """
        regression, quantity = self._given(given)
        Xnew, now = binding.new_inputs(regression, Xnew)
        check_predicts(regression, [quantity], now)
        if binding.check_jitter(jitter) is None:
            variance = regression.structure.mean_variance(regression.X)
            jitter = ROUNDING_JITTER * float(typical(variance, regression.model))
        law = ConditionalLaw.of(name, regression, quantity, Xnew, None, jitter)
        return add_variable(name, law.original, law, **kwargs)

    def explain(self, X: TableLike | None = None) -> str:
        """Say how f is drawn, with what jitter, and in what time; if that is long, what helps.

        `X` is as in `ConjugateGP.explain`.

        Examples
        --------
        >>> print(pmgp.LatentGP(cov_func=rough).explain([0, 1, 2]))
        f at n = 3 rows comes from 3 standard normals: about ... for each gradient.
        Matern32: a recursion on a state of size 2.
        f has no jitter.
        """
        regression, note = self._to_explain(X)
        lines = explain_roots(regression, self._jitter if X is None else Jitter())
        if regression.observation.outcome is not None:
            lines += f"\nIts sites take the {observations.with_sites(regression).explain()}"
        return lines + note


def _outputs_in(model: pm.Model, dims: Any, count: int) -> int | None:
    """Return how many functions there are, or None for one with no axis of its own."""
    if dims is not None and not isinstance(dims, str) and len(dims) == 2 and dims[0] is not None:
        return int(typical(model.dim_lengths[dims[0]]))
    return count if count > 1 else None


def _coloured(
    name: str,
    regression: Regression,
    count: int | None,
    jitter: Jitter,
    options: Any,
    mark: LatentValues,
) -> TensorVariable:
    (colouring, own), prior = colouring_of(regression, jitter), regression.prior
    dims, size = options.pop("dims", None), colouring.size(prior.X)
    # As in PyMC, the normals have the dimensions of f, where there is one for each row.
    if dims is not None and colouring.goes_by_row:
        options["dims"] = dims
    shape = (size,) if count is None else (count, size)
    z = pm.Normal(f"{name}_rotated_", **options | ({} if "dims" in options else {"shape": shape}))
    return pm.Deterministic(name, mark(colouring.f(z, own, prior, count)), dims=dims)
