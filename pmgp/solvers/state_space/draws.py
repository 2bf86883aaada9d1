"""Prior draws of a state-space term: the values whose one-step errors are independent normals."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.features import width
from pmgp.algebra.form import SCALINGS, SERIES, KernelTerm
from pmgp.errors import Declined
from pmgp.jit.arrays import DOUBLE, EXTENDED, as_doubles
from pmgp.solvers.low_rank.solver import check_series
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.state_space.model import StateVectors
from pmgp.solvers.state_space.solver import EXTENDED_FLOOR, StateSpacePlan
from pmgp.solvers.state_space.sweep import Sweep

# How far rounding error may grow in doubles.
_DRAW_LOSS = 1e11


def draw(term: KernelTerm, job: DrawRequest) -> np.ndarray:
    request, points, n = job.request, job.request.points, len(job.request.points)
    check_series((term,), request)
    # A plan may outlive its model, as PyTensor takes Ops of the same form for one.
    cuts = [request.harmonics[leaf] for leaf in term.having(SERIES)]
    key = term.index, *cuts, width(term.having(SCALINGS), points, {})
    plan = job.kept[key] = job.kept.get(key) or StateSpacePlan((term,), request)
    if plan.size >= max(n / 10, 20):
        raise Declined("The state is too large.")
    model, timeline = plan.model(points), plan.timeline(points, joined=True)
    by_row = model.by_row or points.orders is not None
    # A row at the time of the last one repeats it, unless it reads the state differently.
    is_new = timeline.gaps > 0
    is_new[timeline.restarts] = True
    is_new = is_new[timeline.gap_of] | by_row
    is_new[0] = True
    observed = timeline.unsort(is_new.astype(float))
    for number in (DOUBLE, EXTENDED):
        vectors = StateVectors(model, points, number, by_row)
        prior = np.abs(np.einsum("ij,ij->i", as_doubles(vectors.read), as_doubles(vectors.cross)))
        # Without this much noise, a row that earlier ones determine would divide by zero.
        noise = np.broadcast_to(100 * EXTENDED_FLOOR * prior + 1e-300, n)
        sweep = Sweep(vectors, timeline, noise, plan.evaluations, observed)
        variances = as_doubles(sweep.filter(np.empty((n, 0))).variances)
        if np.all((variances * _DRAW_LOSS >= timeline.sort(prior)) | ~is_new):
            break
        sweep.check_finite()
    sd = np.sqrt(np.maximum(variances + timeline.sort(noise), 0.0)) * is_new
    return timeline.unsort(sweep.from_errors(sd[:, None] * job.rng.standard_normal((n, job.count))))
