"""Chooses a `LatentGP`'s square roots, and says what they are."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_kernel
from pmgp.binding.regression import Regression
from pmgp.errors import Declined, InvalidKernelError
from pmgp.gp.checks import Trials
from pmgp.graphs.typical import initial_values, typical
from pmgp.likelihoods.colour import Colour, Colouring, request_for
from pmgp.likelihoods.jitter import describe_jitter
from pmgp.solvers.advice import duration, root_way_out
from pmgp.solvers.planner import Planner
from pmgp.solvers.root import Jitter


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


def colouring_of(regression: Regression, jitter: Jitter) -> tuple[Colouring, list[TensorVariable]]:
    return _colouring_at(_valid_points(regression), regression, jitter)


def _colouring_at(
    points: Points, regression: Regression, jitter: Jitter
) -> tuple[Colouring, list[TensorVariable]]:
    method = regression.options.method
    if not method.approximation and not method.takes_any_kernel:
        # It is the posterior that will need this solver, and that is too late to refuse it.
        regression.options.planner().choice(points, np.ones(1))
    try:
        return Colouring.of(regression, points, jitter)
    except Declined as reason:
        raise method.refusal(reason) from None


def explain_roots(regression: Regression, jitter: Jitter) -> str:
    points, options = _valid_points(regression), regression.options
    colouring = _colouring_at(points, regression, jitter)[0]
    parts = colouring.parts
    roots = [Colour(options, part).root(points)[0] for part in parts]
    size = int(typical(pt.as_tensor(colouring.size(pt.constant(points.values[0])))))
    seconds, share = sum(x.seconds for x in roots), max((x.share for x in parts), default=0.0)
    amount = f"jitter of {share:.0e} of the kernel's variance" if share else "no jitter"
    lines = [
        f"f at n = {len(points):,} rows comes from {size:,} standard normals: about "
        f"{duration(seconds)} for each gradient.",
        *(
            f"{' + '.join(term.name for term in part.terms)}: {root.detail}."
            for part, root in zip(parts, roots, strict=True)
        ),
        f"f has {amount if jitter.is_least else describe_jitter(regression.structure, jitter)}.",
    ]
    if any(part.is_dense for part in parts):
        cuts = Planner(options.form).harmonics(points)
        request = replace(request_for(options, points), harmonics=cuts)
        lines.append(root_way_out(options.form.terms, request, seconds))
    return "\n".join(filter(None, lines))
