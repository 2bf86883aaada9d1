"""Parts that are linear in a column: slopes, and coefficients that vary with other columns."""

from __future__ import annotations

from dataclasses import replace

import pytensor.tensor as pt
from pymc.gp.cov import Linear

from pmgp.algebra.form import leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.posterior.fit import Fit
from pmgp.posterior.quantity import Quantity


def _is_line(fit: Fit, leaf: Leaf) -> bool:
    is_linear = isinstance(fit.structure.finite.get(leaf), Linear) and len(leaf.columns) == 1
    return is_linear and not fit.structure.recipes[leaf.slot].view.warps


def linear_columns(fit: Fit, part: Quantity) -> list[int]:
    """Return the columns that each of the part's terms reads through one `Linear` alone."""
    terms = part.terms(fit.structure)

    def is_factor(column: int) -> bool:
        readers = ([leaf for leaf in term.leaves if column in leaf.columns] for term in terms)
        return all(len(each) == 1 and _is_line(fit, each[0]) for each in readers)

    is_plain = not part.means and not any(x.summand in part.summands for x in fit.structure.whites)
    columns = sorted({column for leaf in leaves_of(terms) for column in leaf.columns})
    return list(filter(is_factor, columns)) if is_plain else []


def coefficient(fit: Fit, part: Quantity, columns: list[int], count: int) -> Quantity:
    """Return what multiplies these linear columns, for `count` inputs."""
    lines = (x for x in leaves_of(part.terms(fit.structure)) if set(x.columns) <= set(columns))
    return replace(
        part, centred=False, rows={x.slot: pt.ones((count, 1), "float64") for x in lines}
    )
