"""Prior draws of any terms, from a pivoted Cholesky factor at the distinct inputs."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.form import OPAQUE, KernelTerm, leaves_of, shared_groups
from pmgp.algebra.points import distinct, keys_of
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.memory import require_memory
from pmgp.solvers.method import DrawRequest


def draw(terms: tuple[KernelTerm, ...], job: DrawRequest) -> np.ndarray:
    points = job.request.points
    codes = first = np.arange(len(points))
    if not leaves_of(terms, OPAQUE):
        codes, first = distinct(keys_of(points, leaves_of(terms)), len(points))
    rows = points.take(first)
    groups = [rows.inputs(leaf)[:, 0] for leaf in shared_groups(terms)]
    plan = DensePlan(terms, len(rows), distinct(groups, len(rows))[0] if groups else None)
    require_memory(
        8.0 * float(plan.sizes.astype(float) @ plan.sizes),
        f"A joint draw of {terms[0].name} at {len(rows):,} inputs",
        "Draw at fewer points, or use a kernel with a state-space form, such as Matern52.",
    )
    return plan.draw(rows, job.rng.standard_normal((len(rows), job.count)))[codes]
