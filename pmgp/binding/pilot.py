"""Settles the distance that `Vecchia` finds neighbours by, once for a model and all its results."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_shapes
from pmgp.errors import Declined
from pmgp.graphs.typical import at_initial_point
from pmgp.solvers.choice import Requested, refusal
from pmgp.solvers.vecchia.metric import check_applies
from pmgp.solvers.vecchia.nested import approximated, with_scales
from pmgp.structure.structure import Structure


def settled(solver: Requested, structure: Structure, X: np.ndarray, model: Any) -> Requested:
    """Return the solver, with any scales that it lacks taken from the model's initial point."""
    if isinstance(solver, str):
        return solver
    form = structure.form
    try:
        # Before any value is asked for, as that of an opaque kernel is n × n.
        check_applies(approximated(form.terms))
    except Declined as reason:
        raise refusal(solver, reason) from None
    points = Points(at_initial_point(structure.slots(X), model), form.roles)
    check_shapes(form.terms, points)
    return with_scales(solver, form.terms, points)
