"""Swaps `Evidence` for machine code in compiled graphs, where the kernel is a plain time series.

The swap rests on the kernel's form alone. Whatever the machine code declines at run time, such as
tiny noise or data that were set after compiling, goes to the general solver as before.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pmgp.gp.evidence import Evidence, PlannerOptions
from pmgp.graphs.evaluator import Evaluator, unknowns
from pmgp.graphs.host_op import HostOp, compile_call
from pmgp.solvers.state_space import chain
from pmgp.solvers.state_space.chain_layout import chain_layout, time_column

Array = np.ndarray


class ChainEvidence(HostOp):
    """From y, the mean, the noise, X, a sorting order and all parameters as one vector.

    Its output is the log evidence, then the gradients in the parameters, the mean and the noise.
    """

    __props__ = ("options", "gradient")

    def __init__(self, options: PlannerOptions, gradient: bool) -> None:
        self.options, self.gradient = options, gradient

    @cached_property
    def general(self) -> Evidence:
        parameters = range(1, len(self.options.form.roles))
        return Evidence(self.options, (*parameters, "mean", "noise") if self.gradient else ())

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(map(pt.as_tensor, inputs)), [pt.dvector()])

    def compute(self, *arrays: Array) -> Sequence[Array]:
        y, mean, noise, X, _, theta = arrays
        weights = [np.ones(1)] if self.gradient else []
        results = self.general.compute(
            y, mean, noise, np.empty(0), X, *map(np.array, theta), *weights
        )
        return [np.concatenate(results, axis=None)]


@register_funcify_and_cache_key(ChainEvidence)
def _compile_chain(op: ChainEvidence, node: Apply, **_: Any) -> tuple[Callable[..., Any], str]:
    layout = chain_layout(op.options.form)
    assert layout is not None, "The rewrite makes this Op only where there is a layout."
    by_row = not all(all(each.type.broadcastable) for each in node.inputs[1:3])
    run, column = chain.link(layout, op.gradient, by_row), time_column(op.options.form)
    general, key = compile_call(op, node)

    @numba_njit
    def chain_evidence(
        y: Array, mean: Array, noise: Array, X: Array, order: Array, theta: Array
    ) -> Array:
        n = X.shape[0]
        fits = y.size == n and mean.size in (1, n) and noise.size in (1, n) and n > 0
        if fits:
            sizes = np.array((n, mean.size, noise.size, order.size * (order.size == n), theta.size))
            out = np.zeros(1 + theta.size + mean.size + noise.size)
            times = X[:, column].ravel() if X.shape[1] > 1 else X.ravel()
            data = times.ctypes, y.ravel().ctypes, mean.ravel().ctypes, noise.ravel().ctypes
            if run(sizes.ctypes, *data, order.ravel().ctypes, theta.ravel().ctypes, out.ctypes):
                return out
        return general(y, mean, noise, X, order, theta)

    return chain_evidence, f"{key}{run.symbol}{zlib.crc32(Path(__file__).read_bytes())}"


@node_rewriter([Evidence])
def use_machine_code(fgraph: Any, node: Apply) -> Any:
    op = node.op
    y, mean, noise, scale_prior, X, *parameters = node.inputs[:-1] if op.wanted else node.inputs
    plain = (
        op.options.solver in ("auto", "state_space")
        and (y.type.shape[0], mean.type.shape[0], scale_prior.type.shape) == (1, 1, (0,))
        and not {"y", "scale_prior", 0} & set(op.wanted)
        and all(all(each.type.broadcastable) for each in parameters)
        and not unknowns([X])
    )
    if not plain or chain_layout(op.options.form) is None:
        return None
    # The order is only a hint: the machine code checks it against the data at every call.
    times = Evaluator([X])()[0][:, time_column(op.options.form)]
    order = np.argsort(times, kind="stable")[: 0 if np.all(np.diff(times) >= 0) else None]
    theta = pt.stack([each.squeeze() for each in parameters])
    out = ChainEvidence(op.options, bool(op.wanted))(
        y, mean, noise, X, order.astype(np.int64), theta
    )
    by_rows = out[1 + len(parameters) :]
    gradients = {"mean": by_rows[: mean.shape[1]][None], "noise": by_rows[mean.shape[1] :]}
    for place, each in enumerate(parameters):
        gradients[1 + place] = pt.shape_padleft(out[1 + place], each.ndim)
    weight = node.inputs[-1]
    unit = not op.wanted or getattr(weight, "data", None) == 1
    results = [
        out[0][None],
        *(gradients[p] if unit else weight[0] * gradients[p] for p in op.wanted),
    ]
    return [
        pt.specify_shape(new, old.type.shape)
        for new, old in zip(results, node.outputs, strict=True)
    ]


# After specialisation, which has merged the value with its gradient.
optdb.register("pmgp_machine_code", dfs_rewriter(use_machine_code), "numba", position=2.5)
