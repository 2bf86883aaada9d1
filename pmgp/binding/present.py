"""A GP's graphs as a model now has them, after any `pm.set_data` or `pm.do` since the fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.traversal import ancestors, walk

from pmgp.binding.recorded import Recorded
from pmgp.binding.regression import Regression
from pmgp.binding.source import Draws, looked_up
from pmgp.data.traces import Trace
from pmgp.graphs.evaluator import Evaluator, is_random, shared_values, unknowns

Array = np.ndarray


class Present:
    """A model's current data and variables, to put in the place of those at the fit.

    `model` may be a clone of the GP's own, so variables are matched by name.
    """

    def __init__(self, model: pm.Model, trace: Trace) -> None:
        self.model, self.trace = model, trace
        # The model's variables that have been drawn again, and the values of all stand-ins.
        self.replaced: dict[Variable, Array] = {}
        self.values: dict[Variable, Array] = {}

    def differs(self, graphs: Sequence[Variable], fitted: Draws) -> bool:
        """Whether anything that they read is other than it was in the fit."""
        for each in ancestors(graphs, blockers=[*fitted.fixed, *fitted.drawn]):
            now = self.model.named_vars.get(each.name, each)
            if now in self.replaced:
                return True
            if each in fitted.drawn and is_random(each) and not is_random(now):
                return True
            if each in fitted.fixed and not unknowns([now]):
                value, then = Evaluator([now])()[0], fitted.fixed[each]
                if value.shape != then.shape or not np.allclose(value, then, 1e-7, 0, True):
                    return True
        return False

    def graphs(self, regression: Regression, graphs: Sequence[Variable]) -> list[Variable]:
        """Return the graphs on the current data, and on stand-ins with `values` for each draw."""
        named = self.model.named_vars

        def parents(each: Variable) -> list[Variable]:
            return [] if each.owner is None or each.name in named else each.owner.inputs

        now = {
            each: each.type.filter_variable(named[each.name].astype(each.dtype), allow_convert=True)
            for each in walk(graphs, parents)
            if named.get(each.name, each) is not each
        }
        # Unlike clone_replace, this leaves the model's own variables as they are.
        graphs = graph_replace(list(graphs), now) if now else list(graphs)
        held, swaps = Recorded(regression, self.trace.draws.data_vars, {}), {}
        again = {each.name: values for each, values in self.replaced.items()}
        wanted = looked_up(graphs, {*held.draws, *again}, again)
        for each in wanted:
            if each.name not in again and each.name not in held.draws:
                raise ValueError(f"trace has no draws of {each}. Pass the whole of it.")
            swaps[each] = each.type()
            self.values[swaps[each]] = again[each.name] if each.name in again else held.drawn(each)
        for each, value in shared_values(graphs, wanted).items():
            swaps[each] = each.type.make_constant(value)
        return clone_replace(graphs, swaps)
