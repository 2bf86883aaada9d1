"""The JAX form of each `HostOp`: a call back to the solvers, or work on the accelerator."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from pmgp.gp.ops.batched import Batched
from pmgp.gp.ops.conditional import ConditionalDraws, ConditionalInputs
from pmgp.gp.ops.evidence import Curvature, Evidence
from pmgp.gp.ops.jax import device
from pmgp.gp.ops.marginal import DrawOp, PriorDraws
from pmgp.gp.ops.observations import OutcomeDraws
from pmgp.graphs.formula import Applied, Density, Map
from pmgp.graphs.host_op import HostOp
from pmgp.solvers.observations import Observations


def _require_doubles() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "pmgp needs double precision, but JAX has jax_enable_x64 off. Leave PyTensor's floatX "
            'at "float64", and call jax.config.update("jax_enable_x64", True).'
        )


def _call_back(op: HostOp, shapes: Sequence[tuple[int, ...]], *arrays: Any) -> list[jax.Array]:
    def compute(*given: Any) -> list[np.ndarray]:
        # JAX's buffers are read-only, and Numba would compile every loop again for those.
        return list(op.compute(*(np.array(each, order="C") for each in given)))

    results = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
    return jax.pure_callback(compute, results, *arrays, vmap_method="sequential")


def _evaluate(op: Evidence, node: Apply, *inputs: Any) -> list[jax.Array]:
    """Return the outputs of `op`, from the accelerator if it can be trusted with them."""
    arrays = [jnp.asarray(each) for each in (inputs[:-1] if op.wanted else inputs)]
    # Shapes that disagree raise here, where the error is not wrapped in one of JAX's.
    Observations.of(op.options.form, arrays)  # type: ignore[arg-type]
    shapes = op.infer_shape(node, [jnp.shape(each) for each in inputs])
    on_host = partial(_call_back, op, shapes)
    route = None if jax.default_backend() == "cpu" else device.route(op.options, node, arrays)
    if route is None:
        return on_host(*inputs)

    # Batched plainly, a conditional would run both of its branches.
    @sequential_vmap
    def settle(sound: Any, results: Any, given: Any) -> Any:
        return jax.lax.cond(sound, lambda: results, lambda: on_host(*given))

    results, sound = device.score(route, op.options.form, arrays, op.wanted, inputs[-1])
    return settle(sound, results, inputs)


def _differentiable(op: Evidence, node: Apply) -> Callable[..., jax.Array]:
    """Return the log evidence, with a gradient in just the inputs that JAX differentiates."""
    # An Op keeps its plans, so it is made once for each set of gradients.
    with_gradient = cache(partial(Evidence, op.options))

    @jax.custom_vjp
    def evidence(*arrays: Any) -> jax.Array:
        return _evaluate(op, node, *arrays)[0]

    def forward(*primals: Any) -> Any:
        arrays = [each.value for each in primals]
        wanted = tuple(key for key, each in op.keyed(primals).items() if each.perturbed)
        if len(arrays[0]) > 1 or not wanted:
            # The weights of the replicates are not known yet.
            return _evaluate(op, node, *arrays)[0], (arrays, OrderedDict.fromkeys(wanted))
        value, *gradients = _evaluate(with_gradient(wanted), node, *arrays, np.ones(1))
        return value, (None, OrderedDict(zip(wanted, gradients, strict=True)))

    def backward(kept: Any, weights: Any) -> tuple[Any, ...]:
        arrays, found = kept
        if arrays is None:
            found = {place: weights[0] * gradient for place, gradient in found.items()}
        elif wanted := tuple(found):
            gradients = _evaluate(with_gradient(wanted), node, *arrays, weights)[1:]
            found = dict(zip(wanted, gradients, strict=True))
        return tuple(found.get(key) for key in op.keyed(node.inputs))

    evidence.defvjp(forward, backward, symbolic_zeros=True)
    return evidence


@jax_funcify.register(Evidence)
def _jax_evidence(op: Evidence, node: Apply, **_: Any) -> Callable[..., Any]:
    _require_doubles()
    run = partial(_evaluate, op, node) if op.wanted else _differentiable(op, node)

    def evidence(*inputs: Any) -> Any:
        _require_doubles()
        return run(*inputs)

    return evidence


@jax_funcify.register(Curvature)
def _jax_curvature(op: Curvature, node: Apply, **_: Any) -> Callable[..., Any]:
    def curvature(*arrays: Any) -> list[jax.Array]:
        return _call_back(op, op.infer_shape(node, [jnp.shape(each) for each in arrays]), *arrays)

    return curvature


@jax_funcify.register(Batched)
def _jax_batched(op: Batched, node: Apply, **options: Any) -> Callable[..., Any]:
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
def _jax_draws(op: DrawOp, node: Apply, **_: Any) -> Callable[..., Any]:
    _require_doubles()

    def draws(count: Any, seed: Any, *arrays: Any) -> jax.Array:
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


def _by_callback(op: Any, *arrays: Any) -> list[jax.Array]:
    _require_doubles()
    return _call_back(op, op.infer_shape(None, [jnp.shape(each) for each in arrays]), *arrays)


@jax_funcify.register(OutcomeDraws)
def _jax_outcomes(op: OutcomeDraws, node: Apply, **_: Any) -> Callable[..., Any]:
    return lambda *arrays: _by_callback(op, *arrays)[0]


@jax_funcify.register(Applied)
def _jax_applied(op: Applied, node: Apply, **_: Any) -> Callable[..., Any]:
    def plain(*arrays: Any) -> Any:
        # What has no gradient of its own is left out of JAX's.
        found = _by_callback(op, *map(jax.lax.stop_gradient, arrays))
        return found if len(found) > 1 else found[0]

    if op.wanted or not isinstance(op.formula, Map | Density):
        return plain
    with_gradient = cache(partial(Applied, op.formula, op.data))

    def forward(*primals: Any) -> Any:
        arrays = [each.value for each in primals]
        wanted = tuple(place for place, each in enumerate(primals) if each.perturbed)
        if isinstance(op.formula, Map):
            return (value := plain(*arrays)), ([*arrays, value], OrderedDict.fromkeys(wanted))
        value, *gradients = _by_callback(with_gradient(wanted), *arrays)
        return value, (None, OrderedDict(zip(wanted, gradients, strict=True)))

    def backward(kept: Any, adjoint: Any) -> tuple[Any, ...]:
        arrays, found = kept
        if arrays is None:
            found = {place: adjoint[0] * gradient for place, gradient in found.items()}
        else:
            gradients = _by_callback(with_gradient(tuple(found)), *arrays, adjoint)
            found = dict(zip(found, gradients, strict=True))
        return tuple(found.get(place) for place in range(len(node.inputs)))

    differentiable = jax.custom_vjp(plain)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return lambda *arrays: differentiable(*map(jnp.asarray, arrays))
