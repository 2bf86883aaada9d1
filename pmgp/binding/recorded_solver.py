"""A trace carries the neighbours that it was sampled with, as a constant of its model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pmgp.binding.regression import Regression
from pmgp.data.aliases import Source
from pmgp.data.traces import Trace, is_trace
from pmgp.graphs.formula import FormulaOp
from pmgp.solvers.options import PlannerOptions

_SUFFIX = "_neighbors"


def record_solver(regression: Regression) -> None:
    """Add the solver's settings to the model in context, as a constant that traces will hold."""
    if (method := regression.options.method.approximation) and (record := method.record()):
        constant = pt.constant(np.frombuffer(record, np.uint8).copy(), regression.name + _SUFFIX)
        pm.modelcontext(None).register_data_var(constant)


def with_recorded_solver(regression: Regression, source: Source) -> Regression:
    """Return the regression with the trace's neighbours. Other data or machines may find others."""
    if not ((method := regression.options.method.approximation) and is_trace(source)):
        return regression
    if (held := Trace.of(source).held("constant_data").get(regression.name + _SUFFIX)) is None:
        return regression
    solver = method.from_record(held.to_numpy().astype(np.uint8).tobytes())
    if solver == regression.solver:
        return regression
    return regression.observed_by(regression.observation, solver=solver)


def with_solver(graphs: list[Variable], wanted: PlannerOptions) -> list[Variable]:
    """Return the graphs with this solver in every formula on its kernel."""
    new: dict[Variable, Variable] = {}
    for node in toposort(graphs):
        op, inputs = node.op, [new.get(each, each) for each in node.inputs]
        options = getattr(getattr(op, "formula", None), "options", wanted)
        if options.form == wanted.form and options.solver != wanted.solver:
            formula = replace(op.formula, options=replace(options, solver=wanted.solver))
            op = FormulaOp(formula, op.is_data, op.wanted, op.extras)
        if op is not node.op or inputs != node.inputs:
            new |= dict(zip(node.outputs, op.make_node(*inputs).outputs, strict=True))
    return [new.get(each, each) for each in graphs]
