"""The lengthscales and periods that are in the units of a column of X."""

from __future__ import annotations

from typing import Any, NamedTuple

from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance

from pmgp import cov
from pmgp.structure.views import View

_LENGTHSCALE, _PERIOD = "lengthscale", "period"
# The attribute that holds each. A periodic kernel's own `ls` has no units.
_ATTRIBUTES: dict[type, dict[str, str]] = {
    stock.Cosine: {_PERIOD: "ls"},
    stock.Periodic: {_PERIOD: "period"},
    cov.DampedOscillator: {_PERIOD: "period"},
    cov.Fourier: {_PERIOD: "period"},
    cov.PeriodicSobolev: {_PERIOD: "period"},
    cov.TruncatedPeriodicSobolev: {_PERIOD: "period"},
    cov.QuasiPeriodic: {_LENGTHSCALE: "decay", _PERIOD: "period"},
}


class Length(NamedTuple):
    kind: str  # "lengthscale" or "period"
    value: Any  # one for all the columns, or one for each
    columns: tuple[int, ...]


def lengths_of(kernel: BaseCovariance, view: View) -> list[Length]:
    """Return the kernel's own lengths. It has none if its inputs are warped or stretched."""
    usual = {_LENGTHSCALE: "ls"} if isinstance(kernel, stock.Stationary) else {}
    # A user's subclass may mean anything by its attributes.
    known = view.plain and type(kernel).__module__.startswith(("pymc.", "pmgp."))
    attributes = _ATTRIBUTES.get(type(kernel), usual) if known else {}
    return [
        Length(kind, getattr(kernel, name), view.select(kernel.active_dims).columns)
        for kind, name in attributes.items()
    ]
