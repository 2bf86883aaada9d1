"""Finds what can be integrated out of a model, and says why the rest cannot.

A *block* is an observed variable whose rows are independent given one tensor η, together with the
Gaussian variables that η is affine in and that reach nothing else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pmgp.errors import Declined
from pmgp.gp.ops.observations import GivenF
from pmgp.graphs.batches import is_product, shape_of, size_of
from pmgp.graphs.folding import Folder
from pmgp.inference.covariance import (
    MOST_FEATURE_ENTRIES,
    Kernel,
    NoisyCovariance,
    is_by_group,
    is_selection,
    kernel_of,
)
from pmgp.inference.linear import Affine, Linearity, Loading
from pmgp.inference.normals import is_normal, shaped_law, standardised
from pmgp.inference.parameters import Parameters, on_folded
from pmgp.solvers import costs

Array = np.ndarray
type Reasons = dict[Variable, str]

# The most parameters that the independence sampler is tried on.
MOST_FOR_INDEPENDENCE = 12
# About how many of the solver's gradients each sampler's work comes to, and how many gradients
# NUTS takes on normals that are left in.
_INDEPENDENCE_CALLS, _NUTS_CALLS, _NUTS_CALLS_ON_NORMALS = 2500, 25_000, 300_000
_ALWAYS_WORTH_SECONDS = 5.0
_MOST_JACOBIAN_ENTRIES = 2e6
_FEW, _VAGUE = 4, 1e9


@dataclass(frozen=True)
class Block:
    """Every graph is folded. The vectors run over the rows, flattened."""

    variable: Variable  # the model's observed variable
    distribution: TensorVariable  # the same, on folded parameters
    y: Array
    eta: TensorVariable
    mean: TensorVariable  # of η: (n,), or (1,)
    kernel: Kernel
    normals: Sequence[TensorVariable]
    sd: TensorVariable | None  # of the noise, if the likelihood is normal around η

    @property
    def size(self) -> int:
        return sum(map(size_of, self.normals))


@dataclass
class ModelReading:
    """Which of a model's variables are integrated out, and which are left to the sampler.

    `normals` has each integrated variable's standard normals, and `left` why others are not.
    """

    parameters: Parameters
    folder: Folder
    normals: dict[Variable, TensorVariable] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    left: Reasons = field(default_factory=dict)

    @cached_property
    def sampled(self) -> list[Variable]:
        return [each for each in self.parameters.inputs if each not in self.normals]

    @property
    def size(self) -> int:
        return sum(size_of(self.parameters.inputs[each]) for each in self.sampled)


def read(parameters: Parameters, left: Mapping[Variable, str] | None = None) -> ModelReading:
    """Integrate out all that can be, apart from the variables in `left`."""
    model, left = parameters.model, dict(left or {})
    forms = {x: standardised(x, model, parameters.folder) for x in model.free_RVs if x not in left}
    graphs, normals = {}, {}
    for variable, form in forms.items():
        if form is not None:
            normals[variable] = parameters.folder.input(variable.name, np.zeros(form.shape))
            graphs[variable] = form.value(normals[variable])
    while True:
        if stuck := [each for each in left if shaped_law(each)]:
            raise Declined(f"{stuck[0].name} stays in the sampler: {left[stuck[0]]}")
        if not normals:
            return ModelReading(parameters, parameters.folder, left=left)
        folder = parameters.replacing({each: graphs[each] for each in normals})
        reading = ModelReading(parameters, folder, normals, left=left)
        if not (reasons := _find_blocks(reading)):
            return reading
        left |= reasons
        normals = {each: z for each, z in normals.items() if each not in left}


def _distribution(variable: Variable) -> Variable:
    """Return an observed variable as a PyMC distribution, also that of `LatentGP.observe`."""
    if not isinstance(law := getattr(variable.owner.op, "law", None), GivenF):
        return variable
    stand_ins = law.outcome.f, *law.outcome.stand_ins
    given = dict(zip(stand_ins, variable.owner.inputs[2:], strict=True))
    return graph_replace(law.outcome.distribution, given, strict=False)


def _find_blocks(reading: ModelReading) -> Reasons:
    """Fill in the blocks, or return some variables that must be left to the sampler."""
    model, folder = reading.parameters.model, reading.folder
    owners = {z: variable for variable, z in reading.normals.items()}
    terms = {
        x: on_folded(_distribution(x), folder) for x in (*reading.sampled, *model.observed_RVs)
    }
    terms |= dict(zip(model.potentials, folder(model.potentials), strict=True))
    data = {x: folder([model.rvs_to_values[x]])[0] for x in model.observed_RVs}
    proof = Linearity([*terms.values(), *data.values()], owners)
    reached = {x: proof.reads.get(graph, frozenset()) for x, graph in terms.items()}
    reasons: Reasons = {}
    for z, variable in owners.items():
        names = [x.name for x in terms if z in reached[x] or z in proof.reads.get(data.get(x), ())]
        if len(names) > 1:
            reasons[variable] = f"it feeds both {names[0]} and {names[1]}"
        elif names and model[names[0]] not in data:
            kind = "potential" if model[names[0]] in model.potentials else "prior of"
            reasons[variable] = f"it feeds the {kind} {names[0]}"
        elif names and not isinstance(data[model[names[0]]], Constant):
            reasons[variable] = f"the observed values of {names[0]} are not fixed"
    for observed, y in () if reasons else data.items():
        if reached[observed]:
            found = _block(reading, observed, terms[observed], y.data, proof)
            if isinstance(found, Block):
                reading.blocks.append(found)
            else:
                reasons |= {owners[z]: reason for z, reason in found.items()}
    return reasons


def _block(
    reading: ModelReading,
    variable: Variable,
    distribution: TensorVariable,
    y: Array,
    proof: Linearity,
) -> Block | Reasons:
    """Return the block, or else why some of the normals cannot be in one."""
    folder, reached = reading.folder, proof.reads[distribution]
    normals = [z for z in reading.normals.values() if z in reached]
    meetings = [proof.meetings[x] for x in ancestors([distribution]) if x in proof.meetings]
    if fewer := [z for sides in meetings for side in sorted(sides, key=_count)[:-1] for z in side]:
        return dict.fromkeys(fewer, "it meets other normal variables in more than a sum")
    eta, elsewhere = _predictor(distribution, y, proof)
    if eta is None:
        return dict.fromkeys(reached, f"{variable.name} is no row-wise function of a sum with it")
    if elsewhere:
        return dict.fromkeys(elsewhere, f"it reaches {variable.name} other than through one sum")
    affine = _independent(proof.affine[eta], proof, size_of(eta))
    if isinstance(affine, dict):
        return affine
    if vague := _vague(affine, float(np.nanvar(y)) if is_normal(distribution) else 1.0, folder):
        return dict.fromkeys(vague, "its prior is so wide that the solvers would lose digits")
    sd = None
    if is_normal(distribution) and not np.isnan(y).any():
        centre, spread = distribution.owner.op.dist_params(distribution.owner)
        if centre is eta and spread not in proof.reads:
            sd = spread if size_of(spread) == 1 else pt.broadcast_to(spread, y.shape)
            sd = pt.cast(sd, "float64").ravel()
    if sd is None and y.ndim != 1:
        return dict.fromkeys(reached, f"{variable.name} is not normal, and is not a vector")
    mean = pt.zeros(1) if affine.offset is None else affine.offset.ravel()
    kernel = kernel_of(eta, affine, normals, folder)
    block = Block(
        variable, distribution, y.ravel() * 1.0, eta, folder([mean])[0], kernel, normals, sd
    )
    return dict.fromkeys(reached, reason) if (reason := _why_not(block, reading, proof)) else block


def _predictor(
    distribution: TensorVariable, y: Array, proof: Linearity
) -> tuple[TensorVariable | None, frozenset[Variable]]:
    """Return η, a normal's mean if it can be, and the normals that get round it to the variable."""
    nodes = list(toposort([distribution]))
    edge = [
        each
        for node in nodes
        if node.outputs[0] not in proof.affine
        for each in node.inputs
        if each in proof.affine and shape_of(each) == y.shape
    ]
    found, reached = [], proof.reads[distribution]
    centre = distribution.owner.inputs[2] if is_normal(distribution) else None
    for eta in dict.fromkeys(edge):
        own = proof.reads[eta] - (set(ancestors([distribution], blockers=[eta])) - {eta})
        if own and _follows_rows(eta, nodes):
            found.append(((eta is centre, _count(own)), eta, reached - own))
    return max(found, key=lambda each: each[0])[1:] if found else (None, frozenset())


def _count(normals: Iterable[Variable]) -> int:
    return sum(map(size_of, normals))


def _follows_rows(eta: Variable, nodes: Sequence[Apply]) -> bool:
    """Whether each row of η meets only its own row of the distribution."""
    after = {eta}
    for node in nodes:
        if not after.isdisjoint(node.inputs):
            is_scalar_law = getattr(node.op, "ndim_supp", None) == 0
            if not (isinstance(node.op, Elemwise) or is_scalar_law):
                return False
            after.update(node.outputs)
    return True


def _independent(affine: Affine, proof: Linearity, n: int) -> Affine | Reasons:
    """Return `affine` with loadings that share no normals, in forms that `kernel_of` takes."""
    by_normals: dict[Variable, list[Loading]] = {}
    for each in affine.loadings:
        by_normals.setdefault(proof.taken.get(each.source, [each.source])[0], []).append(each)
    found, reasons = [], {}
    for z, own in by_normals.items():
        gps = [each for each in own if each.source is not z]
        used = np.concatenate(
            [x.columns if x.source is z else proof.taken[x.source][1] for x in own]
        )
        is_tangled = len(np.unique(used)) < len(used) or any(x.matrix is None for x in own)
        if gps and (is_tangled or not all(map(is_selection, gps))):
            reasons[z] = "a row mixes several of the GP's values"
        elif any(each.source.owner.op.formula.is_approximate for each in gps):
            reasons[z] = "its square root is an approximation"
        elif is_tangled and n * size_of(z) > _MOST_JACOBIAN_ENTRIES:
            reasons[z] = "its large design matrix changes with other parameters"
        elif any(
            n * len(x.columns) > MOST_FEATURE_ENTRIES
            for x in own
            if x not in gps and not is_by_group(x)
        ):
            reasons[z] = "its design matrix is too large"
        found += [Loading(z, np.arange(size_of(z)))] if is_tangled else own
    return reasons or Affine(affine.offset, tuple(found))


def _vague(affine: Affine, variance: float, folder: Folder) -> list[Variable]:
    """Return the few weights whose prior variance in η dwarfs this one."""
    found = []
    for each in affine.loadings:
        if each.matrix is not None and size_of(each.source) <= _FEW and not each.source.owner:
            sds = np.prod([folder.value(x).ravel()[i] for x, i in each.scales] or [1.0], axis=0)
            if (
                np.mean(each.matrix.power(2) @ (sds**2 + np.zeros(len(each.columns))))
                > _VAGUE * variance
                > 0
            ):
                found.append(each.source)
    return found


def _why_not(block: Block, reading: ModelReading, proof: Linearity) -> str:
    """Say why the solver would be slower than sampling the normals, if it would."""
    folder = reading.folder
    noise = pt.constant(np.linspace(1, 2, len(block.y))) if block.sd is None else block.sd**2
    try:
        with np.errstate(all="ignore"):
            plan = NoisyCovariance(block.kernel, noise, folder).plan()
    except ValueError as error:
        return str(error).splitlines()[0].split(". ")[0].rstrip(".")
    calls = _INDEPENDENCE_CALLS if reading.size <= MOST_FOR_INDEPENDENCE else _NUTS_CALLS
    ours = plan.seconds * calls * (1 if block.sd is not None else 2)
    theirs = _NUTS_CALLS_ON_NORMALS * (1e-5 + sum(_seconds(block.eta, proof, folder)))
    if ours < max(theirs, _ALWAYS_WORTH_SECONDS):
        return ""
    return f"it would not pay: the {plan.name} solver takes {plan.seconds:.2g} s for a gradient"


def _seconds(eta: Variable, proof: Linearity, folder: Folder) -> Iterator[float]:
    """Yield the time of a gradient through each step from the normals to η."""
    for node in toposort([eta]):
        if (output := node.outputs[0]) in proof.taken:
            yield node.op.formula.seconds([folder.values[each] for each in node.inputs])
        elif output in proof.affine:
            read = sum(map(size_of, node.inputs)) if is_product(node) else 0
            yield 3 * costs.PASS * (size_of(output) + read)
