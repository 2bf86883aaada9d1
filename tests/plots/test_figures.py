import arviz as az
import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.colors import to_rgb
from numpy.testing import assert_allclose

import pmgp
from tests.diagnostics.cases import SIGMA, XNEW, X, Y, curves, fixed, kernel, mixed

POST = fixed()
FORMULA = r"$\notacommand$"


def heights(filled):
    return set(filled.get_paths()[0].vertices[:, 1].round(9))


def edges(band):
    return set(np.r_[band["lower"], band["upper"]].round(9))


def test_nested_bands_data_and_paths_are_drawn_in_order():
    shuffled = XNEW[[3, 0, 9, 5]]
    inner, outer, given = POST.band(shuffled, 0.5), POST.band(shuffled), plt.subplots()[1]
    ax = pmgp.plot_band([inner, outer], given, data=POST.data, paths=POST.draw(shuffled, 50))
    assert ax is given
    assert_allclose(ax.lines[0].get_xydata().T, [np.sort(inner["x"]), inner.sortby("x")["mean"]])
    assert [heights(each) for each in ax.collections[:2]] == [edges(outer), edges(inner)]
    assert_allclose(ax.collections[2].get_offsets(), np.column_stack([X, Y]))
    assert len(ax.lines) == 21
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["mean", "95% credible band", "50% credible band", "draws", "data"]


def test_dates_are_drawn_as_dates_and_labels_stay_text():
    days = pd.DataFrame({FORMULA: pd.date_range("2020-01-01", periods=20)})
    post = fixed(days, time_unit="D")
    report = pmgp.compare_bands(post, post.draw(days, 50), days)
    for ax in (
        pmgp.plot_band(post.band(days), data=post.data, label=FORMULA),
        pmgp.plot_components({FORMULA: post.band(days)})[0],
        pmgp.plot_comparison(report)[1],
        pmgp.plot_loo(pmgp.loo_residuals(post))[1],
    ):
        ax.figure.canvas.draw()
        assert mdates.num2date(np.mean(ax.get_xlim())).strftime("%Y-%m") == "2020-01"
        assert isinstance(ax.xaxis.get_major_formatter(), mdates.ConciseDateFormatter)


def test_durations_are_drawn_in_days():
    hours = pd.to_timedelta(np.arange(20) * 12, "h")
    ax = pmgp.plot_band(fixed(hours, time_unit="D").band(hours))
    assert ax.get_xlabel().endswith("(days)")
    assert_allclose(ax.lines[0].get_xdata(), np.arange(20) / 2)


def test_colours_follow_the_arviz_style_in_use():
    default = to_rgb("C0")
    with plt.rc_context():
        az.style.use("arviz-variat")
        fill = pmgp.plot_band(POST.band(XNEW)).collections[0].get_facecolor()[0, :3]
        assert tuple(fill) == to_rgb("C0") != default


def test_the_comparison_shows_the_differences_the_threshold_and_the_flagged_points():
    report = pmgp.compare_bands(POST, curves() + (np.arange(10) == 3), XNEW)
    top, bottom = pmgp.plot_comparison(report)
    assert_allclose(top.lines[1].get_ydata(), report.table["sampled_lower"])
    assert_allclose(bottom.lines[1].get_ydata(), report.table["upper_z"])
    assert_allclose(bottom.lines[2].get_xdata(), XNEW[3])
    assert bottom.patches[0].get_height() == pytest.approx(2 * report.threshold)


def test_the_fixed_comparison_shows_the_mass():
    cost = pmgp.compare_fixed(mixed([0.5, 3]), XNEW)
    assert_allclose(pmgp.plot_comparison(cost)[1].lines[1].get_ydata(), cost.table["mass"])


@pytest.fixture
def grouped():
    frame = pd.DataFrame({"time": X[:, 0], "who": np.resize(["a", FORMULA, "c", "d"], 20)})
    curve = pm.gp.cov.Matern32(2, ls=1.0, active_dims=[0])
    gp = pmgp.ConjugateGP(cov_func=pmgp.cov.ByGroup(curve, 1))
    return gp.condition(frame, Y, SIGMA), frame


def test_each_group_has_a_panel_with_its_own_band_and_data(grouped):
    post, frame = grouped
    axes = pmgp.plot_groups(post.band(frame), "who", data=post.data)
    axes[0].figure.canvas.draw()
    assert len(axes) == len(axes[0].figure.axes) == 4
    for place, ax in enumerate(axes):
        assert heights(ax.collections[0]) == edges(post.band(frame[place::4]))
        assert_allclose(ax.collections[1].get_offsets()[:, 1], Y[place::4])


def test_labels_on_the_horizontal_axis_get_separate_intervals(grouped):
    post, frame = grouped
    band = post.band(frame[:4].assign(time=1.0))
    ax = pmgp.plot_band(band)
    ax.figure.canvas.draw()
    assert_allclose(np.array(ax.collections[0].get_segments())[:, 1, 1], band["upper"])


def test_a_map_puts_a_shuffled_grid_in_its_cells():
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.ExpQuad(2, ls=1.0))
    post = gp.condition([[0, 0], [1, 2]], [1, -1], 0.1)
    grid = pm.math.cartesian(np.arange(3.0), np.arange(4.0))
    expected = post.predict(grid)
    axes = pmgp.plot_map(post.predict(np.random.default_rng(0).permutation(grid)), data=post.data)
    for ax, name in zip(axes, ("mean", "sd"), strict=True):
        assert_allclose(ax.collections[0].get_array(), expected[name].values.reshape(3, 4).T)
    report = pmgp.compare_bands(post, post.draw(grid, 20), grid)
    assert pmgp.plot_comparison(report)[1].get_xlabel() == "point"
    assert pmgp.plot_loo(pmgp.loo_residuals(post))[1].get_xlabel() == "leave-one-out mean"


@pytest.mark.parametrize(("sigma", "passes"), [(SIGMA, True), (0.1, False), (1e-3, False)])
def test_the_calibration_plot_rejects_the_wrong_noise(sigma, passes):
    x = np.linspace(0, 30, 150)[:, None]
    factor = np.linalg.cholesky(kernel()(x) + SIGMA**2 * np.eye(150))
    y = factor @ np.random.default_rng(2).normal(size=150)
    residuals = pmgp.loo_residuals(fixed(x, y, sigma))
    left, right = pmgp.plot_loo(residuals)
    title = left.get_title() or left.get_title("left")
    assert (float(title.split("=")[1]) > 0.01) == passes
    assert_allclose(right.collections[0].get_offsets()[:, 1], residuals["residual"])


def test_bad_input_is_refused_before_a_figure_is_made(grouped):
    band, groups = POST.band(XNEW), grouped[0].band(grouped[1])
    for call, message in [
        (lambda: pmgp.plot_band(POST.predict(XNEW)), "post.band"),
        (lambda: pmgp.plot_band(band, data=Y), "post.data"),
        (lambda: pmgp.plot_band(band, x="z"), "x is 'z'"),
        (lambda: pmgp.plot_band(groups), "all vary"),
        (lambda: pmgp.plot_band(fixed(y=[Y, Y]).band(XNEW)), "isel"),
        (lambda: pmgp.plot_groups(groups, "site"), "by is 'site'"),
        (lambda: pmgp.plot_components([band]), "dict"),
        (lambda: pmgp.plot_components({"a": band}, ax=[]), "needs 1"),
        (lambda: pmgp.plot_map(POST.predict(XNEW)), "two inputs"),
        (lambda: pmgp.plot_comparison(band), "compare_bands"),
        (lambda: pmgp.plot_loo(pmgp.loo(POST)), "loo_residuals"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not plt.get_fignums()
