"""Maps are to scale, leave masked cells blank, and show through their markers."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import pmgp

GRID = pm.math.cartesian(np.linspace(0, 1, 11), np.linspace(0, 1, 6))


def prediction(X, names=("a", "b")):
    values = ("point", X[:, 0] + 10 * X[:, 1])
    inputs = {name: ("point", column) for name, column in zip(names, X.T, strict=True)}
    return xr.Dataset({"mean": values, "sd": values}, inputs)


def test_absent_cells_and_nan_are_blank_alike_even_whole_columns():
    whole = prediction(GRID)
    kept = (abs(whole["a"] - 0.45) > 0.1) & (whole["a"] + whole["b"] < 1.75)
    expected = whole["mean"].where(kept).values.reshape(11, 6).T
    for masked in (whole.where(kept), whole.isel(point=kept.values)):
        cells = pmgp.plot_map(masked)[0].collections[0].get_array()
        assert_array_equal(cells.filled(np.nan), expected)


def test_scattered_points_are_dots():
    X = np.random.default_rng(0).random((30, 2))
    assert_allclose(pmgp.plot_map(prediction(X))[0].collections[0].get_offsets(), X)


def test_the_axes_are_to_scale_where_the_units_allow():
    def aspect(*arguments, **options):
        return pmgp.plot_map(prediction(*arguments), **options)[1].get_aspect()

    assert aspect(GRID * [1, 3]) == 1
    assert aspect(GRID * [1, 300]) == aspect(GRID, aspect="auto") == "auto"
    assert aspect(GRID + np.array([10, 59.5]), ("Lon", "Lat")) == pytest.approx(2)
    assert pmgp.plot_map(prediction(GRID, ("lat", "lon")))[1].get_xlabel() == "lon"
    with pytest.raises(ValueError, match="aspect is -1"):
        aspect(GRID, aspect=-1)


@pytest.mark.parametrize("n", [30, 3000, 100_000])
def test_markers_show_but_never_hide_the_map(n):
    def pixels(data):
        ax = pmgp.plot_map(prediction(GRID), data=data)[0]
        ax.figure.canvas.draw()
        left, bottom, right, top = ax.bbox.extents.astype(int)
        return np.asarray(ax.figure.canvas.buffer_rgba())[::-1][bottom:top, left:right, :3] / 255

    data = prediction(np.random.default_rng(0).random((n, 2)) * 1.2)["mean"]
    assert 0.002 < np.abs(pixels(data) - pixels(None)).mean() < 0.05


def test_a_band_of_rates_is_drawn_as_its_mean_and_its_width():
    post = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, 1.0)).condition(
        [[0, 0], [1, 2]], [1, 0], 0.1
    )
    band = post.band(pm.math.cartesian(np.arange(3.0), np.arange(4.0)), 0.9, transform=np.exp)
    fields = band["mean"], band["upper"] - band["lower"]
    for panel, field in zip(pmgp.plot_map(band), fields, strict=True):
        np.testing.assert_allclose(panel.collections[0].get_array().T.ravel(), field)
    assert panel.collections[0].colorbar.ax.get_ylabel() == "width of the 90% band"


def test_each_year_has_panels_on_one_scale_with_its_own_data():
    X = np.vstack([np.column_stack([GRID, np.full(len(GRID), t)]) for t in (2005, 2003)])
    whole = prediction(X, ("a", "b", "year"))
    whole["mean"] = whole["mean"] + whole["year"]
    axes = pmgp.plot_map(whole, data=whole["sd"][:3])
    assert [each.get_title() for each in axes] == ["year 2003", "year 2005"] * 2
    for panel, own, marks in zip(
        axes, whole["mean"].values.reshape(2, 11, 6)[::-1], (0, 3), strict=False
    ):
        cells, dots = panel.collections
        assert_array_equal(cells.get_array().T, own)
        assert cells.get_clim() == (2003, 2016) and len(dots.get_offsets()) == marks
    whole = whole.assign_coords(depth=whole["a"] * whole["b"])
    assert len(pmgp.plot_map(whole, x="a", y="b")) == 4
    assert len(pmgp.plot_map(whole.isel(point=slice(66)), x="a", y="b")) == 2
    with pytest.raises(ValueError, match="Name the two as x= and y="):
        pmgp.plot_map(whole)


def test_columns_called_x_and_y_go_by_those_names():
    cells = pm.math.cartesian(np.arange(3.0), np.arange(4.0))
    sites = {"y": cells[:, 1], "x": cells[:, 0]}
    post = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, 1.0)).condition(sites, cells[:, 0], 0.1)
    ax = pmgp.plot_map(post.predict(sites), x="x", y="y", data=post.data)[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")
    assert ax.get_ylim()[1] > 3 > ax.get_xlim()[1]
    assert pmgp.plot_groups(post.band(sites), "x", x="y")[-1].get_xlabel() == "y"
