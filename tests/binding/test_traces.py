"""A trace must belong to its model: right ones are never refused, and wrong ones are."""

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.link.basic import JITLinker
from pytensor.link.c.basic import CLinker

import pmgp
from tests.oracle import Kernels, Oracle, logp_and_gradient

C, K = pm.gp.cov, Kernels()
RNG = np.random.default_rng(11)
X, XNEW = RNG.uniform(0, 6, (12, 1)), np.array([[0.8], [7.0]])
Y = np.sin(X[:, 0]) + 0.2 * RNG.normal(size=12)
ORDER = RNG.permutation(12)
TINY = {"draws": 6, "tune": 8, "chains": 1, "random_seed": 1, "progressbar": False}
TINY["compute_convergence_checks"] = False
WAY_OUT = r'data="current"'


def build(X=X, y=Y, data=False, kernel=C.Matern32, scale=0.5, **options):
    with pm.Model() as model:
        ell = pm.Deterministic("ell", pt.exp(pm.Normal("log_ell", 0, scale)))
        sigma = pm.LogNormal("sigma", -1.5, 0.3)
        gp = pmgp.ConjugateGP(cov_func=kernel(1, ls=ell))
        X, y = (pm.Data("X", X), pm.Data("values", y)) if data else (X, y)
        gp.marginal_likelihood("y", X, y, sigma, **options)
    return model, gp


def sample(model, **options):
    """PyMC's own NUTS, on a log density that is not compiled."""
    with model:
        if "step" not in options:
            options["step"] = pm.NUTS(max_treedepth=2, early_max_treedepth=2)
        return pm.sample(**TINY | options)


def assert_right(post, idata, X=X, y=Y, rtol=1e-7, **fixed):
    found = post.predict(XNEW, per_draw=True)
    for draw in (0, -1):
        values = {k: v.values[0, draw].astype(float) for k, v in idata.posterior.items()} | fixed
        ell = values["ell"] if "ell" in values else np.exp(values["log_ell"])
        oracle = Oracle(K.radial("Matern32", ell), X, values.get("y", y), values["sigma"])
        mean, covariance = oracle.predict(XNEW)
        assert_allclose(found["mean"][0, draw], mean, rtol=rtol)
        assert_allclose(found["sd"][0, draw] ** 2, np.diag(covariance), rtol=rtol)


@pytest.fixture(scope="module", params=["pymc", "nutpie", "numpyro"])
def idata(request):
    model = build()[0]
    if request.param == "pymc":
        return sample(model)
    if request.param == "numpyro":
        pytest.importorskip("numpyro")
    return pm.sample(**TINY, model=model, nuts_sampler=request.param)


@pytest.fixture(scope="module")
def with_data():
    return sample(build(data=True)[0])


def single(idata):
    return idata.map_over_datasets(
        lambda group: group.map(lambda v: v.astype("float32") if v.dtype == float else v)
    )


def test_a_right_trace_serves_in_every_form(idata, tmp_path):
    gp = build()[1]
    idata.to_netcdf(tmp_path / "trace.nc")
    renumbered = idata.copy()
    renumbered["posterior"] = idata.posterior.dataset.isel(draw=[3, 5]).assign_coords(draw=[0, 1])
    for source in (
        idata,
        az.from_netcdf(tmp_path / "trace.nc"),
        idata.isel(draw=slice(None, None, -2), missing_dims="ignore"),
        renumbered,
    ):
        assert_right(gp.posterior(source), source)
    assert_right(gp.posterior(idata.posterior), idata)
    assert_right(gp.posterior(az.extract(idata)), idata)
    assert_right(gp.posterior(single(idata)), idata, rtol=1e-5)


@pytest.mark.parametrize(
    "other",
    [{"y": -Y + 1}, {"X": X[ORDER]}, {"X": 2 * X}, {"kernel": C.Matern12}, {"scale": 2.0}],
    ids=["y", "order", "units", "kernel", "prior"],
)
def test_a_trace_of_another_model_is_refused_with_the_way_out(idata, other):
    gp = build(**other)[1]
    for source in (idata, single(idata), idata.isel(draw=[1, 4], missing_dims="ignore")):
        with pytest.raises(ValueError, match=WAY_OUT):
            gp.posterior(source)
    if other.keys() <= {"X", "y"}:
        assert_right(gp.posterior(idata, data="current"), idata, **other)


def test_a_model_may_gain_variables_after_sampling(idata):
    model, gp = build()
    wrong_model, wrong = build(X=2 * X)
    for each, own in ((model, gp), (wrong_model, wrong)):
        with each:
            pm.Deterministic("top", own.conditional("f", XNEW).max())
    assert_right(gp.posterior(idata), idata)
    with pytest.raises(ValueError, match=WAY_OUT):
        wrong.posterior(idata)
    with model:
        pm.Normal("later", model["f"])
        pm.Potential("penalty", -model["sigma"])
    assert_right(gp.posterior(idata), idata)


def test_the_check_compiles_nothing(monkeypatch):
    rows, compiled = np.column_stack([X, np.arange(12) % 2]), []

    def built(ls):
        with pm.Model() as model:
            kappa = pm.Truncated("kappa", pm.Weibull.dist(2, 2), upper=5, shape=2)
            outputs = C.Coregion(2, W=np.ones((2, 1)), kappa=kappa, active_dims=[1])
            gp = pmgp.ConjugateGP(cov_func=outputs * C.Matern32(2, ls=ls, active_dims=[0]))
            gp.marginal_likelihood("y", rows, Y, 0.2)
        return model, gp

    idata = sample(built(1.0)[0])
    for linker in (JITLinker, CLinker):
        monkeypatch.setattr(linker, "make_thunk", lambda *_, **__: compiled.append(1) or 1 / 0)
    with pytensor.config.change_flags(mode="NUMBA", cxx="g++"):
        assert built(1.0)[1].posterior(idata).predict(rows)["sd"].max() < 0.2
        with pytest.raises(ValueError, match="does not belong"):
            built(3.0)[1].posterior(idata)
    assert not compiled


@pytest.mark.parametrize("fixed", [{"ell": 3.0}, {"log_ell": 1.0}, {"sigma": 0.7}])
def test_do_is_honoured(fixed):
    model, gp = build()
    idata = sample(pm.do(model, fixed))
    values = {"ell": np.e} if "log_ell" in fixed else fixed
    assert_right(gp.posterior(idata), idata, **values)


def test_observe_is_honoured():
    model, gp = build()
    idata = sample(pm.observe(model, {"sigma": 0.7}))
    assert_right(gp.posterior(idata), idata, sigma=0.7)
    idata = sample(pm.observe(model, {"y": Y**2}))
    assert_right(gp.posterior(idata), idata, y=Y**2)
    with pytest.raises(ValueError, match=WAY_OUT):
        build()[1].posterior(idata)


def test_a_free_y_takes_its_draws_or_what_it_was_set_to():
    model, gp = build(y=np.zeros(12), is_observed=False)
    idata = sample(model)
    assert_right(gp.posterior(idata), idata)
    for fix in (pm.observe, pm.do):
        fixed = sample(fix(model, {"y": Y}))
        assert_right(gp.posterior(fixed), fixed)
    with pytest.raises(ValueError, match="y is a free variable"):
        gp.posterior(idata.posterior.to_dataset().drop_vars("y"))


@pytest.mark.parametrize("other", [pm.Metropolis, pm.Slice, pm.NUTS])
def test_a_compound_step_is_not_refused(other):
    model, gp = build()
    with model:
        steps = [pm.NUTS([model["log_ell"]], max_treedepth=2), other([model["sigma"]])]
    idata = sample(model, step=steps)
    assert_right(gp.posterior(idata), idata)


def test_a_trace_of_some_variables_serves_if_they_suffice():
    model, gp = build()
    idata = sample(model, var_names=["ell", "sigma"])
    assert_right(gp.posterior(idata), idata)
    with pytest.raises(ValueError, match="depends on sigma, but source has no value"):
        gp.posterior(idata.posterior.to_dataset()[["ell"]])


def test_draws_keep_their_data_unless_the_current_ones_are_asked_for(with_data):
    model, gp = build(data=True)
    pm.set_data({"X": X[:5] + 1, "values": Y[:5]}, model)
    assert_right(gp.posterior(with_data), with_data)
    assert_right(gp.posterior(with_data, data="current"), with_data, X[:5] + 1, Y[:5])
    assert_right(build(X[ORDER], Y[ORDER], data=True)[1].posterior(with_data), with_data)
    with pytest.raises(ValueError, match="data is 'new'"):
        gp.posterior(with_data, data="new")


def test_predictive_sampling_that_overwrites_the_record_is_seen_through(with_data):
    (model, gp), idata = build(data=True), with_data.copy(deep=True)
    with model:
        pm.set_data({"X": X + 3, "values": np.zeros(12)})
        new = pmgp.sample_posterior_predictive(idata, fresh=True, progressbar=False)
        idata.update(new)
    assert_right(gp.posterior(idata), idata)


def test_a_recorded_y_is_never_paired_with_rows_in_another_order():
    def built(rows):
        with pm.Model() as model:
            gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=pm.LogNormal("ell")))
            gp.marginal_likelihood("y", X[rows], pm.Data("values", Y[rows]), 0.2)
        return model, gp

    idata = sample(built(slice(None))[0])
    for source in (idata, idata.drop_nodes("sample_stats")):
        with pytest.raises(ValueError, match=WAY_OUT):
            built(ORDER)[1].posterior(source)


@pytest.mark.parametrize(
    ("dims", "fixed"),
    [({"X", "y"}, ()), ({"y", "sd"}, ()), ({"y"}, {"sd"}), ({"X", "y", "sd"}, ()), ((), ())],
)
def test_recorded_rows_are_paired_rightly_or_refused(dims, fixed):
    columns = {"X": X[:, 0], "y": Y, "sd": 0.1 + X[:, 0] / 9}

    def built(rows):
        with pm.Model(coords={"row": np.array(list("abcdefghijkl"))[rows]}) as model:
            data = [
                values[rows]
                if name in fixed
                else pm.Data(f"{name}_data", values[rows], dims="row" if name in dims else None)
                for name, values in columns.items()
            ]
            gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=pm.LogNormal("ell")))
            gp.marginal_likelihood("y", *data, dims="row" if "y" in dims else None)
        return model, gp

    model, gp = built(slice(None))
    idata = sample(model, step=pm.Slice(model=model))
    shuffled = idata.isel(row=ORDER, missing_dims="ignore")
    for own, source in ((built(ORDER)[1], idata), (gp, shuffled)):
        try:
            assert_right(own.posterior(source), idata, sigma=columns["sd"])
        except ValueError as error:
            assert "rows cannot be paired" in str(error) and len(dims) not in (0, 3)


def test_rows_that_were_reordered_on_purpose_are_not_refused():
    model, gp = build(data=True)
    for data in ({"X": X[ORDER], "values": Y}, {"X": X, "values": Y[ORDER]}):
        pm.set_data(data, model)
        idata = sample(model, step=pm.Slice(model=model))
        assert_right(gp.posterior(idata), idata, *data.values())


@pytest.mark.parametrize(
    "term",
    [
        lambda mu: pm.Censored("more", pm.Normal.dist(mu), 0, None, observed=[0, 1.0]),
        lambda mu: pm.Poisson("more", pt.exp(mu), observed=pm.Data("counts", [0, 1])),
        lambda mu: pm.Uniform("more", mu, 1 + pt.exp(mu)),
        lambda mu: pm.Potential("more", -(mu**2)),
    ],
    ids=["censored", "observed data", "random bounds", "potential"],
)
def test_the_check_reads_the_rest_of_the_model(term):
    (model, gp), (other, wrong) = build(), build(X=2 * X)
    for each in (model, other):
        with each:
            term(each["log_ell"])
    idata = sample(model)
    assert_right(gp.posterior(idata), idata)
    with pytest.raises(ValueError, match=WAY_OUT):
        wrong.posterior(idata)


@pytest.mark.parametrize("hide", [np.ma.masked_invalid, np.asarray])
def test_nan_that_is_set_later_is_missing_as_from_the_start(hide):
    (model, gp), gaps = build(data=True), np.where(np.arange(12) == 3, np.nan, Y)
    pm.set_data({"values": hide(gaps)}, model)
    oracle = Oracle(K.radial("Matern32", 1.0), np.delete(X, 3, 0), np.delete(Y, 3), 0.2)
    with pytest.warns(pmgp.MissingDataWarning, match="1 of the 12"):
        assert logp_and_gradient(model)(0, np.log(0.2))[0] == pytest.approx(oracle.log_evidence())
    with pytest.warns(pmgp.MissingDataWarning, match="1 of the 12"):
        post = gp.posterior({"log_ell": 0.0, "sigma": 0.2})
    assert_allclose(post.predict(XNEW)["mean"], oracle.predict(XNEW)[0])
    with pytest.warns(pmgp.MissingDataWarning):
        idata = sample(model)
        assert_right(gp.posterior(idata), idata, np.delete(X, 3, 0), np.delete(Y, 3))
    pm.set_data({"X": hide(gaps[:, None]), "values": Y}, model)
    for ask in (model.logp, lambda: gp.posterior({"log_ell": 0.0, "sigma": 0.2})):
        with pytest.raises(ValueError, match="X has NaN or a missing value in row 3"):
            ask()


def test_nutpie_hides_neither_swapped_data_nor_an_exception():
    armed = []

    class Faulty:
        def __call__(self, rows):
            if armed and armed.pop():
                raise OSError("the table of features is gone")
            return np.column_stack([np.interp(rows[:, 0], [0, 6], [0, 1])])

    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=pmgp.cov.Features(1, Faulty(), 1.0))
        gp.marginal_likelihood("y", pm.Data("X", X), Y, pm.HalfNormal("sigma"))
    compiled = nutpie.compile_pymc_model(model)
    options = {"tune": 3, "chains": 1, "maxdepth": 2, "seed": 1, "progress_bar": False}
    assert gp.posterior(nutpie.sample(compiled, draws=5, **options)).data.size == 12
    # This trace records no data, so only its log density can tell.
    with pytest.raises(ValueError, match=WAY_OUT):
        gp.posterior(nutpie.sample(compiled.with_data(X=6 - X), draws=5, **options))
    # Tuning is over before the first fault.
    armed += [True, False, False] * 10 + [False] * 150
    with pytest.warns(RuntimeWarning, match="OSError: the table of features is gone"):
        idata = nutpie.sample(compiled, draws=200, **options)
    armed.clear()
    with pytest.raises(ValueError, match=r"raised an exception.*the table of features is gone"):
        gp.posterior(idata)


def test_noise_at_new_points_may_be_a_tensor_of_the_trace_or_values_by_draw():
    with pm.Model():
        noise = pm.gp.Latent(cov_func=C.Matern32(1, 4.0))
        gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, 1.0))
        gp.marginal_likelihood("y", X, Y, pt.exp(noise.prior("v", X, reparameterize=False)))
        v_new = noise.conditional("v_new", XNEW)
    V, new = RNG.normal(-1, 0.3, (2, 3, 12)), RNG.normal(-1, 0.3, (2, 3, 2))
    each = [Oracle(K.radial("Matern32", 1.0), X, Y, np.exp(v)).predict(XNEW) for v in V[1]]
    expected = np.array([np.diag(covariance) for _, covariance in each]) + np.exp(2 * new[1])
    together = az.from_dict({"posterior": {"v": V, "v_new": new}})
    apart = az.from_dict({"posterior": {"v": V}, "posterior_predictive": {"v_new": new}})
    labelled = np.exp(together.posterior["v_new"])
    for source, sigma_new in (
        (together, pt.exp(v_new)),
        (apart, pt.exp(v_new)),
        (together, np.exp(new)),
        (together, labelled.isel(draw=[2, 0, 1]).transpose(..., "chain")),
        (together, labelled.stack(sample=("chain", "draw"))),
    ):
        found = gp.posterior(source).predict(XNEW, True, per_draw=True, sigma_new=sigma_new)
        assert_allclose(found["sd"][1] ** 2, expected)
    post = gp.posterior(az.from_dict({"posterior": {"v": V}}))
    with pytest.raises(ValueError, match="sigma_new depends on v_new"):
        post.predict(XNEW, noise=True, sigma_new=pt.exp(v_new))
    with pytest.raises(ValueError, match="other values of draw"):
        post.predict(XNEW, noise=True, sigma_new=labelled.assign_coords(draw=[4, 5, 6]))


def test_a_trace_of_the_mirror_image_of_y_is_refused():
    x = np.linspace(0, 9, 17)
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.LogNormal("ls")))
        gp.marginal_likelihood("y", x, pm.Data("values", np.cos(1.23 * x)), 0.1)
    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": 10, "tune": 10, "chains": 1, "seed": 1, "progress_bar": False}
    own = gp.posterior(nutpie.sample(compiled, **options))
    assert own.predict([0.0])["mean"].item() == pytest.approx(1, abs=0.1)
    mirrored = nutpie.sample(compiled.with_data(values=-np.cos(1.23 * x)), **options)
    with pytest.raises(ValueError, match="other values of it"):
        gp.posterior(mirrored)
