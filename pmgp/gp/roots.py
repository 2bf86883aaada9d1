"""Chooses a `LatentGP`'s square roots, and says what they are."""

from __future__ import annotations

from typing import Any

import pytensor.tensor as pt

from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_kernel
from pmgp.binding.regression import Regression
from pmgp.errors import Declined, InvalidKernelError
from pmgp.gp.checks import Trials
from pmgp.graphs.typical import initial_values, typical
from pmgp.likelihoods.colour import Colour, Colouring, describe_jitter
from pmgp.solvers.advice import duration
from pmgp.solvers.choice import method_of
from pmgp.solvers.roots.choice import WAY_OUT


def _valid_points(regression: Regression) -> Points:
    """Return the slots at the initial point, or else at a draw from the priors that is valid."""
    terms, errors = regression.structure.form.terms, []
    graphs = regression.prior._replace(y=regression.prior.X[None, :, 0]).flat()
    for observations in Trials(
        graphs, regression.options, initial_values(regression.model)
    ).every():
        try:
            check_kernel(terms, observations.points)
        except InvalidKernelError as error:
            errors.append(error)
        else:
            return observations.points
    raise errors[0]


def colouring_of(regression: Regression, jitter: float | None) -> tuple[Colouring, list[Any]]:
    return _colouring_at(_valid_points(regression), regression, jitter)


def _colouring_at(
    points: Points, regression: Regression, jitter: float | None
) -> tuple[Colouring, list[Any]]:
    solver = regression.solver
    if jitter is not None and not isinstance(solver, str):
        raise ValueError("jitter cannot be chosen with solver=pmgp.Vecchia. Leave it out.")
    if solver not in ("auto", "dense") and isinstance(solver, str):
        planner = regression.options.planner()
        planner.choice(points, points.number([1.0]))
    try:
        return Colouring.of(regression.structure, regression.options, points, regression.X, jitter)
    except Declined as reason:
        raise method_of(solver).refusal(reason) from None


def explain_roots(regression: Regression, jitter: float | None) -> str:
    points = _valid_points(regression)
    colouring = _colouring_at(points, regression, jitter)[0]
    parts = colouring.parts
    roots = [Colour(regression.options, part).root(points)[0] for part in parts]
    size = int(typical(pt.as_tensor(colouring.size(pt.constant(points.values[0])))))
    seconds = sum(root.seconds for root in roots)
    lines = [
        f"f at n = {len(points):,} rows comes from {size:,} standard normals: about "
        f"{duration(seconds)} for each gradient.",
        *(
            f"{' + '.join(term.name for term in part.terms)}: {root.detail}."
            for part, root in zip(parts, roots, strict=True)
        ),
        f"f has {describe_jitter(regression.structure, jitter)}.",
    ]
    is_dense = any(part.kind == "cholesky" and not part.groups for part in parts)
    return "\n".join(lines + [WAY_OUT] * is_dense)
