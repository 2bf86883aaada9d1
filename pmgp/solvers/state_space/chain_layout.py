"""Describes a stationary state-space model to the machine code in `chain`."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.atoms import Atom, Decay, Oscillator, Rotation
from pmgp.algebra.form import Form, Kind, leaves_of
from pmgp.algebra.points import Points
from pmgp.solvers.seam import Declined
from pmgp.solvers.state_space import chain, kalman
from pmgp.solvers.state_space.model import StateModel, state_size
from pmgp.solvers.state_space.solver import PIVOT_LOSS, check_applies
from pmgp.solvers.state_space.sweep import NEVER_UNROLL

_KINDS = {
    Decay: chain.DECAY,
    Rotation: chain.ROTATION,
    Oscillator: chain.OSCILLATOR,
    Atom: chain.CONSTANT,
}


def time_column(form: Form) -> int:
    return leaves_of(form.terms)[0].columns[0]


def chain_layout(form: Form) -> chain.Layout | None:
    """Return the tables, or None if the model needs more than that code offers.

    The parameter vector holds every slot after X.
    """
    leaves, points = leaves_of(form.terms), Points([], form.roles)
    simple = (Kind.MATERN, Kind.COSINE, Kind.OSCILLATOR)
    if not leaves or any(leaf.slot or leaf.kind not in simple for leaf in leaves):
        return None
    try:
        check_applies(form.terms)
    except Declined:
        return None
    size = state_size(form.terms, points, {})
    if size * (size + 1) > NEVER_UNROLL:
        return None
    model = StateModel(form.terms, points, {})
    atoms, slopes, weights = [], [], []
    for number, (atom, functions) in enumerate(model.basis_of.items()):
        length, damping = max(atom.slot, 1), getattr(atom, "damping_slot", 1)
        atoms.append([_KINDS[type(atom)], functions.start, atom.count, length - 1, damping - 1])
        # A generator is linear in the damping, so two values of it give the line.
        at_one, at_two = (atom.slopes([np.array(x)] * len(form.roles)) for x in (1.0, 2.0))
        for (a, b, first), (_, _, second) in zip(at_one, at_two, strict=True):
            slopes.append([number, functions.start + a, functions.start + b])
            weights.append([2 * first - second, second - first])
    blocks = [model.blocks[block] for block in model.block_of]
    return chain.Layout(
        kalman.Pattern(model.rows, model.columns, model.factors, model.read, False, 1, False),
        np.array(atoms),
        np.array([atom.speed for atom in model.basis_of]),
        np.array(slopes),
        np.array(weights),
        np.array([block.term.scale - 1 for block in blocks]),
        model.cross / [block.divisor for block in blocks],
        PIVOT_LOSS,
    )
