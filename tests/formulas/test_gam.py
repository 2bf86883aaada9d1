import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from matplotlib import pyplot as plt
from scipy import special, stats

import pmgp

N = 120


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(size=N), "z": rng.normal(2, 1, N)})
    frame["g"] = pd.Categorical(rng.choice(["low", "mid", "high"], N), ["low", "mid", "high"])
    frame["day"], frame["e"] = pd.date_range("2020", periods=N), rng.uniform(size=N)
    frame["y"] = np.sin(6 * frame["x"]) + 0.5 * frame["z"] + 0.2 * rng.normal(size=N)
    return frame.set_axis(rng.permutation(N))


def fit(formula, data, *arguments, **options):
    with pm.Model():
        gp = pmgp.gam(formula, data, *arguments, **options)
        return gp.posterior(pmgp.sample(200, chains=2, random_seed=1, progressbar=False))


def at(point, formula, data, **options):
    with pm.Model():
        return pmgp.gam(formula, data, **options).posterior(point)


@pytest.fixture(scope="module")
def post(data):
    return fit("y ~ s(x) + z + g", data)


def test_it_finds_the_curve_and_lists_the_slope(post, data):
    x = np.linspace(0.05, 0.95, 9)
    effect = post.component("s(x)", center=True).predict({"x": x})
    errors = effect["mean"] - np.sin(6 * x) + np.sin(6 * data["x"]).mean()
    assert np.all(abs(errors) < 3.5 * effect["sd"]) and effect["sd"].max() < 0.1
    slope, exact = post.summary(draws=50).loc["z", "slope"], post.coefficients("z")
    np.testing.assert_allclose(slope, [exact[x].item() for x in ("mean", "lower", "upper")])
    assert slope["lower"] < 0.5 < slope["upper"]


def test_the_panels_are_the_centred_parts_in_the_order_of_the_categories(post):
    curve, line, labels = pmgp.plot_effects(post)
    for panel, name, column in ((curve, "s(x)", "x"), (line, "z", "z")):
        x, drawn = panel.lines[0].get_data()
        expected = post.component(name, center=True).band({column: np.asarray(x)})
        np.testing.assert_allclose(drawn, expected["mean"], atol=1e-8)
        edges = panel.collections[0].get_paths()[0].vertices[:, 1]
        np.testing.assert_allclose(edges.max(), expected["upper"].max(), atol=1e-6)
    assert [each.get_text() for each in labels.get_xticklabels()] == ["low", "mid", "high"]
    plt.close("all")


def test_it_saves_updates_and_backtests(data, tmp_path):
    formula = "y ~ s(day) + s(x) + (1 + z | g) + offset(e)"
    fixed = {"s(day)_sd": 0.1, "s(x)_sd": 2, "sigma": 0.3, "(1 + z | g)_corr": -0.4}
    fixed |= {"(1 + z | g)_Intercept_sd": 0.5, "(1 + z | g)_z_sd": 0.2}
    post = at(None, formula, data[:100], priors=fixed)
    post.save(tmp_path / "post.pmgp")
    new, loaded = data[100:], pmgp.load(tmp_path / "post.pmgp")
    expected = post.predict(new)
    np.testing.assert_allclose(loaded.predict(new)["mean"], expected["mean"])
    moved = loaded.predict(new.assign(e=new["e"] + 1))
    np.testing.assert_allclose(moved["mean"], expected["mean"] + 1)
    later = loaded.update(new[:1], new["y"][:1])
    gain = expected["sd"][0] ** 2 / (expected["sd"][0] ** 2 + 0.09)
    wanted = expected["mean"][0] + gain * (new["y"].iloc[0] - expected["mean"][0])
    np.testing.assert_allclose(later.predict(new[:1])["mean"], wanted, rtol=1e-6)
    scores = pmgp.backtest(post, [data["day"].iloc[89]], "5D", dim="day")
    assert len(scores.forecasts) == 5


def test_group_effects_have_the_density_of_a_mixed_model(data):
    name, z, y = "(1 + z | g)", data["z"].to_numpy(), data["y"].to_numpy()
    fixed = {f"{name}_Intercept_sd": 0.7, f"{name}_z_sd": 0.3, f"{name}_corr": 0.6, "sigma": 0.5}
    post = at(None, f"y ~ 0 + {name}", data, priors=fixed)
    design, same = np.c_[np.ones(N), z - z.mean()], np.equal.outer(*[data["g"].to_numpy()] * 2)
    covariance = same * (design @ [[0.49, 0.126], [0.126, 0.09]] @ design.T) + 0.25 * np.eye(N)
    expected = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert float(post.log_evidence()) == pytest.approx(expected)


@pytest.mark.parametrize("terms", ["z*g + x", "z:x", "0 + z + x:g"])
def test_plain_terms_span_what_least_squares_does(data, terms):
    with pm.Model():
        names = pmgp.gam(f"y ~ {terms}", data).priors.filter(like="_sd").index
    post = at(None, f"y ~ {terms}", data, priors=dict.fromkeys(names, 1e3) | {"sigma": 0.5})
    expected = sm.OLS.from_formula(f"y ~ {terms}", data).fit().fittedvalues
    np.testing.assert_allclose(post.predict(data)["mean"], expected, atol=1e-5)


def test_groups_as_features_agree_with_the_dense_solver_at_a_new_group(data):
    fixed = {"s(x, by=g)_sd": 1, "(1 | h)_sd": 0.4, "sigma": 0.3}
    frame, found = data.assign(h=np.arange(N) % 7), []
    for solver in ("auto", "dense"):
        post = at(None, "y ~ s(x, by=g, k=6) + (1 | h)", frame, priors=fixed, solver=solver)
        new = post.new_group().predict(frame[:4][["x"]])
        found.append([post.predict(frame[:4])["sd"], new["mean"], new["sd"]])
        found[-1].append(post.derivative("x").predict(frame[:4])["sd"])
    assert (
        "reduced once" in at(None, "y ~ s(x, by=g, k=6) + (1 | h)", frame, priors=fixed).explain()
    )
    np.testing.assert_allclose(*found, rtol=1e-6)


def test_a_change_of_units_changes_no_conclusion(data):
    formula, found = "y ~ s(x, by=z) + te(x, e) + gp(e) + z*g + (1 | g)", []
    for a, b in ((1, 0), (1e3, 5e4)):
        frame = data.assign(x=a * data["x"] + b, e=data["e"] / a, z=data["z"] * a)
        with pm.Model() as model:
            gp = pmgp.gam(formula, frame.assign(y=a * data["y"] - b))
        point = dict(
            zip(
                map(str, model.free_RVs),
                pm.draw(model.free_RVs, random_seed=1, mode="FAST_COMPILE"),
                strict=True,
            )
        )
        predicted = gp.posterior(point).predict(frame[:5])
        found.append([(predicted["mean"] + b) / a, predicted["sd"] / a])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_the_basis_grows_with_the_curve_and_noise_is_flattened():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.uniform(size=(1500, 2)), columns=["x", "idle"])
    frame["y"] = np.sin(2 * np.pi * 25 * frame["x"]) + 0.5 * rng.normal(size=1500)
    post = fit("y ~ s(x) + s(idle)", frame)
    left = post.predict(frame[:200])["mean"] - np.sin(2 * np.pi * 25 * frame["x"][:200].to_numpy())
    assert left.std() < 0.17 and post.summary(draws=20).loc["s(idle)", ("edf", "mean")] < 2.5


def test_a_cycle_is_drawn_once_and_a_varying_coefficient_as_its_curve(data):
    weekly = np.cos(2 * np.pi * np.arange(N) / 7)
    frame = data.assign(y=weekly + (1 + data["x"] ** 2) * data["z"])
    fixed = {"s(day, period=7D)_sd": 1, "s(x, by=z)_sd": 1, "sigma": 0.01}
    post = at(None, "y ~ s(day, period='7D') + s(x, by=z)", frame, priors=fixed)
    cycle, varying = pmgp.plot_effects(post)
    assert np.ptp(cycle.lines[0].get_xdata()) == np.timedelta64(7, "D")
    assert len(cycle.collections[1].get_offsets()) == N
    x, coefficient = varying.lines[0].get_data()
    np.testing.assert_allclose(coefficient, 1 + np.asarray(x) ** 2, atol=0.01)
    assert varying.get_ylabel() == "coefficient of z"
    plt.close("all")


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial", "gamma"])
def test_a_family_agrees_with_a_glm(data, family):
    rng, eta = np.random.default_rng(2), (0.6 * data["z"] - 1 + data["e"]).to_numpy()
    mean, kinds = np.exp(eta), sm.families
    y, kind = {
        "poisson": (rng.poisson(mean), kinds.Poisson()),
        "negative_binomial": (
            rng.negative_binomial(4, 4 / (4 + mean)),
            kinds.NegativeBinomial(alpha=0.25),
        ),
        "binomial": (rng.binomial(9, special.expit(eta)), kinds.Binomial()),
        "gamma": (rng.gamma(4, mean / 4), kinds.Gamma(kinds.links.Log())),
    }[family]
    trials, frame = 9 if family == "binomial" else None, data.assign(y=y)
    post = fit("y ~ z + offset(e)", frame, family, trials=trials)
    design = sm.add_constant(data["z"].to_numpy())
    glm = sm.GLM(np.c_[y, 9 - y] if trials else y, design, kind, data["e"].to_numpy()).fit()
    summary = post.summary(draws=20).loc["z"]
    assert summary["slope", "mean"] == pytest.approx(glm.params[1], abs=0.3 * glm.bse[1])
    width = summary["slope", "upper"] - summary["slope", "lower"]
    assert width == pytest.approx(3.92 * glm.bse[1], rel=0.2)
    assert summary["edf", "mean"] == pytest.approx(1, abs=0.01)
    [panel] = pmgp.plot_effects(post, transform=np.exp)
    z, response = panel.lines[0].get_data()
    expected = glm.params[0] + glm.params[1] * np.asarray(z) + data["e"].mean()
    np.testing.assert_allclose(np.log(response), expected, atol=0.1)
    plt.close("all")


def test_student_t_ignores_outliers_that_move_least_squares(data):
    line = 1 + 0.5 * data["z"]
    frame = data.assign(y=line + 0.1 * np.random.default_rng(3).normal(size=N))
    frame["y"] += 8 * (data["z"].rank() > N - 5)
    assert np.polyfit(frame["z"], frame["y"], 1)[0] > 1
    slope = fit("y ~ z", frame, "student_t").coefficients("z")
    assert slope["lower"] < 0.5 < slope["upper"] < 0.55


def test_a_likelihood_function_agrees_with_a_glm(data):
    y = np.random.default_rng(4).binomial(1, stats.norm.cdf(data["z"] - 2))
    probit = sm.families.Binomial(sm.families.links.Probit())
    glm = sm.GLM(y, sm.add_constant(data["z"].to_numpy()), probit).fit()
    post = fit("y ~ z", data.assign(y=y), lambda f: pm.Bernoulli.dist(pm.math.invprobit(f)))
    slope = post.coefficients("z")
    assert abs(slope["mean"].item() - glm.params[1]) < 0.4 * glm.bse[1]
    assert slope["sd"].item() == pytest.approx(glm.bse[1], rel=0.2)


def test_explain_offers_splines_for_a_sum_of_materns_over_columns():
    X, terms = np.random.default_rng(0).random((1500, 2)), ([0], [1], [0])
    a, b, twin = (pm.gp.cov.Matern52(2, 0.3, active_dims=each) for each in terms)
    advice = pmgp.ConjugateGP(cov_func=a + b).explain(X)
    assert advice.startswith("dense") and "cov.Spline" in advice and "HilbertSpace" in advice
    assert "Spline" not in pmgp.ConjugateGP(cov_func=a + twin, solver="dense").explain(X)


def test_priors_are_listed_and_replaced_and_missing_rows_are_left_out(data):
    frame, shared = data.assign(y=data["y"].where(data["x"] < 0.9)), pm.HalfNormal.dist(2)
    with pm.Model() as model, pytest.warns(pmgp.MissingDataWarning):
        gp = pmgp.gam("y ~ s(x) + z", frame, priors={"s(x)_sd": shared, "sigma": shared, "z_sd": 3})
    assert list(map(str, model.free_RVs)) == ["s(x)_sd", "sigma"]
    assert gp.priors["sigma"] == "HalfNormal(0, 2)" and gp.priors["z_sd"] == "3"
    assert float(gp.priors["Intercept_mean"]) == pytest.approx(frame["y"].mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ s(X)", {}, {}, "no column 'X'. Did you mean 'x'"),
        ("y ~ s(x)", {"x": 1.0}, {}, "'x' of data is constant"),
        ("y ~ s(x)", {"x": np.arange(N) % 2}, {}, "'x' of data has 2 distinct"),
        ("y ~ s(x, k=200)", {}, {}, "needs 200"),
        ("y ~ s(x)", {"x": np.r_[np.nan, 1:N]}, {}, "'x' of data lacks a value in 1 row"),
        ("y ~ s(g)", {}, {}, "'g' of data holds labels"),
        ("y ~ s(x)", {}, {"family": "poisson"}, "'y' of data holds .* whole numbers"),
        ("y ~ s(x)", {}, {"family": "tweedie"}, "Pass one of"),
        ("y ~ s(x)", {}, {"family": "binomial"}, "trials="),
        ("y ~ s(x)", {}, {"priors": {"sd": 1}}, r"Use some of .*s\(x\)_sd"),
        ("y ~ s(x)", {}, {"priors": {"sigma": -1}}, "0 or more"),
        ("y ~ s(x)", {}, {"solver": "kronecker"}, "kronecker"),
        ("y ~ s(x)", {}, {"family": lambda f: 2 * f}, "likelihood"),
        ("y ~ s(x)", {}, {"family": lambda f: pm.Normal.dist(f, float("wide"))}, "wide"),
        ("y ~ 1", {}, {}, "nothing varies"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(data, formula, change, options, message):
    with pm.Model() as model, pytest.raises((ValueError, TypeError), match=message):
        pmgp.gam(formula, data.assign(**change), **options)
    assert not model.named_vars
