"""Puts closed-form results into ArviZ's own groups."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from pmgp.data.aliases import Seed, TableLike
from pmgp.diagnostics.held_out import observed_terms, predictive_components
from pmgp.diagnostics.report import input_names
from pmgp.posterior import Posterior, access
from pmgp.posterior.predict.summaries import generator


def to_arviz(
    post: Posterior,
    idata: xr.DataTree,
    Xnew: TableLike | None = None,
    *,
    var_name: str | None = None,
    prediction_name: str = "f",
    random_seed: Seed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> xr.DataTree:
    """Return a copy of the trace with what `az.loo`, `az.loo_pit` and ArviZ's plots need.

    `log_likelihood` gains each observation's log density given the others, and
    `posterior_predictive` a replicate of it from that same conditional. (PyMC's own replicates
    draw f from its prior, and make LOO-PIT reject a right model.) `constant_data` gains the
    inputs, as `<var_name>_<input>`. Nothing is overwritten: a name that is taken raises.

    Parameters
    ----------
    post, idata
        A posterior, and the result of `pm.sample` that it was made from.
    Xnew, prediction_name
        New inputs, if any. `predictions` then gains joint draws of `post` at them under that
        name, and `predictions_constant_data` the inputs.
    var_name
        The name for the observations. By default it is the likelihood's, with `_observed` added
        if some are missing, since ArviZ takes no NaN. A new name is added to `observed_data`.

    Examples
    --------
    >>> import arviz as az
    >>> sigmas = np.random.default_rng(1).uniform(0.1, 0.5, (2, 100))
    >>> idata = az.from_dict({"posterior": {"sigma": sigmas}})  # or pm.sample()
    >>> tree = pmgp.to_arviz(gp.posterior(idata), idata, random_seed=1)
    >>> az.loo_pit(tree)["y"].shape
    (3,)
    """
    access.check_posterior(post)
    _check_draws(post, idata)
    y, name = post.data, access.likelihood_name(post)
    complete = not y.isnull().any()
    name = var_name or (name if complete else f"{name}_observed")
    for group in ("log_likelihood", "posterior_predictive"):
        _check_free(idata, group, name, "var_name")
    if Xnew is not None:
        _check_free(idata, "predictions", prediction_name, "prediction_name")
    rng = generator(random_seed)
    execution: dict[str, Any] = {"progressbar": progressbar, "executor": executor}
    held = observed_terms(post.leave_one_out(**execution).assign(y=y))
    values = held["y"].astype(np.int64) if access.is_discrete(post) else held["y"]
    observed = _observed(idata, name, values, y.shape if complete else held["y"].shape)

    def by_draw(values: np.ndarray) -> xr.DataArray:
        draws = {dim: held[dim].to_numpy() for dim in ("chain", "draw")}
        like = observed.expand_dims(draws)
        return like.copy(data=values.reshape(like.shape))

    names = [each for each in input_names(held) if each not in ("row", "replicate")]
    inputs = {each: np.reshape(held[each].to_numpy(), observed.shape) for each in names}
    added = {
        "log_likelihood": {name: by_draw(held["log_density"].to_numpy())},
        "posterior_predictive": {
            name: by_draw(_replicates(post, predictive_components(held), rng))
        },
        "observed_data": {name: observed},
        "constant_data": {
            f"{name}_{k}": observed.copy(data=v).assign_attrs(held[k].attrs)
            for k, v in inputs.items()
        },
    }
    if Xnew is not None:
        f = post.draw(Xnew, random_seed=rng, **execution)
        dim = {"point": f"{prediction_name}_dim_0"}
        added["predictions"] = {prediction_name: f.drop_vars(input_names(f)).rename(dim)}
        added["predictions_constant_data"] = {
            f"{prediction_name}_{each}": xr.DataArray(
                f[each].to_numpy(), dims=dim["point"], attrs=f[each].attrs
            )
            for each in input_names(f)
        }
    return _with(idata, added)


def _replicates(
    post: Posterior, parts: access.MixtureComponents, rng: np.random.Generator
) -> np.ndarray:
    if access.has_likelihood(post):
        values = np.concatenate([each for _, each in access.replicates(post, parts, 1, rng)])
        return values.astype(np.int64) if access.is_discrete(post) else values
    means, scales, df = parts
    errors = rng.standard_normal(means.shape) if np.isinf(df).all() else rng.standard_t(df)
    return means + scales * errors


def _check_draws(post: Posterior, idata: xr.DataTree) -> None:
    if access.draw_shape(post) == (1, 1):
        raise ValueError(
            "post has fixed hyperparameters, and ArviZ's groups need draws. Use pmgp.loo, "
            "pmgp.loo_residuals and pmgp.plot_loo, which are exact then."
        )
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata has no posterior group. Pass the DataTree that pm.sample returns.")
    draws = idata.children["posterior"].to_dataset()
    shape = draws.sizes.get("chain"), draws.sizes.get("draw")
    if shape != access.draw_shape(post) or not all(
        name in draws
        and draws[name].size == values.size
        and np.allclose(
            np.ravel(draws[name].transpose("chain", "draw", ...)), values.ravel(), atol=0
        )
        for name, values in access.hyperparameters(post).items()
    ):
        raise ValueError(
            "idata holds other draws than post. Pass the trace that post was made from."
        )


def _stored(tree: xr.DataTree, group: str, name: str) -> xr.DataArray | None:
    return tree.children[group].to_dataset().get(name) if group in tree.children else None


def _check_free(tree: xr.DataTree, group: str, name: str, argument: str) -> None:
    if _stored(tree, group, name) is not None:
        raise ValueError(
            f"idata already has {name!r} in {group}, and nothing is overwritten. Pass "
            f'{argument}="{name}_gp" or another new name, or a trace without that group.'
        )


def _observed(tree: xr.DataTree, name: str, y: xr.DataArray, shape: Any) -> xr.DataArray:
    """Return the observations with the trace's own dimensions, or else with new ones."""
    stored = _stored(tree, "observed_data", name)
    if stored is None:
        dims = [f"{name}_dim_{place}" for place in range(len(shape))]
        places = [y["row"].to_numpy()] if y.shape == shape and "replicate" not in y.coords else None
        return xr.DataArray(y.to_numpy().reshape(shape), places, dims)
    if not np.array_equal(np.ravel(stored), y):
        raise ValueError(
            f"observed_data holds other values of {name!r} than the {y.size} that post observed. "
            "Pass var_name= a new name."
        )
    return stored


def _with(tree: xr.DataTree, added: dict[str, dict[str, xr.DataArray]]) -> xr.DataTree:
    tree = tree.copy(deep=True)
    for group, variables in added.items():
        old = tree.children[group].to_dataset() if group in tree.children else xr.Dataset()
        try:
            merged = xr.merge([old, xr.Dataset(variables)], compat="equals", join="exact")
        except ValueError as error:
            raise ValueError(
                f"{list(variables)} would clash with what {group} holds. Pass other names as "
                "var_name= or prediction_name=."
            ) from error
        tree[group] = merged
    return tree
