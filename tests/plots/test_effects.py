import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmgp
from pmgp.cov import ByGroup, Term

C, RNG = pm.gp.cov, np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.uniform(0, 3, (60, 3)), columns=["$a$", "b", "c"]).assign(
    day=pd.date_range("2024-01-01", periods=60, freq="2D", tz="Europe/Paris"),
    site=RNG.choice(["north", "south"], 60),
    y=RNG.standard_normal(60),
)


def fit(kernel, y=FRAME["y"], **options):
    return pmgp.ConjugateGP(cov_func=kernel, time_unit="D", **options).condition(FRAME, y, 0.3)


def test_a_panel_holds_the_centred_band_and_the_partial_residuals():
    post = fit(Term(C.Matern52(1, 1.0), "$a$") + Term(C.Matern32(1, 2.0), "b") + 9.0)
    first, second = pmgp.plot_effects(post, prob=0.8)
    assert first.get_ylabel() == r"effect of \$a\$"
    part, (x, mean) = post.component("b", center=True), second.lines[0].get_data()
    band, (shaded, dots) = part.band(x, 0.8), second.collections
    np.testing.assert_allclose(mean, band["mean"], atol=1e-10)
    edges = shaded.get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(
        [edges.min(), edges.max()], [band["lower"].min(), band["upper"].max()]
    )
    left = FRAME["y"] - post.predict(FRAME)["mean"].values
    expected = np.column_stack([FRAME["b"], part.predict(FRAME)["mean"].values + left])
    np.testing.assert_allclose(dots.get_offsets(), expected, atol=1e-10)
    labels = [each.get_text() for each in first.figure.legends[0].get_texts()]
    assert labels == ["estimate", "80% credible interval", "data less the other terms"]


def test_every_kind_of_term_gets_a_panel():
    kernel = (
        Term(C.Periodic(1, 7.0, 1.0), "day", "weekly")
        + ByGroup(Term(C.Matern32(1, 1.0), "b"), "site")
        + Term(C.ExpQuad(2, [1.0, 2.0]), ["b", "c"])
        + Term(C.ExpQuad(3, 2.0), ["$a$", "b", "c"], "all")
    )
    post = fit(kernel, mean_func=pmgp.GroupMeans({"north": 1, "south": -1}, "site"))
    weekly, curves, surface, rest, means = pmgp.plot_effects(post)
    weekly.figure.canvas.draw()
    days = pd.DatetimeIndex(weekly.lines[0].get_xdata(), tz="UTC")
    assert weekly.get_title() == "one cycle" and days[0] == FRAME["day"].min()
    assert days[-1] - days[0] == pd.Timedelta("7D")
    expected = post.component("weekly", center=True).predict(days)["mean"]
    np.testing.assert_allclose(weekly.lines[0].get_ydata(), expected, atol=1e-7)
    x, south = curves.lines[1].get_data()
    expected = post.component("site:b", center=True).group("south").predict(x)["mean"]
    np.testing.assert_allclose(south, expected, atol=1e-10)
    corner = {"b": [FRAME["b"].max()], "c": [FRAME["c"].min()]}
    expected = post.component("b,c", center=True).predict(corner)["mean"]
    np.testing.assert_allclose(surface.collections[0].get_array()[0, -1], expected)
    assert len(rest.lines[0].get_xdata()) == 60
    np.testing.assert_allclose(-np.diff(means.lines[0].get_ydata()), 2)


def test_a_prior_has_effects_and_bad_requests_are_named():
    gp = pmgp.ConjugateGP(cov_func=Term(C.Matern32(1, 1.0), "b") + 1.0)
    [panel] = pmgp.plot_effects(gp.prior_process(X=FRAME))
    assert len(panel.collections) == 1 and not panel.lines[0].get_ydata().any()
    twice = fit(gp.cov_func, np.array([FRAME["y"], -FRAME["y"]]))
    one, other = (pmgp.plot_effects(twice, replicate=r)[0].lines[0].get_ydata() for r in (0, 1))
    np.testing.assert_allclose(one, -other)
    for options, message in [
        ({}, "Pass replicate="),
        ({"terms": "z", "replicate": 0}, "No term is called 'z'"),
        ({"terms": ["Constant"], "replicate": 0}, "no effect to draw"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmgp.plot_effects(twice, **options)
