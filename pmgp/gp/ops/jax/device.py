"""Chooses what stays on an accelerator, and says whether its answer can be trusted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply

from pmgp.algebra.form import Form
from pmgp.algebra.points import Points
from pmgp.gp.ops.jax import dense, scan
from pmgp.graphs.evaluator import Evaluator, unknowns
from pmgp.solvers.observations import EvidenceInputs, InputKey
from pmgp.solvers.options import PlannerOptions

# From the residuals (n, k), the noise (n,) and the slots: rᵀK⁻¹r + log det K for each column r,
# and whether that is accurate.
type Route = Callable[[jax.Array, jax.Array, Sequence[jax.Array]], tuple[jax.Array, jax.Array]]


def route(options: PlannerOptions, node: Apply, arrays: Sequence[jax.Array]) -> Route | None:
    """Return the route for arrays of these shapes, or None if the solvers should have them."""
    form, given = options.form, EvidenceInputs.of(arrays)
    X, *parameters = given.slots
    if given.scale_prior.size:
        return None
    recursive = options.solver in ("auto", "state_space") and all(p.size == 1 for p in parameters)
    if recursive and (model := scan.model_of(form)) is not None:
        return partial(scan.deviance, model)
    if not dense.takes(form, given.slots):
        return None
    # Structure beats hardware. Whether there is any rests on X and hardly on the parameters, which
    # are not known yet, so the solvers are asked with ones in their place.
    graph = EvidenceInputs.of(node.inputs).X
    inputs = None if unknowns([graph]) else Evaluator([graph])()[0]
    if inputs is None or inputs.shape != X.shape:
        inputs = np.random.default_rng(0).random(X.shape)
    points = Points([inputs, *(np.broadcast_to(1.0, p.shape) for p in parameters)], form.roles)
    is_dense = options.planner().choice(points, np.ones(1)).plan.name == "dense"
    return partial(dense.deviance, form) if is_dense else None


def score(
    route: Route,
    form: Form,
    arrays: Sequence[jax.Array],
    wanted: tuple[InputKey, ...],
    weights: Any,
) -> tuple[list[jax.Array], jax.Array]:
    """Return the outputs of `Evidence`, and whether they are sound."""

    keyed = EvidenceInputs.of(arrays).keyed()

    def log_evidence(varying: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        y, mean, noise, _, *slots = (varying.get(str(k), x) for k, x in keyed.items())
        n = y.shape[1]
        deviance, sound = route((y - mean).T, jnp.broadcast_to(noise, n), slots)
        # Without noise the solvers merge repeated rows, and they check a negative scale's kernel.
        sound &= noise.min() > 0
        for term in form.terms:
            sound &= term.scale < 0 or jnp.all(slots[term.scale] >= 0)
        return -0.5 * (deviance + n * math.log(2 * math.pi)), sound

    varying = {str(key): keyed[key] for key in wanted}
    value, pull, sound = jax.vjp(log_evidence, varying, has_aux=True)
    gradients = pull(jnp.asarray(weights))[0] if wanted else {}
    results = [value, *(gradients[str(key)] for key in wanted)]
    # Missing values of y end here too.
    for result in results:
        sound &= jnp.isfinite(result).all()
    return results, sound
