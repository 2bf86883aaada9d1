"""JAX dispatch for the Ops of the kernels. Importing this module needs JAX."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from pytensor.link.jax.dispatch import jax_funcify

from pmgp.cov._factor import HeldConstant
from pmgp.cov.feature_map import NumpyFeatures
from pmgp.cov.matern import MaternOp, matern_with_slopes


@jax.custom_jvp
def _matern(nu: jax.Array, square_distance: jax.Array) -> Any:
    result = jax.ShapeDtypeStruct(square_distance.shape, square_distance.dtype)
    return jax.pure_callback(
        matern_with_slopes, (result,) * 3, nu, square_distance, vmap_method="sequential"
    )


@_matern.defjvp
def _matern_jvp(primals: Any, tangents: Any) -> Any:
    value, by_nu, by_distance = _matern(*primals)
    change = by_nu * tangents[0] + by_distance * tangents[1]
    # The slopes' own tangents are unknown: NaN keeps a second derivative from passing as zero.
    unknown = change * jax.numpy.nan
    return (value, by_nu, by_distance), (change, unknown, unknown)


@jax_funcify.register(MaternOp)
def _jax_matern(op: MaternOp, **kwargs: object) -> Callable:
    def matern(nu: jax.Array, square_distance: jax.Array) -> Any:
        return _matern(jax.numpy.asarray(nu), jax.numpy.asarray(square_distance))

    return matern


@jax_funcify.register(HeldConstant)
def _jax_held_constant(op: HeldConstant, **kwargs: object) -> Callable:
    return jax.lax.stop_gradient


@jax_funcify.register(NumpyFeatures)
def _jax_features(op: NumpyFeatures, **kwargs: object) -> Callable:
    def on_host(X: jax.Array) -> np.ndarray:
        return op.feature_map.on_array(np.asarray(X))

    def features(X: jax.Array) -> Any:
        result = jax.ShapeDtypeStruct((len(X), op.feature_map.width), np.float64)
        return jax.pure_callback(on_host, result, X, vmap_method="sequential")

    return features
