"""Fits a GP's hyperparameters to one data set after another, with a single compile."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import join_nonshared_inputs
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import optimize

from pmgp.binding.binding import symbolic_inputs
from pmgp.binding.regression import Regression
from pmgp.coverage._analysis import Analysis
from pmgp.gp.conjugate import add_likelihood, likelihood_name
from pmgp.graphs.evaluator import Evaluator, unknowns

Array = np.ndarray

_X, _Y = "coverage_study_X", "coverage_study_y"
_COMPILING = threading.Lock()
# The tolerance on gradient / √n, which is about the distance from the mode in posterior sds.
_FLAT = 0.01


def priors(analysis: Analysis, regression: Regression) -> list[TensorVariable]:
    """Return the model's variables that a refit needs, or raise if it cannot be repeated."""
    model: Any = analysis.model
    if others := [rv.name for rv in model.observed_RVs if rv.name != likelihood_name(analysis.gp)]:
        raise ValueError(
            f"model also observes {others}, which the study cannot simulate. Pass a model with "
            "only the GP and its priors."
        )
    if absent := [each.name for each in unknowns(regression.graphs) if each not in model.free_RVs]:
        raise ValueError(f"The GP depends on {absent}, which model lacks. Pass the GP's own model.")
    needed = set(ancestors([*regression.graphs, *model.potentials]))
    return [rv for rv in model.free_RVs if rv in needed]


def _with_changeable_data(analysis: Analysis, first: Regression) -> pm.Model:
    """Return a model of the priors and the GP alone. It takes over the variables of the user's."""
    model: Any = analysis.model
    with pm.Model(model=None) as fresh:
        for rv in priors(analysis, first):
            fresh.register_rv(
                rv,
                rv.name,
                default_transform=None,
                transform=model.rvs_to_transforms[rv],
                initval=model.rvs_to_initial_values[rv],
            )
        for potential in model.potentials:
            pm.Potential(potential.name, potential)
        # The inputs are already encoded, so the groups keep the order that they were bound in.
        X = symbolic_inputs("X", pm.Data(_X, np.array(first.X)))
        y = pm.Data(_Y, Evaluator([first.y])()[0])
        changeable = replace(first, X=X, y=y, coordinates=None, model=fresh)
        add_likelihood("coverage_study", changeable, bool(first.jitter))
    return fresh


class MapRefit:
    """The MAP estimate, as `pm.find_MAP` defines it."""

    def __init__(self, analysis: Analysis, first: Regression) -> None:
        with _COMPILING:
            self.model = model = _with_changeable_data(analysis, first)
            start = model.initial_point(random_seed=0)
            self.start = DictToArrayBijection.map({v.name: start[v.name] for v in model.value_vars})
            [cost], flat = join_nonshared_inputs(
                start, [-model.logp(jacobian=False)], model.value_vars
            )
            cost = pm.pytensorf.rewrite_pregrad(cost)
            self.function = compile_graph([flat], [cost, pt.grad(cost, flat)])
            self.values = model.replace_rvs_by_values(model.free_RVs)

    def _cost(self, flat: Array) -> tuple[float, Array]:
        cost, gradient = self.function(flat)
        if np.isfinite(cost) and np.isfinite(gradient).all():
            return float(cost), gradient
        return np.inf, np.zeros_like(flat)

    def __call__(self, X: Array, y: Array, seed: int) -> tuple[Any, int]:
        """Return the values by name, and the number of divergences."""
        model = self.model
        model[_X].set_value(X)
        model[_Y].set_value(y)
        for method in ("L-BFGS-B", "BFGS"):
            with np.errstate(all="ignore"):
                found = optimize.minimize(self._cost, self.start.data, jac=True, method=method)
            if np.isfinite(found.fun) and np.abs(found.jac).max() <= _FLAT * np.sqrt(len(y)):
                break
        else:
            raise RuntimeError(f"The search for the MAP did not converge: {found.message}")
        point = DictToArrayBijection.rmap(RaveledVars(found.x, self.start.point_map_info))
        values = Evaluator(self.values, {each: point[each.name] for each in model.value_vars})()
        return {rv.name: value for rv, value in zip(model.free_RVs, values, strict=True)}, 0


class NutsRefit:
    """Draws by NUTS."""

    def __init__(self, analysis: Analysis, first: Regression, options: Mapping[str, Any]) -> None:
        import nutpie

        self.options = {"draws": 500, "tune": 500, "chains": 2, **options}
        with _COMPILING:
            fresh = _with_changeable_data(analysis, first)
            self.compiled = nutpie.compile_pymc_model(fresh, freeze_model=False)

    def __call__(self, X: Array, y: Array, seed: int) -> tuple[Any, int]:
        """Return the draws, and the number of divergences."""
        import nutpie

        compiled = self.compiled.with_data(**{_X: X, _Y: y})
        trace = nutpie.sample(
            compiled, seed=seed, cores=1, progress_bar=False, save_warmup=False, **self.options
        )
        return trace["posterior"].to_dataset(), int(trace["sample_stats"]["diverging"].sum())
