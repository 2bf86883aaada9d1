"""The arguments of PyMC's other GP classes: those that carry over, and advice for the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance, Kron
from pytensor.graph.basic import Variable

from pmgp.data.aliases import TableLike
from pmgp.data.tables import numbers

_HSGP = (
    "pm.gp.HSGP. Keep that class, and call pmgp.sample in the place of pm.sample: it integrates "
    "the weights out. Or leave out m, c and L for the exact GP, or write "
    "cov_func=pmgp.cov.HilbertSpace(kernel, m=..., domain=(low, high))."
)
_SPARSE = (
    "pm.gp.MarginalApprox. Leave out approx and Xu for the exact GP, which is often quicker, or "
    "write cov_func=pmgp.cov.InducingPoints(kernel, Xu)."
)
_STUDENT = (
    'pm.gp.TP. Write cov_func=pm.InverseGamma("scale", nu / 2, nu / 2) * scale_func for a '
    "Student-t process. With Gaussian noise, marginal_likelihood(..., scale_prior=(nu / 2, nu / 2))"
    " integrates such a scale out. To keep pm.gp.TP itself, call pmgp.sample on it."
)
_ADVICE = {
    **dict.fromkeys(("m", "c", "L", "parametrization", "boundary", "drop_first", "scale"), _HSGP),
    **dict.fromkeys(("approx", "Xu"), _SPARSE),
    **dict.fromkeys(("scale_func", "nu"), _STUDENT),
}


def refuse_others(caller: str, given: Mapping[str, Any], may_pass_on: bool = False) -> None:
    """Raise for an argument of another class, or for any at all unless they go on to PyMC."""
    for name in given:
        if name in _ADVICE:
            raise TypeError(f"{caller} takes no {name}, which is an argument of {_ADVICE[name]}")
        if not may_pass_on:
            raise TypeError(f"{caller} got an unexpected keyword argument {name!r}.")


def product_over_axes(cov_funcs: Sequence[BaseCovariance]) -> BaseCovariance:
    is_list = isinstance(cov_funcs, list | tuple) and len(cov_funcs) > 0
    if not is_list or not all(hasattr(each, "input_dim") for each in cov_funcs):
        raise TypeError(f"cov_funcs is {cov_funcs!r}. Pass a covariance function for each axis.")
    return Kron(list(cov_funcs))


def inputs_of(
    X: Any, Xs: Sequence[TableLike] | None, cov_funcs: Sequence[BaseCovariance] | None
) -> Any:
    """Return X, or the grid that the axes `Xs` span, with the last axis varying fastest."""
    if (X is None) == (Xs is None):
        raise TypeError("Pass either the inputs X, or the axes of a grid as Xs.")
    # PyMC's Kronecker classes take the axes where the others take X.
    is_by_place = cov_funcs is not None and isinstance(X, list | tuple) and len(X) == len(cov_funcs)
    if Xs is None and not (is_by_place and all(np.ndim(each) == 2 for each in X)):
        return X
    axes = [x if isinstance(x, Variable) else numbers("Xs", x) for x in (X if Xs is None else Xs)]
    if cov_funcs is not None and len(axes) != len(cov_funcs):
        raise ValueError(
            f"Xs has {len(axes)} axes but cov_funcs has {len(cov_funcs)} kernels. Pair them."
        )
    axes = [each[:, None] if each.ndim == 1 else each for each in axes]
    library = pt if any(isinstance(each, Variable) for each in axes) else np
    sizes = [each.shape[0] for each in axes]
    rows = library.arange(math.prod(sizes))
    places = (rows // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))
    columns = [library.take(each, own, axis=0) for each, own in zip(axes, places, strict=True)]
    return library.concatenate(columns, axis=1)
