import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import pmgp
from pmgp.cov import ByGroup, ChangePoint, Term
from tests.oracle import Kernels, Oracle, Pair, logp_and_gradient, slopes

C, SIGMA = pm.gp.cov, 0.3
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "note": ["text", None] * 20,
        "t": RNG.uniform(0, 6, 40),
        "site": RNG.choice(["b", "c", "a"], 40),
        "z": RNG.uniform(0, 3, 40),
        "gaps": np.nan,
        "y": RNG.standard_normal(40),
    }
)
# The same columns for kernels that go by position.
X = np.column_stack([FRAME["t"], pd.factorize(FRAME["site"], sort=True)[0], FRAME["z"]])
k = Kernels(3)


def m32(ls=1.0):
    return C.Matern32(1, ls=ls)


def fit(kernel, frame=FRAME, sigma=SIGMA, **options):
    return pmgp.ConjugateGP(cov_func=kernel, **options).condition(frame, frame["y"], sigma)


def change(before, after, location, width):
    def formula(X, Xs):
        s, t = (special.expit((x[:, 0] - location) / width) for x in (X, X if Xs is None else Xs))
        return np.outer(1 - s, 1 - t) * before(X, Xs) + np.outer(s, t) * after(X, Xs)

    return Pair(ChangePoint(before.pymc, after.pymc, location, width), formula)


B = np.outer([1, -1, 0.5], [1, -1, 0.5]) + np.diag([1.0, 2, 3])
MODELS = {
    "t": (2 * Term(m32(), "t"), k.radial("Matern32", 1.0) * 2),
    "z,t": (Term(C.ExpQuad(2, [1, 2]), ["z", "t"]), k.radial("ExpQuad", np.r_[1, 2], (2, 0))),
    "trend:z": (
        Term(m32(), "t", "trend") * 3 * Term(C.Linear(1, 0.5), "z"),
        k.radial("Matern32", 1.0) * k.linear(0.5, (2,)) * 3,
    ),
    "t:site": (
        ByGroup(Term(m32(), "t"), "site", amplitude={"c": 3, "a": 1, "b": 2}, ls=[1, 2, 3]),
        k.by_group(k.radial("Matern32", 1.0), 1, np.r_[1, 2, 3], np.r_[1, 2, 3]),
    ),
    "site": (2 * ByGroup(C.Constant(1.0), "site"), k.by_group(k.constant(2.0), 1)),
    "outputs": (
        Term(Term(m32(), "t") * Term(C.Coregion(1, B=B), "site"), name="outputs"),
        k.radial("Matern32", 1.0) * k.coregion(1, 1, 1),
    ),
    "z": (pmgp.cov.Matern(1, 0.8, 2.0, active_dims="z"), k.radial("Matern", 2.0, (2,), nu=0.8)),
    "t+z": (
        (Term(m32(), "t") + Term(m32(), "z")) ** 1.5,
        (k.radial("Matern32", 1.0) + k.radial("Matern32", 1.0, (2,))) ** 1.5,
    ),
    "regimes": (
        Term(ChangePoint(m32(0.3), 4 * m32(3.0), 2.5, 0.2), "t", "regimes"),
        change(k.radial("Matern32", 0.3), k.radial("Matern32", 3.0) * 4, 2.5, 0.2),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_named_model_is_the_positional_one_and_is_found_by_name_in_a_file(name, tmp_path):
    named, positional = MODELS[name]
    post, whole = fit(named + 1.0), positional + k.constant(1.0)
    assert post.terms == [name, "Constant"]
    assert post.solver == pmgp.ConjugateGP(cov_func=whole.pymc).condition(X, X[:, 0], 0.3).solver
    oracle = Oracle(whole, X, FRAME["y"], SIGMA)
    np.testing.assert_allclose(post.log_evidence(), oracle.log_evidence(), atol=1e-9)
    post.save(tmp_path / "post.pkl")
    loaded, (mean, covariance) = pmgp.load(tmp_path / "post.pkl"), oracle.predict(X[:5], positional)
    for part in (post.component(named), loaded.component(name), loaded.component(named)):
        found = part.predict(FRAME[:5])
        np.testing.assert_allclose(found["mean"], mean, atol=1e-9)
        np.testing.assert_allclose(found["sd"] ** 2, np.diag(covariance), atol=1e-9)


@settings(max_examples=5)
@given(st.permutations(list(FRAME)))
def test_the_order_of_the_columns_changes_nothing(order):
    kernel = MODELS["t:site"][0] + MODELS["z,t"][0]
    found, expected = (fit(kernel, each).predict(FRAME[:3]) for each in (FRAME[order], FRAME))
    xr.testing.assert_allclose(found, expected)


def test_a_part_needs_only_its_own_columns():
    term = Term(C.Matern52(1, 1.0), "z")
    post = fit(Term(m32(), "t") + 2 * term + MODELS["site"][0])
    part, z = post.component("z"), FRAME["z"][:4]
    expected = part.predict(FRAME[:4])["mean"].values
    for Xnew in (z, z.tolist(), {"z": z}, FRAME[:4].assign(t=np.nan)):
        np.testing.assert_allclose(part.predict(Xnew)["mean"], expected)
    np.testing.assert_allclose(post.component(2 * term).predict(z)["mean"], expected)
    slope = slopes(lambda x: part.predict(x)["mean"].item(), [1.0])
    np.testing.assert_allclose(part.derivative().predict([1.0])["mean"], slope, rtol=1e-6)
    area = part.integral(0, 1, at={"t": 0, "site": "a"}, dim="z")
    np.testing.assert_allclose(part.integral(0, 1)["mean"], area["mean"])
    for wrong in (part, post):
        with pytest.raises(ValueError, match=r"lacks the column\(s\) \[.*'z'\]:"):
            wrong.predict({"t": [1.0]})


def test_pmgps_own_kernels_take_names_and_keep_their_coefficients():
    kernels = [
        pmgp.cov.Fourier(1, 3.0, 2, active_dims=["t"]),
        pmgp.cov.Features(2, None, 4.0, active_dims=["z", "t"]),
        pmgp.cov.Brownian(1, -1.0, ["z"]),
        pmgp.cov.DampedOscillator(1, 2.0, 0.3, ["z"]),
        pmgp.cov.QuasiPeriodic(1, 2.0, 1.0, 5.0, active_dims=["z"]),
        pmgp.cov.PeriodicSobolev(1, 2, active_dims=["z"]),
        pmgp.cov.PeriodicSobolev(1, 2, n_terms=3, active_dims=["z"]),
        pmgp.cov.from_function(lambda a, b: (a * b).sum(), 1, ["z"]),
    ]
    post = fit(sum(kernels[1:], kernels[0]))
    assert post.terms == ["t", "z,t", "z"]
    assert post.coefficients("z,t")["coefficient"].values.tolist() == ["z", "t"]
    K = sum(each(FRAME).eval(mode="FAST_COMPILE") for each in kernels)
    oracle = Oracle(lambda X: K, X, FRAME["y"], SIGMA)
    np.testing.assert_allclose(post.log_evidence(), oracle.log_evidence())
    assert pmgp.cov.check(kernels[1] + kernels[3], FRAME)


def test_names_reach_pm_data_the_gradient_the_noise_and_conditional():
    coords = {"column": ["z", "other", "t"], "site": ["c", "a", "b"]}
    with pm.Model(coords=coords) as model:
        data = pm.Data("X", X[:, ::-1], dims=("row", "column"))
        location = pm.Normal("location", 3)
        regimes = (Term(m32(ls), "t") for ls in (0.3, 3.0))
        gp = pmgp.ConjugateGP(
            cov_func=ChangePoint(*regimes, location, 0.2, "t"), solver="state_space"
        )
        gp.marginal_likelihood("y", data, FRAME["y"].to_numpy(), SIGMA)
        f = gp.conditional("f", {"t": [1.0, 2.0]})

    def evidence(location):
        kernel = change(k.radial("Matern32", 0.3), k.radial("Matern32", 3.0), location, 0.2)
        return Oracle(kernel, X, FRAME["y"], SIGMA).log_evidence()

    model.free_RVs.remove(f)
    value, gradient = logp_and_gradient(model)(2.2)
    np.testing.assert_allclose([value, gradient], [evidence(2.2), slopes(evidence, 2.2)], rtol=1e-7)
    assert gp.posterior({"location": 2.2}).solver == "state_space" and f.type.shape == (2,)
    noise = ByGroup(C.WhiteNoise(1.0), "site", amplitude={"a": 0.1, "b": 0.2, "c": 0.3})
    oracle = Oracle(k.radial("Matern32", 1.0), X, FRAME["y"], 0.1 * (1 + X[:, 1]))
    np.testing.assert_allclose(
        fit(Term(m32(), "t"), sigma=noise).log_evidence(), oracle.log_evidence()
    )
    assert "state_space" in pmgp.ConjugateGP(cov_func=MODELS["outputs"][0]).explain()


def test_a_change_point_takes_a_date_and_may_be_a_step(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2020-02-27", periods=6), "y": [0, 0, 0, 5, 5, 5]})
    step = ChangePoint(C.Constant(0.0), C.Constant(1e6), "2020-02-29", 0, "day", shift=0.5)
    fit(step, frame, time_unit="D").save(tmp_path / "post.pkl")
    post = pmgp.load(tmp_path / "post.pkl").component(step)
    np.testing.assert_allclose(post.predict(frame)["mean"], frame["y"], atol=1e-6)


@pytest.mark.parametrize("labels", [["c", "a", "b"], [30, 10, 20]])
def test_each_group_gets_the_mean_with_its_label(labels, tmp_path):
    frame = FRAME.assign(site=np.sort(labels)[X[:, 1].astype(int)])
    values, first, curve = np.array([3.0, -1.0, 2.0]), labels[0], Term(m32(), "t")
    with pm.Model(coords={"site": labels}) as model:
        mean = pmgp.GroupMeans(pm.Normal("mu", dims="site"), "site")
        gp = pmgp.ConjugateGP(mean_func=mean, cov_func=curve)
        gp.marginal_likelihood("y", frame, frame["y"], SIGMA)
    own = frame["site"].map(dict(zip(labels, values, strict=True))).to_numpy()
    oracle = Oracle(k.radial("Matern32", 1.0), X, frame["y"] - own, SIGMA)
    np.testing.assert_allclose(logp_and_gradient(model)(values)[0], oracle.log_evidence())
    by_series = fit(curve, frame, mean_func=pmgp.GroupMeans(pd.Series(values, labels), "site"))
    gp.posterior({"mu": values}).save(tmp_path / "post.pkl")
    for post in (by_series, pmgp.load(tmp_path / "post.pkl")):
        shared = oracle.predict(X[:3])[0]
        np.testing.assert_allclose(post.predict(frame[:3])["mean"], shared + own[:3])
        np.testing.assert_allclose(post.population().predict(X[:3, 0])["mean"], shared)
        np.testing.assert_allclose(post.new_group(mean=-7).predict(X[:3, 0])["mean"], shared - 7)
        assert post.component("site").predict([first])["mean"].item() == 3
        assert post.difference(first, labels[1]).predict([0.0])["mean"].item() == pytest.approx(4)
        with pytest.raises(ValueError, match="is not a group"):
            post.predict({"t": [0], "site": [first * 2]})
        with pytest.raises(ValueError, match=r"new_group\(mean="):
            post.new_group().predict([0.0])
    assert pmgp.load(tmp_path / "post.pkl").component(gp).terms == ["t", "site"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Term(C.Matern32(3, 1.0), "t"), "input_dim counts only its own columns: pass 1"),
        (lambda: Term(m32(), ["t", "t"]), "distinct"),
        (lambda: Term(m32()), "neither columns nor a name"),
        (lambda: fit(Term(m32(), "time")), r"'time', but X has the columns \['note', 't'"),
        (lambda: fit(Term(m32(), "t") + m32()), "Matern32 does not"),
        (lambda: fit(ByGroup(m32(), "site")), "Matern32 does not"),
        (lambda: fit(Term(Term(m32(), "t"), "t")), "outer Term's columns"),
        (lambda: fit(pmgp.cov.InducingPoints(Term(m32(), "t"), [0, 1])), "Put the Term outside"),
        (lambda: fit(Term(m32(), "gaps")), "'gaps' of X has NaN"),
        (lambda: fit(Term(m32(), "t")).component("z"), r"No term is called 'z'.*\['t'\]"),
        (
            lambda: fit(Term(m32(), "t"), mean_func=pmgp.GroupMeans({"a": 1}, "site")),
            "X has the gr",
        ),
        (lambda: ChangePoint(m32(), m32(), 0, -1), "width must be finite and at least 0"),
        (lambda: ChangePoint(m32(), m32(), 0, 1, dim=1), "dim is 1"),
        (lambda: ChangePoint(m32(), m32(), "soon", 1), "location is 'soon'"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
