"""Checks a model and its data against the log density that NUTS recorded at a few draws."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast

from pmgp.binding.binding import solver_without_data
from pmgp.binding.earlier_traces import earlier_f, earlier_shares, may_be_earlier
from pmgp.binding.fingerprint import SUFFIX, Fingerprint, fingerprint
from pmgp.binding.normals_alone import NormalsAlone, free_normals
from pmgp.binding.recorded import Recorded, reads_data
from pmgp.binding.recorded_solver import with_solver
from pmgp.binding.regression import Regression
from pmgp.data.traces import Trace
from pmgp.graphs.evaluator import Evaluator, Values, sources, unknowns
from pmgp.graphs.formula import FAILURES
from pmgp.likelihoods.latent_values import marker_of

Array = np.ndarray

# The searches for an innocent cause of a gap stop after this many tries.
_MOST_SUBSETS, _MOST_STALE = 4096, 32
# A gap this small moves no result.
_NEGLIGIBLE = 1e-3
_ROUNDING = 1e-11


def _subsets[T](items: Sequence[T], most: int) -> Iterator[tuple[T, ...]]:
    every = (itertools.combinations(items, size) for size in range(len(items) + 1))
    return itertools.islice(itertools.chain.from_iterable(every), most)


class RecordedDensity:
    """The model's log density term by term, evaluated by NumPy.

    The trace may be from a model with fewer terms: pm.do removes some, and others may have been
    added since. So any of them but the GP's may be left out to make the sums meet.
    """

    def __init__(self, regression: Regression, trace: Trace, held: Recorded) -> None:
        assert regression.likelihood is not None and regression.model is not None
        self.regression, self.trace, self.held = regression, trace, held
        self.model, self.name = regression.model, regression.likelihood.name
        self.recorded, self.picks, self.gap = trace.log_density(), held.picks(), 0.0
        self.f = None if regression.observation.outcome else regression.observation.f
        self.subject, self.options = "the log density", regression.options
        self.slack = np.zeros(0)  # by term, for any that is known only within a range
        self.has_earlier_jitter: bool | None = None  # whether the record suggests so
        self.alone = NormalsAlone(self.model, held)
        self._has_met = False  # whether the present density was found to be the recorded one

    def agrees(self, data: Values) -> bool | None:
        """Return whether these data give the recorded log density, or None if nothing can tell."""
        own = self._fingerprint(data) if self.f is None else self._gives_the_same(self.f, data)
        if own is False:
            return False
        whole = self._has_the_density(data)
        if whole is False and self.options.method.approximation:
            whole = self._has_the_earlier_neighbours(data)
        self._has_met = whole is True
        is_doubtful = whole is False or (whole is None and self.alone.by_count(data))
        if is_doubtful and self.has_earlier_jitter is not False:
            whole = self._has_the_earlier_density(data)
        return own if whole is None else whole

    def has_earlier_normals(self, data: Values) -> bool:
        """Return whether normals that the trace has without their f are an earlier version's."""
        if self.has_earlier_jitter is not None or self._has_met:
            return bool(self.has_earlier_jitter)
        attrs = self.trace.draws.attrs
        if "sampler" in attrs or self.trace.group == "prior":
            # Only pmgp.sample names its sampler, and draws from the prior suit any root.
            return False
        if (found := self.alone.by_count(data)) is not None:
            return found

        def log_density(picks: list[int], drawn: Values) -> Array:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                terms = self._terms(data, picks, drawn)
            return np.zeros((0, len(picks))) if terms is None else terms[0]

        count, was_sampled = int(np.prod(self.trace.shape)), "sampling_time" in attrs
        return self.alone.by_likelihood(data, count, log_density, was_sampled)

    def _fingerprint(self, data: Values) -> bool | None:
        """Return whether the trace has the fingerprint of this model, as built or on these data."""
        held = self.trace.held("constant_data").get(self.name + SUFFIX)
        if self.name + SUFFIX not in self.model.named_vars:
            return None
        if held is not None or self.trace.held("observed_data"):
            self.has_earlier_jitter = held is None
        if held is None:
            return None
        theirs, ours = Fingerprint(*held.to_numpy()), fingerprint(self.regression, data)
        on_these_data = ours.agrees(theirs)
        ours = Fingerprint(*self.model[held.name].data) if on_these_data is None else ours
        if ours.agrees(theirs) is False:
            self.gap = float(np.nan_to_num(np.abs(np.subtract(ours, theirs))).max())
            return False
        return on_these_data

    def _has_the_earlier_neighbours(self, data: Values) -> bool | None:
        """Return `_has_the_density` under the Vecchia approximation of earlier versions."""
        gap, options = self.gap, self.options
        self.options = replace(options, solver=solver_without_data(self.regression))
        found = self._has_the_density(data)
        self.gap, self.options = gap, options
        return found

    def _has_the_earlier_density(self, data: Values) -> bool | None:
        """Return `_has_the_density` with the jitter of earlier versions in every `LatentGP`."""
        gap, shares, f = self.gap, earlier_shares(self.model.basic_RVs), {}
        with suppress(ValueError, KeyError):
            f = self.alone.earlier(data, self.picks)
        found = self._has_the_density({**data, **shares}, f) if shares or f else False
        self.gap, self.has_earlier_jitter = gap, self.has_earlier_jitter or found is not False
        return found

    def _earlier_f(self, f: Variable, data: Values) -> Array:
        known = {k: v for k, v in data.items() if k is not f}
        z = free_normals(f)
        needed = [z if each.name == z.name else each for each in unknowns([f], known)]
        return earlier_f(self.regression, known, {x: self.held.at(x, self.picks) for x in needed})

    def _has_the_density(self, data: Values, drawn: Values | None = None) -> bool | None:
        if self.recorded is None or self.name not in self.model.named_vars:
            return None
        if self.name in self.trace.held("constant_data"):
            return None
        # A step of another kind has moved any discrete variable since NUTS recorded its density.
        if any(not each.dtype.startswith("float") for each in self._sampled):
            return None
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            terms = self._terms(data, self.picks, drawn)
            if terms is None:
                return None
            table, complete = terms
            recorded = self.recorded[self.picks].astype(float)
            if self._meets(table, recorded):
                return None if self.slack.any() else True
            sure = complete and np.isfinite(recorded).all() and not self._has_strangers()
            if not sure or self._relabelled(table) or self._stale(data):
                return None
        gaps = np.abs(table.sum(axis=0) + np.array([[1], [-1]]) * recorded)
        self.gap = float(gaps.min(axis=0).max())
        return False

    def _gives_the_same(self, f: Variable, data: Values) -> bool | None:
        """Return whether the recorded normals give the recorded f, if the trace holds both."""
        if not marker_of(f) or f.name not in self.held.draws:
            return None
        known = {k: v for k, v in data.items() if k is not f}
        needed = unknowns([f], known)
        if any(each.name not in {*self.held.draws, *self.held.constants} for each in needed):
            return None
        theirs, self.gap = self.held.at(f, self.picks), np.inf
        with suppress(ValueError):
            ours = Evaluator([f], known, {x: self.held.at(x, self.picks) for x in needed})
            self.gap = np.abs([ours(draw)[0] for draw in range(len(theirs))] - theirs).max()
        if self.gap <= _ROUNDING * np.abs(theirs).max():
            self.has_earlier_jitter = False
        elif may_be_earlier(self.regression):
            with suppress(ValueError, *FAILURES):
                if (gap := np.abs(self._earlier_f(f, data) - theirs).max()) < self.gap / 10:
                    self.gap, self.has_earlier_jitter = gap, True
        needed = [each for each in needed if each.name != f"{f.name}_rotated_"] + [f]
        same = self.gap <= max(10 * self.held.tolerance(needed), 1e-6) * np.abs(theirs).max()
        self.subject = "the log density" if same else "the f"
        return bool(same)

    @cached_property
    def _sampled(self) -> list[Variable]:
        return [each for each in self.model.free_RVs if each.name in self.held.draws]

    def _meets(self, table: Array, recorded: Array) -> bool:
        share = max(self.held.tolerance(self._sampled), 1e-4 * (self.recorded.itemsize < 8), 1e-8)  # type: ignore[union-attr]
        for left_out in _subsets(range(1, len(table)), _MOST_SUBSETS):
            kept = np.delete(table, left_out, axis=0)
            allowed = share * np.abs(kept).sum(axis=0) + max(_NEGLIGIBLE, 200 * share)
            allowed = allowed + np.delete(self.slack, left_out).sum()
            # NumPyro records the potential energy, which has the opposite sign.
            for sign in (1, -1):
                if np.all(np.abs(kept.sum(axis=0) - sign * recorded) < allowed):
                    return True
        return False

    def _has_strangers(self) -> bool:
        """Whether the trace has variables that this model lacks, and so perhaps more terms."""
        known = {*self.model.named_vars, *(each.name for each in self.model.value_vars)}
        return not known >= {*self.held.draws, *self.trace.held("observed_data")}

    def _relabelled(self, table: Array) -> bool:
        """Whether the draws were cut and renumbered apart from their statistics."""
        everything = self.trace.held("sample_stats")
        recorded = everything.get("lp", everything.get("logp")).to_numpy().ravel()  # type: ignore[union-attr]
        if recorded.size == np.prod(self.trace.shape):
            return False
        nearest = np.abs(np.abs(recorded[:, None]) - np.abs(table.sum(axis=0))).argmin(axis=0)
        return self._meets(table, recorded[nearest])

    def _stale(self, data: Values) -> bool:
        """Whether a step that records nothing has moved some variables after NUTS."""
        if self.trace.draws.attrs.get("inference_library", "pymc") != "pymc":
            return False
        last = self.picks[-1]
        for moved in _subsets(self._sampled, _MOST_STALE) if last else ():
            earlier = {each: self.held.at(each, [last - 1])[0] for each in moved}
            terms = self._terms({**data, **earlier}, [last]) if moved else None
            if terms and self._meets(terms[0], self.recorded[[last]]):  # type: ignore[index]
                return True
        return False

    def _terms(
        self, data: Values, picks: list[int], drawn: Values | None = None
    ) -> tuple[Array, bool] | None:
        """Return each term at these draws, the GP's first, and whether that is all of them."""
        model, held, own = self.model, self.held, self.model[self.name]
        own = model[f"{self.name}_rotated_"] if marker_of(own) else own
        names, values = {*held.draws, *held.constants}, dict(drawn or {})
        for variable in model.named_vars.values():
            computed = variable in model.deterministics and variable.name not in held.constants
            follows_data = computed and reads_data(variable) and not marker_of(variable)
            looked_up = variable.name in names and not follows_data
            if looked_up and variable not in data and variable not in model.potentials:
                with suppress(ValueError):
                    values[variable] = held.at(variable, picks)
        values |= {variable: np.stack([value] * len(picks)) for variable, value in data.items()}
        if self.regression.y in data and own.name == self.name:
            values[own] = values[self.regression.y]
        rows, slacks, complete = [], [], True
        # An earlier version may have had another number of normals.
        normals = {z.name: z for z in map(free_normals, drawn or ())}
        for variable in dict.fromkeys([own, *model.basic_RVs, *model.potentials]):
            if variable.name in self.trace.held("constant_data") or self._added_since(variable):
                continue
            if variable.name in normals and variable not in values:
                z = held.at(normals[variable.name], picks).reshape(len(picks), -1)
                rows.append(list(-0.5 * np.sum(z**2 + np.log(2 * np.pi), axis=1)))
                slacks.append(0.0)
                continue
            try:
                graph, slack, given = self._term(variable, values)
                found = list(map(Evaluator([graph, slack], drawn=given), range(len(picks))))
                rows.append([float(term.sum()) for term, _ in found])
                slacks.append(max(float(each) for _, each in found))
                complete &= variable is own or self._has_its_data(graph, given)
            except Exception:  # Any Op may be in the model. One that cannot run proves nothing.
                if variable is own:
                    return None
                complete = False
        table = np.array(rows)
        if np.isnan(table[0]).any():
            return None
        # A value on the edge of its support may have been rounded there.
        finite = np.isfinite(table).all(axis=1) | (np.arange(len(table)) == 0)
        self.slack = np.nan_to_num(slacks)[finite]
        return table[finite], complete and bool(finite.all())

    def _added_since(self, variable: Variable) -> bool:
        law = getattr(variable.owner.op, "law", None) if variable.owner else None
        absent = variable in self.model.free_RVs and variable.name not in self.held.draws
        return absent and getattr(law, "never_scored", False)

    def _has_its_data(self, graph: Variable, values: Values) -> bool:
        """Whether another term's data are surely those that it was sampled with."""
        known = () if self.trace.may_be_rewritten else values
        return not any(isinstance(each, SharedVariable) for each in sources([graph], known))

    def _term(self, variable: Variable, values: Values) -> tuple[Variable, Variable, Values]:
        graph: Any = variable
        slack = pt.constant(0.0)
        if variable not in self.model.potentials:
            value, values = variable.type(), dict(values)
            if variable in values:
                values[value] = values[variable]
                # Its shape may come from the pm.Data that it observes, which traces leave out.
                observed = _uncast(self.model.rvs_to_values[variable])
                if isinstance(observed, SharedVariable):
                    values.setdefault(observed, values[variable])
            elif variable in self.model.observed_RVs:
                value = self.model.rvs_to_values[variable]
            # To derive a density PyMC may rewrite its parents, which would then have no values.
            parents = ancestors(variable.owner.inputs, blockers=values)
            stand_ins = {each: each.type() for each in parents if each.owner and each in values}
            values |= {new: values[old] for old, new in stand_ins.items()}
            law = clone_replace(variable, stand_ins)
            graph = pm.logp(law, value, warn_rvs=False).sum()
            transform = self.model.rvs_to_transforms[variable]
            if getattr(transform, "loses_information", False):
                graph, slack = law.owner.op.law.log_density_range(law.owner.inputs[2:], value)
            elif transform is not None and variable in self._sampled:
                inputs = law.owner.inputs
                graph += transform.log_jac_det(transform.forward(value, *inputs), *inputs).sum()
        if self.options.method.approximation:
            graph, slack = with_solver([graph, slack], self.options)
        if missing := unknowns([graph], values):
            raise LookupError(missing)
        return graph, slack, values


def _uncast(variable: Variable) -> Variable:
    is_cast = variable.owner and isinstance(getattr(variable.owner.op, "scalar_op", None), Cast)
    return _uncast(variable.owner.inputs[0]) if is_cast else variable
