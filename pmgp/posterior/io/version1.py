"""Opens format version 1: a `Posterior` pickled with all its internals.

Those internals are gone, so each becomes an inert stand-in that only holds its attributes. The
public parts are lifted from the stand-ins into a record of version 2.
"""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import pandas as pd
import pytensor.tensor as pt
from pymc.gp import cov as stock

from pmgp import cov
from pmgp.cov import constructors
from pmgp.posterior.io.pickling import (
    ENTRY_POINT,
    PUBLIC_MODULES,
    PublicPickler,
    is_ours,
    public_paths,
)
from pmgp.posterior.io.variables import describe_model

_NOISE = -1  # the summand that the noise's terms had
_OPS = {"MaternOp": "matern", "HeldConstant": "held_constant"}


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


@cache
def _stand_in(name: str) -> type:
    return type(name, (_StandIn,), {"__module__": "format version 1"})


def _import(name: str) -> Any:
    return importlib.import_module("pmgp" if is_ours(name) and name not in PUBLIC_MODULES else name)


class OldUnpickler(pickle.Unpickler):
    """Reads later versions too, which name nothing of pmgp's but the entry point."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        if not is_ours(module) or (module, name) == ENTRY_POINT:
            return super().find_class(module, name)
        if name in ("Kind", "Role"):
            return str
        # Users' code may call or subclass what is public. Instances only hold their old attributes.
        public = {path.partition(":")[2]: each for each, path in public_paths().items()}
        public["SizedByGroup"] = type(constructors.blank(cov.ByGroup, True))
        public["FunctionKernel"] = type(constructors.blank(cov.from_function, True))
        return public[name] if name in public and name != "Posterior" else _stand_in(name)


def _is_stand_in(value: Any) -> bool:
    value = value.func if isinstance(value, partial) else value
    return issubclass(value if isinstance(value, type) else type(value), _StandIn)


class _Upgrader(PublicPickler):
    def reducer_override(self, obj: Any) -> Any:
        name = type(obj).__name__
        if _is_stand_in(obj):
            if name in _OPS:
                return constructors.make_op, (_OPS[name],)
            if name == "_NumpyFeatures":
                own = obj.feature_map
                return constructors.make_op, ("numpy_features", own.name, own.function, own.width)
            # Such as a posterior that is an attribute of an object in a function's closure.
            return type(None), ()
        if isinstance(obj, stock.BaseCovariance) and not constructors.constructor_of(obj):
            # pmgp had put its own distances on its copy of this kernel, and will again.
            for key in [key for key, value in vars(obj).items() if _is_stand_in(value)]:
                delattr(obj, key)
        return super().reducer_override(obj)


def is_old_posterior(loaded: Any) -> bool:
    return type(loaded) is _stand_in("Posterior")


def upgrade(posterior: Any) -> bytes:
    """Return the pickled record of version 2."""
    fit, quantity = (vars(posterior)[name] for name in ("_fit", "_quantity"))
    regression, draws = fit.arguments
    structure, columns = regression.structure, regression.encoding.columns
    noise = _Noise(structure)
    kernel = structure.summands[0] if len(structure.summands) == 1 else None
    record = {
        "kernel": stock.Add(structure.summands) if kernel is None else kernel,
        "means": list(regression.means),
        "data": {
            "X": regression.X,
            "coordinates": _coordinates(regression.coordinates, columns),
            "columns": [
                {
                    "name": each.name,
                    "kind": each.kind,
                    "time_unit": each.unit,
                    "time_zone": "UTC" if each.zoned else None,
                    "labels": each.labels,
                    "covariate": False,
                }
                for each in columns
            ],
            "named": regression.encoding.named,
            "row_labels": None,
            "y": regression.y,
            "name": regression.name,
            "is_observed": True,
            "noise": noise.kernel(),
            "jitter": regression.jitter,
            "relative_jitter": regression.relative_jitter,
            "reported_jitter": vars(fit)["_reported"],
            "scale_prior": regression.scale_prior,
            "solver": regression.solver,
        },
        "draws": {
            "fixed": list(draws.fixed.items()),
            "drawn": list(draws.drawn.items()),
            "chain": draws.chains,
            "draw": draws.draws,
            "sampled": draws.sampled,
            "others": {},
            "model": describe_model(regression.model, {}),
        },
        "view": {
            "summands": sorted(quantity.summands),
            "means": list(quantity.means),
            "derivative": (quantity.column, quantity.order),
            "groups": list(quantity.settings),
            "new_group": _new_group(quantity.new_groups, structure, noise),
        },
    }
    return _Upgrader(record).dumps()


def _coordinates(held: Any, columns: Sequence[Any]) -> dict[str, Any] | None:
    """Dates with a zone were kept in UTC, without the zone's name."""
    if held is None:
        return None
    return {
        name: pd.DatetimeIndex(values, tz="UTC") if column.zoned else values
        for (name, values), column in zip(held.items(), columns, strict=True)
    }


def _new_group(given: Any, structure: Any, noise: _Noise) -> list[Any] | None:
    """A new group's values were keyed by a placeholder in the graph, not by kernel and name."""
    if given is None:
        return None
    owners = [(x.kernel, *item) for x in structure.groupings for item in x.values.items()]
    return [
        ((kernel, name), given[by_label.spare])
        for kernel, name, by_label in [*owners, *noise.owners.values()]
        if by_label.spare in given
    ]


class _Noise:
    """Version 1 kept the noise only as a sum of products of leaves. This makes it a kernel."""

    def __init__(self, structure: Any) -> None:
        self.structure, self.width = structure, structure.width
        # Each ByGroup made here that has values by group, with their name and their recipe.
        self.owners: dict[Any, tuple[Any, str, Any]] = {}

    def kernel(self) -> Any:
        parts = list(self._products())
        if len(parts) == 1:
            return parts[0]
        # PyMC needs a term that has an input_dim, and pmgp drops one that is zero.
        return stock.Add([*parts, 0.0 * stock.ExpQuad(self.width, ls=1.0)])

    def _products(self) -> Iterator[Any]:
        structure = self.structure
        for each in (*structure.form.terms, *structure.whites):
            if each.summand != _NOISE:
                continue
            if hasattr(each, "variance"):
                scale = stock.WhiteNoise(pt.sqrt(each.variance))
            else:
                scale = stock.Constant(structure.recipes[each.scale])
            factors = [self._leaf(leaf) for leaf in each.leaves]
            if factors and not any(isinstance(x, stock.Covariance) for x in factors):
                factors.append(_on_any(self.width))
            yield stock.Prod([*factors, scale]) if factors else scale

    def _leaf(self, leaf: Any) -> Any:
        recipe = self.structure.recipes[leaf.slot]
        if leaf.kind == "group":
            return cov.ByGroup(stock.Constant(1.0), leaf.columns[0], input_dim=self.width)
        if leaf.kind == "opaque":
            if not callable(recipe.kernel):
                return recipe.kernel
            return self._seen(recipe.view, partial(_on_columns, recipe.kernel))
        if leaf.kind == "features":
            return self._features(recipe)
        make = partial(_plain_kernel, leaf, [self.structure.recipes[x] for x in leaf.parameters])
        return self._seen(recipe.view, make) if leaf.slot else make(self.width, leaf.columns)

    def _features(self, recipe: Any) -> Any:
        function = recipe.function
        if type(function).__name__ == "ByLabel":
            return self._by_group(None, "amplitude", function)
        if not isinstance(function, partial):
            return self._seen(recipe.view, partial(_on_columns, function.__self__))
        if function.func.__name__ == "_centre":
            return self._seen(recipe.view, lambda n, dims: stock.Linear(n, *function.args, dims))
        return self._seen(recipe.view, partial(_scaling, *function.args))

    def _by_group(self, inner: Any, name: str, by_label: Any) -> Any:
        key = id(inner), id(by_label)
        if key not in self.owners:
            kernel = cov.ByGroup(
                stock.Constant(1.0) if inner is None else inner,
                by_label.column,
                input_dim=self.width,
                **{name: by_label.values},
            )
            self.owners[key] = kernel, name, by_label
        return self.owners[key][0]

    def _seen(self, view: Any, make: Callable[..., Any]) -> Any:
        """Return `make(input_dim, active_dims)` behind the view's warps and stretches."""
        kernel = _warped(make, self.width, view.columns, view.warps)
        for stretch in view.stretches:
            kernel = self._by_group(kernel, "ls", stretch)
        return kernel


def _warped(make: Callable[..., Any], width: int | None, dims: Any, warps: Sequence[Any]) -> Any:
    """After a warp the width is unknown, and so are the columns until some are chosen."""
    if warps and isinstance(warps[0], tuple):
        return _warped(make, width, [i if dims is None else dims[i] for i in warps[0]], warps[1:])
    width = width or (dims and max(map(abs, dims)) + 1)
    if not warps:
        return make(width, dims)
    kernel = _on_columns(None, width, dims)
    kernel.cov_func, (kernel.w, kernel.args) = _warped(make, None, None, warps[1:]), warps[0].args
    return kernel


def _on_columns(kernel: Any, width: int | None, dims: Any) -> Any:
    """Return a kernel that sees only these columns."""
    if kernel is not None and (dims is None or list(dims) == list(range(width or 0))):
        return kernel
    outer = stock.WarpedInput(width, stock.ExpQuad(1, ls=1.0), pt.as_tensor, active_dims=dims)
    outer.cov_func = kernel
    return outer


def _on_any(width: int) -> Any:
    """Return the constant 1, with the input_dim that PyMC needs in a product."""
    return stock.Add([0.0 * stock.ExpQuad(width, ls=1.0), stock.Constant(1.0)])


def _scaling(function: Any, args: Any, width: int, dims: Any) -> Any:
    kernel = stock.ScaledCov(width, stock.ExpQuad(1, ls=1.0), function, args, dims)
    kernel.cov_func, kernel.scaling_func = stock.Constant(1.0), function
    return kernel


def _plain_kernel(leaf: Any, parameters: list[Any], width: int, dims: Any) -> Any:
    kind, names = {
        "matern": (partial(cov.Matern, nu=leaf.order - 0.5), ["ls"]),
        "bessel": (cov.Matern, ["ls", "nu"]),
        "exp_quad": (stock.ExpQuad, ["ls"]),
        "cosine": (stock.Cosine, ["ls"]),
        "rat_quad": (stock.RatQuad, ["ls", "alpha"]),
        "periodic": (stock.Periodic, ["ls", "period"]),
        "oscillator": (cov.DampedOscillator, ["period", "damping"]),
        "brownian": (cov.Brownian if leaf.order == 1 else cov.IntegratedBrownian, ["origin"]),
        "coregion": (stock.Coregion, ["B"]),
    }[leaf.kind]
    return kind(width, active_dims=list(dims), **dict(zip(names, parameters, strict=True)))
