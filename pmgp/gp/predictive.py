"""Posterior predictive sampling in which every GP is conditional on the data of the fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pmgp.algebra.form import NOISE, KernelTerm
from pmgp.binding.earlier_traces import as_sampled
from pmgp.binding.groups import check_positions
from pmgp.binding.present import Present
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws, read_source
from pmgp.data.aliases import Seed, Source
from pmgp.data.observed import check_inputs
from pmgp.data.traces import Trace
from pmgp.gp.in_model import conditioned_elsewhere, gps_in, is_fitted, normals_of
from pmgp.gp.ops.conditional import ConditionalInputs, ConditionalLaw
from pmgp.gp.ops.marginal import stretched
from pmgp.graphs.evaluator import Evaluator, sources, unknowns
from pmgp.graphs.internals import with_given
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.summaries import generator
from pmgp.posterior.quantity import check_predicts
from pmgp.posterior.terms import summands
from pmgp.solvers.memory import require_memory

Array = np.ndarray
type Names = str | Sequence[str] | None


def sample_posterior_predictive(
    trace: Source,
    model: pm.Model | None = None,
    *,
    var_names: Names = None,
    sample_vars: Names = None,
    freeze_vars: Names = None,
    fresh: bool | Names = False,
    random_seed: Seed = None,
    progressbar: bool = True,
    extend_inferencedata: bool = False,
    **kwargs: Any,
) -> Any:
    """Draw as `pm.sample_posterior_predictive` does, with every GP given the data of the fit.

    At the fitted inputs the draws are replicates of the data. After `pm.set_data` they are
    predictions at the inputs that the model now holds, of any number.

    Parameters
    ----------
    trace, model, var_names, sample_vars, freeze_vars, random_seed, progressbar, **kwargs
        As in PyMC, which gets any other keyword, such as `predictions=True`.
    fresh
        True draws every GP's f from its prior again, at the fitted hyperparameters, as for a new
        series. Or name the variables for which to do so.
    extend_inferencedata
        Add the draws to `trace`. Its record of the fitted data is kept.

    Examples
    --------
    >>> with model:
    ...     new = pmgp.sample_posterior_predictive([{"sigma": 0.01}] * 10, progressbar=False)
    >>> new.posterior_predictive["y"].mean(("chain", "draw")).values.round(1).tolist()
    [1.0, -0.5, 0.3]
    """
    model, rng = pm.modelcontext(model), generator(random_seed)
    source, gps = _as_trace(trace, model), gps_in(model)
    resampled, frozen = _listed(sample_vars), _listed(freeze_vars)
    outputs = _listed(var_names) if var_names is not None else resampled or None
    needed = set(ancestors([model[x] for x in outputs] if outputs else model.observed_RVs))
    held, again = Trace.of(source), _fresh(gps, fresh, resampled)
    present = Present(model, held)
    for variable, regression in gps.items():
        own = normals_of(variable, model)
        if variable in again:
            resampled += [own.name] * (own in model.free_RVs and own.name not in resampled)
            continue
        if variable.name in frozen or not is_fitted(variable, regression, model, held.draws):
            continue
        conditionals = _conditionals(regression, needed)
        if variable not in needed and not conditionals:
            continue
        draws = read_source(regression, source)
        if conditionals and present.differs(regression.graphs, draws):
            raise ValueError(
                f"{conditionals[0]!r} is conditioned on the data of {variable.name!r} as they "
                "stand, and they have been set since the fit. Set them back, or leave it out of "
                f"var_names: {variable.name!r} itself is predicted at the present inputs."
            )
        is_observed = variable in model.observed_RVs
        if variable in needed and (is_observed or present.differs(regression.prior_graphs, draws)):
            _check_hyperparameters(variable, regression, draws, present, resampled)
            own_gp = as_sampled(regression, draws.fixed, draws.drawn, draws.has_earlier_jitter)
            values = _drawn(variable, own_gp, draws, present, rng, Execution(progressbar))
            present.replaced[variable] = values
        elif own is not variable and variable.name not in held.draws and variable in draws.drawn:
            # An earlier version made this f of the normals, and PyMC would make another.
            present.replaced[variable] = draws.drawn[variable]
        frozen += [x.name for x in {variable, own} if x in present.replaced or x.name in held.draws]
        resampled = [name for name in resampled if name != variable.name]
    if outputs is None and resampled:
        outputs = [each.name for each in model.observed_RVs]
    with conditioned_elsewhere():
        result = pm.sample_posterior_predictive(
            _with_draws(source, model, present.replaced),
            with_given(model, [each for each in present.replaced if each in model.observed_RVs]),
            var_names=outputs,
            sample_vars=resampled or None,
            freeze_vars=frozen or None,
            random_seed=rng,
            progressbar=progressbar,
            **kwargs,
        )
    if not (
        extend_inferencedata and isinstance(trace, xr.DataTree) and hasattr(result, "children")
    ):
        return result
    kept = {"observed_data", "constant_data"} & set(trace.children)
    trace.update({name: group for name, group in result.children.items() if name not in kept})
    return trace


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _as_trace(trace: Source, model: pm.Model) -> xr.DataTree | xr.Dataset:
    if isinstance(trace, pm.backends.base.MultiTrace):
        return pm.to_inference_data(trace, model=model)
    if isinstance(trace, list) and trace and all(isinstance(each, Mapping) for each in trace):
        columns = {name: np.array([[point[name] for point in trace]]) for name in trace[0]}
        return _dataset(columns, ("chain", "draw")).assign_coords(
            chain=[0], draw=np.arange(len(trace))
        )
    if not isinstance(trace, xr.DataTree | xr.Dataset):
        raise TypeError(
            f"trace is a {type(trace).__name__}. Pass the result of pm.sample, or a list of points."
        )
    return trace


def _dataset(arrays: Mapping[str, Array], front: Sequence[str], tag: str = "dim") -> xr.Dataset:
    return xr.Dataset(
        {
            name: ((*front, *(f"{name}_{tag}_{i}" for i in range(x.ndim - len(front)))), x)
            for name, x in arrays.items()
        }
    )


def _fresh(
    gps: Mapping[Variable, Regression], fresh: bool | Names, resampled: list[str]
) -> set[Variable]:
    """Return the GPs to draw from their priors. Resampling a GP's normals also asks for that."""
    if isinstance(fresh, bool):
        return {x for x in gps if fresh or f"{x.name}_rotated_" in resampled}
    by_name = {name: x for x, own in gps.items() for name in (own.name, x.name)}
    if unknown := sorted(set(_listed(fresh)) - set(by_name)):
        raise ValueError(f"fresh has {unknown}, but the GPs are {sorted(by_name)}. Pass those.")
    return {by_name[name] for name in _listed(fresh)} | _fresh(gps, False, resampled)


def _conditionals(regression: Regression, needed: set[Variable]) -> list[str]:
    """Return the names of the variables that `gp.conditional` made from this GP's data."""
    laws = (getattr(each.owner and each.owner.op, "law", None) for each in needed)
    return [x.name for x in laws if isinstance(x, ConditionalLaw) and x.conditions_on is regression]


def _check_hyperparameters(
    variable: Variable, regression: Regression, draws: Draws, present: Present, resampled: list[str]
) -> None:
    """Refuse a kernel other than the fitted one: the data say nothing of its f."""
    form, slots = regression.structure.form, regression.prior.slots
    in_f = {x for term in form.terms if term.summand != NOISE for x in _slots(term)}
    inputs = set(ancestors([slots[0]]))
    own = [x for x in sources([slots[slot] for slot in in_f]) if x not in inputs]
    changed = [each.name for each in own if present.differs([each], draws)]
    read = ancestors([*regression.prior_graphs, *regression.outcome_inputs])
    if changed := changed or [each.name for each in read if each.name in resampled]:
        raise ValueError(
            f"{changed[0] or 'A shared variable'} is no longer as it was fitted, so "
            f"{variable.name!r} cannot be conditioned on the data. Restore it, sample again, or "
            f"pass fresh=[{variable.name!r}] to draw f from its prior."
        )


def _slots(term: KernelTerm) -> set[int]:
    own = {term.scale, *(slot for leaf in term.leaves for slot in (leaf.slot, *leaf.parameters))}
    return {slot for slot in own if slot > 0}


def _drawn(
    variable: Variable,
    regression: Regression,
    draws: Draws,
    present: Present,
    rng: np.random.Generator,
    execution: Execution,
) -> Array:
    """Return the variable for each draw: the fit's kernel terms, and the present model's rest."""
    fit, seed = Fit(regression, draws), pt.lscalar()
    if fit.accuracy is not None:
        fit.accuracy.require()
    outcome = regression.observation.outcome if variable in present.model.observed_RVs else None
    inputs = present.graphs(regression, outcome.inputs) if outcome else []
    graph = _conditional(variable, regression, present, seed)
    seeds = {seed: rng.integers(2**63, size=draws.count)}
    values = Evaluator([graph, *inputs], draws.fixed, {**draws.drawn, **present.values, **seeds})

    def one(draw: int) -> Array:
        f, *given = values(draw)
        return f if outcome is None else outcome.draw(f, given, rng)

    first = one(0)
    require_memory(8.0 * first.size * draws.count, "Holding the draws", "Thin the trace.")
    found = np.empty((draws.count, *first.shape))
    with execution.showing(f"Conditioning {variable.name} ...") as shown:
        for draw in range(draws.count):
            found[draw] = one(draw) if draw else first
            shown.advance(1 / draws.count)
    return (found if variable.ndim == 2 else found[:, 0]).astype(variable.dtype)


def _conditional(
    variable: Variable, regression: Regression, present: Present, seed: TensorVariable
) -> Any:
    """Return the graph of one draw, (replicates, m): f, with any Gaussian noise that y has."""
    structure, prior = regression.structure, regression.prior
    quantity, X = replace(summands.whole(regression), means=()), regression.X
    if isinstance(X, Variable):
        [X] = present.graphs(regression, [X])
        X = X if unknowns([X]) else Evaluator([X])()[0]
    now = X if isinstance(X, np.ndarray) else Evaluator([X], drawn=present.values)(0)[0]
    check_inputs(now)
    check_positions(structure, regression.encoding, now)
    check_predicts(regression, [quantity], now)
    for grouping in structure.groupings:
        column = regression.encoding.columns[grouping.column]
        if grouping.values and column.unseen(now[:, grouping.column]).any():
            raise ValueError(
                f"Column {column.name!r} of X has a new group, and the model has values for each "
                "known one only. Use gp.posterior(idata).new_group(...)."
            )
    white = structure.white_variance(regression.X, summands=[NOISE]) + regression.jitter
    blank = regression.functions.blank_slots()
    mean, white, *by_row = present.graphs(
        regression, [prior.mean, white, *(prior.slots[slot] for slot in blank)]
    )
    quantity = replace(quantity, summands=quantity.summands | {NOISE})
    law = ConditionalLaw.of(variable.name, regression, quantity, X, pt.sqrt(white), None)
    # A noise matrix has no value at other inputs than its own, which these then are.
    slots = ConditionalInputs.of(structure.form, law.original).slots
    own = {slots[slot]: each for slot, each in zip(blank, by_row, strict=True)}
    f = law.draws([own.get(each, each) for each in law.original], 1, seed)[0]
    return f + stretched(mean, tuple(f.shape))


def _with_draws(
    source: xr.DataTree | xr.Dataset, model: pm.Model, replaced: Mapping[Variable, Array]
) -> xr.DataTree | xr.Dataset:
    """Return the trace with these draws, and without the deterministics that they outdate."""
    is_whole = isinstance(source, xr.DataTree) and not source.data_vars
    old = source["posterior"] if is_whole else source
    old = old.to_dataset() if isinstance(old, xr.DataTree) else old
    front = [dim for dim in ("chain", "draw", "sample") if dim in old.dims]
    shape = [old.sizes[dim] for dim in front]
    stale = [x.name for x in model.deterministics if not set(replaced).isdisjoint(ancestors([x]))]
    arrays = {x.name: values.reshape(*shape, *values.shape[1:]) for x, values in replaced.items()}
    new = old.drop_vars([*stale, *arrays], errors="ignore").assign(_dataset(arrays, front, "new"))
    if not is_whole:
        return new
    groups = {name: source[name] for name in source.children if name.endswith("_data")}
    return xr.DataTree.from_dict(groups | {"posterior": new})
