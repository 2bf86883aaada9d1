"""The JAX form of each `HostOp`: a call back to pmgp's own code."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from pmgp.gp.ops.batched import Batched
from pmgp.gp.ops.conditional import ConditionalDraws, ConditionalInputs
from pmgp.gp.ops.marginal import DrawOp, PriorDraws
from pmgp.gp.ops.observations import OutcomeDraws
from pmgp.graphs.formula import FormulaOp, HessianProduct, LogDensity, Map
from pmgp.graphs.host_op import HostOp


def _require_doubles() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "pmgp needs double precision, but JAX has jax_enable_x64 off. Leave PyTensor's floatX "
            'at "float64", and call jax.config.update("jax_enable_x64", True).'
        )


def _call_back(
    op: HostOp, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array
) -> list[jax.Array]:
    def compute(*given: jax.Array) -> list[np.ndarray]:
        # JAX's buffers are read-only, and Numba would compile every loop again for those.
        return list(op.compute(*(np.array(each, order="C") for each in given)))

    results = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
    return jax.pure_callback(compute, results, *arrays, vmap_method="sequential")


@jax_funcify.register(Batched)
def _jax_batched(op: Batched, node: Apply, **options: object) -> Callable[..., Any]:
    core = op.core.make_node(*op.core_inputs(node.inputs))
    # What has no leading axes is passed as it is, so that a constant count stays a constant.
    steady = {place for place, count in enumerate(op.leading) if not count}
    moving = [each for place, each in enumerate(core.inputs) if place not in steady]
    shapes = [[each.ndim for each in side] for side in (moving, core.outputs)]
    cores = [
        [f"({','.join(f'{s}{i}_{j}' for j in range(n))})" for i, n in enumerate(side)]
        for s, side in zip("io", shapes, strict=True)
    ]
    run = jax_funcify(op.core, node=core, **options)
    whole = (lambda *arrays: tuple(run(*arrays))) if len(core.outputs) > 1 else run
    return jnp.vectorize(whole, excluded=steady, signature="->".join(map(",".join, cores)))


@jax_funcify.register(PriorDraws)
@jax_funcify.register(ConditionalDraws)
def _jax_draws(op: DrawOp, node: Apply, **_: object) -> Callable[..., Any]:
    _require_doubles()

    def draws(count: jax.Array, seed: jax.Array, *arrays: jax.Array) -> jax.Array:
        _require_doubles()
        if isinstance(count, jax.core.Tracer):
            raise NotImplementedError(
                "JAX must know the number of GP draws when it compiles, but here that number "
                "depends on data. Draw with the default back end, or fix the sizes with "
                "pymc.model.transform.optimization.freeze_dims_and_data."
            )
        if isinstance(op, ConditionalDraws):
            data, *_, slots, _ = ConditionalInputs.of(op.options.form, arrays)
            shape = 1 if count < 0 else int(count), len(data.y), len(slots[0])
        else:
            shape = 1, int(count), len(arrays[2])
        return _call_back(op, [shape], count, seed, *arrays)[0]

    return draws


def _by_callback(op: FormulaOp, *arrays: jax.Array) -> list[jax.Array]:
    _require_doubles()
    return _call_back(op, op.infer_shape(None, [jnp.shape(each) for each in arrays]), *arrays)


@jax_funcify.register(OutcomeDraws)
def _jax_outcomes(op: OutcomeDraws, node: Apply, **_: object) -> Callable[..., Any]:
    return lambda *arrays: _by_callback(op, *arrays)[0]


@jax_funcify.register(HessianProduct)
def _jax_hessian_product(op: HessianProduct, node: Apply, **_: object) -> Callable[..., Any]:
    return partial(_by_callback, op)


@jax_funcify.register(FormulaOp)
def _jax_formula(op: FormulaOp, node: Apply, **_: object) -> Callable[..., Any]:
    """Return the formula, with a gradient in just the inputs that JAX differentiates."""
    _require_doubles()

    def plain(*arrays: jax.Array) -> Any:
        # What has no gradient of its own is left out of JAX's.
        found = _by_callback(op, *map(jax.lax.stop_gradient, arrays))
        return found if len(found) > 1 else found[0]

    if op.wanted or not isinstance(op.formula, Map | LogDensity):
        return plain
    gradient_op = cache(op.gradient)

    def forward(*primals: jax.custom_derivatives.CustomVJPPrimal) -> Any:
        arrays = [each.value for each in primals]
        wanted = tuple(place for place, each in enumerate(primals) if each.perturbed)
        if isinstance(op.formula, Map):
            return (value := plain(*arrays)), ([*arrays, value], OrderedDict.fromkeys(wanted))
        if not wanted or op.infer_shape(None, [each.shape for each in arrays]) != [(1,)]:
            # The weights of several densities are not known yet.
            return plain(*arrays), (arrays, OrderedDict.fromkeys(wanted))
        value, *gradients = _by_callback(gradient_op(wanted), *arrays)
        return value, (None, OrderedDict(zip(wanted, gradients, strict=True)))

    def backward(kept: Any, adjoint: jax.Array) -> tuple[Any, ...]:
        arrays, found = kept
        if arrays is None:
            found = {place: adjoint[0] * gradient for place, gradient in found.items()}
        elif found:
            own = gradient_op(tuple(found), len(arrays) + 1 - len(node.inputs))
            gradients = _by_callback(own, *arrays, adjoint)[-len(found) :]
            found = dict(zip(found, gradients, strict=True))
        return tuple(found.get(place) for place in range(len(node.inputs)))

    differentiable = jax.custom_vjp(plain)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return lambda *arrays: differentiable(*map(jnp.asarray, arrays))
