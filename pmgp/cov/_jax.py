"""JAX dispatch for the Ops of the kernels. Importing this module needs JAX."""

from collections.abc import Callable
from typing import Any

import jax
from pytensor.link.jax.dispatch import jax_funcify

from pmgp.cov.matern import MaternOp, matern_with_slopes


@jax.custom_jvp
def _matern(nu: Any, square_distance: Any) -> Any:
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
def _jax_matern(op: MaternOp, **kwargs: Any) -> Callable:
    def matern(nu: Any, square_distance: Any) -> Any:
        return _matern(jax.numpy.asarray(nu), jax.numpy.asarray(square_distance))

    return matern
