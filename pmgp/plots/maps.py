"""The posterior over two inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.diagnostics.report import input_names
from pmgp.plots import _axes


def plot_map(
    prediction: xr.Dataset,
    ax: Any = None,
    *,
    data: xr.DataArray | None = None,
    x: str | None = None,
    y: str | None = None,
) -> Any:
    """Draw the mean and the sd over two inputs, and return the two axes.

    A full grid, in any order, is drawn as cells. Other inputs are drawn as dots.

    Parameters
    ----------
    prediction
        The result of `post.predict`.
    ax
        Two axes to draw in.
    data
        `post.data`, to mark where the observations are.
    x, y
        The inputs for the two axes. By default they are the two that vary.

    Examples
    --------
    >>> plane = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, ls=1.0))
    >>> surface = plane.condition([[0, 0], [1, 2]], [1, -1], sigma=0.1)
    >>> grid = pm.math.cartesian(np.linspace(0, 1, 5), np.linspace(0, 2, 5))
    >>> mean_ax, sd_ax = pmgp.plot_map(surface.predict(grid), data=surface.data)
    """
    if not isinstance(prediction, xr.Dataset) or not {"mean", "sd"} <= set(prediction):
        raise TypeError("prediction must be the result of post.predict(Xnew).")
    prediction = _axes.one_curve("prediction", prediction)
    if prediction["mean"].ndim != 1:
        raise ValueError("prediction has a value for each draw. Predict without per_draw.")
    others = [name for name in _axes.varying_inputs(prediction) if name not in (x, y)]
    names = [name or (others.pop(0) if others else "") for name in (x, y)]
    if others or names[0] == names[1] or not set(names) <= set(input_names(prediction)):
        raise ValueError(
            f"A map needs two inputs that vary, and these do: {_axes.varying_inputs(prediction)}. "
            "Predict with the others held at one value, and name the two as x= and y=."
        )
    if data is not None:
        data = _axes.along("data", data, names, "post.data")
        data = data.isel(point=data.notnull().to_numpy())
    places = [_axes.positions(prediction, name) for name in names]
    (column, across), (row, up) = (pd.factorize(each, sort=True) for each in places)
    cells = row * len(across) + column
    full = len(np.unique(cells)) == len(across) * len(up)
    axes = _axes.panels(ax, 2, columns=2, height=3, sharex=True, sharey=True)
    for panel, name, colours in zip(axes, ("mean", "sd"), (None, "magma"), strict=True):
        values = prediction[name].to_numpy()
        if full:
            image = np.empty((len(up), len(across)))
            image[row, column] = values
            drawn = panel.pcolormesh(across, up, image, shading="nearest", cmap=colours)
        else:
            drawn = panel.scatter(*places, c=values, s=20, cmap=colours)
        panel.figure.colorbar(drawn, ax=panel, label=f"posterior {name}")
        if data is not None:
            seen = [_axes.positions(data, each) for each in names]
            panel.scatter(*seen, s=8, color="white", edgecolors="black", linewidths=0.4)
        _axes.label_axis(panel.xaxis, prediction, names[0])
        _axes.label_axis(panel.yaxis, prediction, names[1])
    return axes
