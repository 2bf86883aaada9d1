"""PyMC's samplers and optimisers on a real model, and the data that their draws come with."""

import pickle

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from tests.oracle import QUICK, Kernels, Oracle

RNG = np.random.default_rng(3)
X = RNG.uniform(0, 10, (40, 1))
Y = np.sin(X[:, 0]) + 0.3 * RNG.standard_normal(40)
XNEW = np.array([[2.0], [5.5], [11.0]])
QUIET = {"progressbar": False, "random_seed": 1}
pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")


def build():
    with pm.Model() as model:
        ell, sigma = pm.LogNormal("ell", 0.5, 0.5), pm.LogNormal("sigma", -1, 0.5)
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=ell))
        inputs, values = pm.Data("X", X, dims=("row", "column")), pm.Data("values", Y, dims="row")
        gp.marginal_likelihood("y", inputs, values, sigma, dims="row")
    return model, gp


@pytest.fixture(scope="module")
def exact():
    """The posterior of the two logarithms and of f, by quadrature on the NumPy oracle."""
    logs = np.stack(np.meshgrid(np.linspace(-1, 2.2, 40), np.linspace(-2, -0.3, 40)), -1).reshape(
        -1, 2
    )
    oracles = [
        Oracle(Kernels().radial("Matern32", ell), X, Y, sigma) for ell, sigma in np.exp(logs)
    ]
    density = np.array([each.log_evidence() for each in oracles]) - 2 * (
        (logs - [0.5, -1]) ** 2
    ).sum(1)
    weights = np.exp(density - density.max()) / np.exp(density - density.max()).sum()
    f = weights @ [each.predict(XNEW)[0] for each in oracles]
    return weights @ logs, np.sqrt(weights @ logs**2 - (weights @ logs) ** 2), f


@pytest.fixture(scope="module")
def trace():
    return pm.sample(400, tune=300, chains=2, model=build()[0], **QUIET)


def check(idata, gp, exact, slack=0.25):
    logs = np.log(idata.posterior.to_dataset()[["ell", "sigma"]]).to_dataarray()
    assert np.all(np.abs(logs.mean(("chain", "draw")) - exact[0]) < slack * exact[1])
    assert_allclose(logs.std(("chain", "draw")), exact[1], rtol=slack)
    assert_allclose(gp.posterior(idata).predict(XNEW)["mean"], exact[2], atol=0.12 * slack)


def test_nutpie_finds_the_exact_posterior(trace, exact):
    check(trace, build()[1], exact)


def test_pymcs_nuts_does_too_in_spawned_processes(exact):
    model, gp = build()
    options = {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "spawn"}
    check(pm.sample(400, tune=300, chains=2, model=model, **options, **QUIET), gp, exact)


def test_advi_comes_close(exact):
    model, gp = build()
    approximation = pm.fit(6000, model=model, obj_optimizer=pm.adam(learning_rate=0.01), **QUIET)
    check(approximation.sample(300, random_seed=1), gp, exact, slack=0.6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_map_point_gives_a_fixed_posterior():
    model, gp = build()
    point = pm.find_MAP(model=model, progressbar=False)
    oracle = Oracle(Kernels().radial("Matern32", point["ell"]), X, Y, point["sigma"])
    assert 0.2 < point["sigma"] < 0.4
    assert gp.posterior(point).log_evidence() == pytest.approx(oracle.log_evidence())
    transformed = {name: point[name] for name in ("ell_log__", "sigma_log__")}
    assert_allclose(gp.predict(XNEW, transformed)[0], oracle.predict(XNEW)[0])
    assert gp.posterior(point).band(XNEW).attrs["kind"] == "fixed"


def test_predictive_sampling_agrees_with_the_closed_form(trace):
    model, gp = build()
    with model:
        gp.conditional("f", pm.Data("Xnew", XNEW[:1]))
        pm.set_data({"Xnew": XNEW})
        sampled = pmgp.sample_posterior_predictive(
            trace, var_names=["f", "y"], fresh=True, **QUIET
        ).posterior_predictive
        prior = pm.sample_prior_predictive(500, random_seed=1, compile_kwargs={"mode": QUICK})
    assert pmgp.compare_bands(gp.posterior(trace), sampled["f"], XNEW).verdict != "differ"
    assert_allclose(
        sampled["f"].std(("chain", "draw")), gp.posterior(trace).predict(XNEW)["sd"], rtol=0.1
    )
    # As in PyMC, replicates of y draw f from its prior again.
    for y in (sampled["y"], prior.prior_predictive["y"]):
        assert y.dims == ("chain", "draw", "row")
        assert y.var() == pytest.approx(1.15, rel=0.15)


def test_the_log_likelihood_is_the_evidence(trace):
    model, gp = build()
    few = trace.isel(draw=slice(5))
    found = pm.compute_log_likelihood(
        few, model=model, progressbar=False, compile_kwargs={"mode": QUICK}
    )
    assert_allclose(found.log_likelihood["y"], gp.posterior(few).log_evidence())


def test_draws_keep_their_data_through_set_data_and_a_file(trace, tmp_path):
    model, gp = build()
    few = trace.isel(draw=slice(10))
    before = gp.posterior(few).band(XNEW)
    pm.set_data({"X": XNEW, "values": np.zeros(3)}, model)
    few.to_netcdf(tmp_path / "trace.nc")
    for source in (few, few.posterior, az.from_netcdf(tmp_path / "trace.nc")):
        xr.testing.assert_identical(gp.posterior(source).band(XNEW), before)
    with pytest.raises(ValueError, match="has been set since the model was built"):
        gp.posterior(few.posterior.to_dataset())


def test_draws_without_data_take_a_copy_and_y_may_be_among_the_constants(trace):
    model, gp = build()
    draws = trace.posterior.to_dataset().isel(draw=slice(3))
    post = gp.posterior(draws)
    before = post.predict(XNEW)["mean"]
    tree = xr.DataTree.from_dict(
        {"posterior": draws, "constant_data": xr.Dataset({"values": ("row", 2 * Y)})}
    )
    assert_allclose(gp.posterior(tree).predict(XNEW)["mean"], 2 * before)
    pm.set_data({"values": 0 * Y}, model)
    assert_allclose(pickle.loads(cloudpickle.dumps(post)).predict(XNEW)["mean"], before)


def test_a_trace_whose_data_predictive_sampling_overwrote_is_still_read_rightly(trace):
    model, gp = build()
    few = trace.isel(draw=slice(10)).copy(deep=True)
    before = gp.posterior(few).band(XNEW)
    with model:
        pm.set_data({"X": XNEW, "values": np.zeros(3)})
        few.update(pmgp.sample_posterior_predictive(few, **QUIET))
    assert few.observed_data["y"].size == 3
    xr.testing.assert_identical(gp.posterior(few).band(XNEW), before)
    few.sample_stats["logp"] += 1
    with pytest.raises(ValueError, match="cannot be established"):
        gp.posterior(few)


def test_cloned_models_work_and_their_traces_are_read_by_name():
    model, gp = build()
    fixed = pm.do(model, {"ell": 2.0})
    frozen = pm.model.transform.optimization.freeze_dims_and_data(fixed)
    oracle = Oracle(Kernels().radial("Matern32", 2.0), X, Y, np.exp(-1))
    for clone in (fixed, frozen):
        density = clone.compile_fn(clone.observedlogp, inputs=clone.value_vars, mode=QUICK)
        assert density({"sigma_log__": -1.0}) == pytest.approx(oracle.log_evidence())
    trace = pm.to_inference_data(prior={"sigma": np.full(2, np.exp(-1))}, model=fixed)
    assert_allclose(gp.posterior(trace.prior).log_evidence(), oracle.log_evidence())


def test_a_source_that_lacks_a_variable_says_which():
    gp = build()[1]
    with pytest.raises(ValueError, match="depends on ell, sigma"):
        gp.posterior()
    with pytest.raises(ValueError, match="depends on sigma"):
        gp.posterior({"ell": 1.0})
    with pytest.raises(ValueError, match="holds ell with shape"):
        gp.posterior({"ell": [1.0, 2.0], "sigma": 1.0})


def test_two_gps_share_hyperparameters_beside_other_variables():
    with pm.Model() as model:
        ell = pm.LogNormal("ell")
        gps = [pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=ell)) for _ in range(2)]
        gps[0].marginal_likelihood("first", X[:20], Y[:20], 0.3)
        gps[1].marginal_likelihood("second", X[20:], Y[20:], 0.3)
        pm.Poisson("count", ell, observed=2)
    oracles = [
        Oracle(Kernels().radial("Matern32", 1.0), X[r], Y[r], 0.3)
        for r in (slice(20), slice(20, 40))
    ]
    density = model.compile_fn(model.observedlogp, mode=QUICK)({"ell_log__": 0.0})
    assert density == pytest.approx(sum(each.log_evidence() for each in oracles) - 1 - np.log(2))
    for gp, oracle in zip(gps, oracles, strict=True):
        assert_allclose(gp.posterior({"ell": 1.0}).predict(XNEW)["mean"], oracle.predict(XNEW)[0])
