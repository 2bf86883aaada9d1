"""Renders a report as text, and as a table in Jupyter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from html import escape
from typing import Any

import numpy as np
import xarray as xr

from pmgp.data.times import wall_clock


class Report(ABC):
    @abstractmethod
    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        """Return the headline, and rows of a label and a value."""

    def __repr__(self) -> str:
        headline, rows = self._lines()
        width = max(len(label) for label, _ in rows)
        return "\n".join([headline, *(f"  {label:<{width}}  {value}" for label, value in rows)])

    def _repr_html_(self) -> str:
        headline, rows = self._lines()
        left = 'style="text-align: left"'
        body = "".join(
            f"<tr><th {left}>{escape(label)}</th><td {left}>{escape(value)}</td></tr>"
            for label, value in rows
        )
        # These classes keep MathJax from reading a label's dollar signs as a formula.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<caption {left}>{escape(headline)}</caption>{body}</table>"
        )


def percent(prob: float) -> str:
    return f"{100 * prob:.10g}%"


def input_names(result: xr.Dataset | xr.DataArray) -> list[str]:
    """Return the coordinates that hold the inputs."""
    return [str(name) for name, each in result.coords.items() if each.dims == ("point",)]


def _shown(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, np.floating):
        return f"{value:.4g}" if abs(value) < 100 else f"{value:.2f}"
    return str(value)


def place(table: xr.Dataset, points: Any) -> str:
    """Describe where some points lie, as "x = 1 to 2.5, site = a"."""
    described = []
    for name in input_names(table):
        values = wall_clock(table[name])[np.atleast_1d(points)]
        if values.dtype.kind in "fiumM":
            ends, joint = [_shown(values.min()), _shown(values.max())], " to "
        else:
            ends, joint = [_shown(each) for each in values], "/"
        described.append(f"{name} = {joint.join(dict.fromkeys(ends))}")
    return ", ".join(described)


def span(values: Any, style: str) -> str:
    """Describe the range of some values, leaving out any NaN."""
    values = np.asarray(values)
    values = values[~np.isnan(values)]
    return f"{values.min():{style}} to {values.max():{style}}" if values.size else "not defined"
