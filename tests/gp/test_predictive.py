"""Predictive draws against the dense conditional, for every class, and PyMC's other tools."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from pmgp.graphs.interpreter import interpret
from tests.oracle import QUICK, Kernels, assert_draws_follow

C, RNG, COUNT = pm.gp.cov, np.random.default_rng(0), 400
T, NEW, SD = np.linspace(0, 6, 9), np.array([0.4, 2.25, 5.0, 7.5]), 0.3
Y, KERNEL = 2 + np.sin(T) + SD * RNG.normal(size=9), Kernels().radial("Matern32", 1.5)
KINDS = "conjugate", "laplace", "prior", "centred", "observe"
QUIET = {"progressbar": False, "random_seed": 1, "compile_kwargs": {"mode": QUICK}}


def exact(new, noise=SD**2):
    K, cross = KERNEL(T[:, None]) + SD**2 * np.eye(9), KERNEL(new[:, None], T[:, None])
    covariance = KERNEL(new[:, None]) - cross @ np.linalg.solve(K, cross.T)
    return 2 + cross @ np.linalg.solve(K, Y - 2), covariance + noise * np.eye(len(new))


def build(kind, t=T):
    with pm.Model(coords={"row": range(len(t))}) as model:
        X, y = pm.Data("t", t, dims="row"), pm.Data("values", np.resize(Y, len(t)), dims="row")
        sd, mean = pm.HalfNormal("sd"), pm.gp.mean.Constant(pm.Data("level", 2.0))
        own = {"cov_func": C.Matern32(1, pm.LogNormal("ell")), "mean_func": mean}
        if kind == "conjugate":
            y = pmgp.ConjugateGP(**own).marginal_likelihood("y", X, y, sd, dims="row")
        elif kind in ("laplace", "observe"):
            gp = (pmgp.LaplaceGP if kind == "laplace" else pmgp.LatentGP)(**own)
            y = gp.observe("y", X, y, lambda f: pm.Normal.dist(f, sd), dims="row")
        else:
            f = pmgp.LatentGP(**own).prior("f", X, reparameterize=kind == "prior", dims="row")
            y = pm.Normal("y", pm.Deterministic("twice", 2 * f) / 2, sd, observed=y, dims="row")
        pm.Deterministic("less", y - 1, dims="row")
    return model


def trace_of(kind):
    """Return exact draws, laid out as pm.sample would."""
    f = np.random.default_rng(1).multivariate_normal(*exact(T, 0), (2, COUNT // 2))
    draws = {"ell": (("chain", "draw"), np.full(f.shape[:2], 1.5))}
    draws["sd"] = ("chain", "draw"), np.full(f.shape[:2], SD)
    by_row = {"observe": {"y_f": f}, "centred": {"f": f}, "prior": {"f": f}}.get(kind, {})
    if kind == "prior":
        model = build(kind)
        colour = pytensor.function([model["ell"], model["f_rotated_"]], model["f"], mode=QUICK)
        root = np.transpose([colour(1.5, z) - 2 for z in np.eye(9)])
        by_row["f_rotated_"] = np.linalg.solve(root, (f - 2)[..., None])[..., 0]
    by_row |= {"twice": 2 * f} if "f" in by_row else {}
    draws |= {name: (("chain", "draw", "row"), values) for name, values in by_row.items()}
    coords = {"chain": [0, 1], "draw": range(COUNT // 2), "row": range(9)}
    return xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset(draws, coords),
            "constant_data": xr.Dataset({"t": ("row", T), "level": 2.0}, {"row": range(9)}),
            "observed_data": xr.Dataset({"y": ("row", Y)}, {"row": range(9)}),
        }
    )


def flat(array):
    return array.values.reshape(COUNT, -1)


@pytest.mark.parametrize("kind", KINDS)
def test_replicates_and_forecasts_are_given_the_fitted_data(kind, tmp_path):
    trace_of(kind).to_netcdf(tmp_path / "trace.nc")
    idata, model = xr.load_datatree(tmp_path / "trace.nc"), build(kind)
    with model, warnings.catch_warnings(action="error", category=UserWarning):
        pmgp.sample_posterior_predictive(idata, extend_inferencedata=True, **QUIET)
        assert_draws_follow(flat(idata.posterior_predictive["y"]), *exact(T))
        pm.set_data({"t": NEW, "values": np.zeros(4)}, coords={"row": list("abcd")})
        pmgp.sample_posterior_predictive(
            idata, predictions=True, extend_inferencedata=True, **QUIET
        )
    assert_draws_follow(flat(idata.predictions["y"]), *exact(NEW))
    assert_allclose(idata.predictions["less"], idata.predictions["y"] - 1)
    assert list(idata.predictions["row"].values) == list("abcd")
    assert_allclose(idata.constant_data["t"], T)
    assert_allclose(idata.observed_data["y"], Y)


@pytest.mark.filterwarnings("ignore:(Detected variables likely|The following trace var)")
@pytest.mark.parametrize("kind", KINDS)
def test_pymcs_own_call_never_ignores_the_data(kind):
    idata, model = trace_of(kind), build(kind)
    if kind not in ("conjugate", "laplace"):
        own = pm.sample_posterior_predictive(idata, model, **QUIET)
        assert_draws_follow(flat(own.posterior_predictive["y"]), *exact(T))
        pm.set_data({"t": T + 1}, model)
    for each in (model, build(kind, T + 1), pm.do(build(kind), {"t": T + 1})):
        with pytest.raises(ValueError, match=r"Call pmgp\.sample_posterior_predictive"):
            pm.sample_posterior_predictive(idata, each, predictions=True, **QUIET)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fresh_f_comes_from_the_prior(kind):
    new = pmgp.sample_posterior_predictive(trace_of(kind), build(kind), fresh=True, **QUIET)
    prior = KERNEL(T[:, None]) + SD**2 * np.eye(9)
    assert_draws_follow(flat(new.posterior_predictive["y"]), np.full(9, 2.0), prior)


@pytest.mark.filterwarnings("ignore:Detected variables likely created by GP")
@pytest.mark.parametrize("kind", KINDS)
def test_interventions_reach_the_inputs_the_mean_and_the_noise_but_not_the_kernel(kind):
    idata, moved = trace_of(kind), T + 0.3
    model = pm.do(build(kind), {"t": moved, "level": 5.0, "sd": 1.0})
    new = pmgp.sample_posterior_predictive(idata, model, predictions=True, **QUIET)
    mean, covariance = exact(moved, 1.0)
    assert_draws_follow(flat(new.predictions["y"]), mean + 3, covariance)
    with pytest.raises(ValueError, match="ell is no longer as it was fitted"):
        pmgp.sample_posterior_predictive(idata, pm.do(build(kind), {"ell": 9.0}), **QUIET)


def test_one_gps_forecast_may_set_the_noise_of_another():
    with pm.Model() as model:
        t = pm.Data("t", T)
        log_sd = pmgp.LatentGP(cov_func=C.Constant(1.0)).prior("log_sd", t)
        gp = pmgp.ConjugateGP(cov_func=KERNEL.pymc, mean_func=pm.gp.mean.Constant(2.0))
        gp.marginal_likelihood("y", t, Y, pm.math.exp(log_sd))
        pm.set_data({"t": NEW})
    values = np.full((COUNT, 9), np.log(SD))
    draws = {"log_sd_rotated_": (("draw", "z"), values[:, :1]), "log_sd": (("draw", "row"), values)}
    idata = xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset(draws, {"draw": range(COUNT)}).expand_dims(chain=[0]),
            "constant_data": xr.Dataset({"t": ("row", T)}),
        }
    )
    new = pmgp.sample_posterior_predictive(idata, model, predictions=True, **QUIET)
    assert_draws_follow(flat(new.predictions["y"]), *exact(NEW))


def test_random_inputs_a_noise_matrix_gaps_and_replicates():
    y = np.array([Y, np.where(T == 0, np.nan, Y + 1)])
    with pm.Model(), pytest.warns(pmgp.MissingDataWarning):
        gp = pmgp.ConjugateGP(cov_func=KERNEL.pymc, mean_func=pm.gp.mean.Constant(2.0))
        gp.marginal_likelihood("y", T + pm.Normal("slip"), y, SD**2 * np.eye(9))
        points = [{"slip": each} for each in RNG.normal(size=COUNT)]
        new = pmgp.sample_posterior_predictive(points, **QUIET).posterior_predictive["y"]
    assert new.shape == (1, COUNT, 2, 9)
    assert_draws_follow(new.values[0, :, 0], *exact(T))


def test_a_conditional_is_not_given_data_that_were_set_later():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=KERNEL.pymc, mean_func=pm.gp.mean.Constant(2.0))
        gp.marginal_likelihood("y", T, pm.Data("values", Y), pm.HalfNormal("sd"))
        gp.conditional("new", NEW)
        points = [{"sd": SD}] * COUNT
        for library in (pm, pmgp):
            new = library.sample_posterior_predictive(points, var_names="new", **QUIET)
            assert_draws_follow(flat(new.posterior_predictive["new"]), *exact(NEW, 0))
        idata = trace_of("conjugate")
        pm.set_data({"values": np.zeros(9)})
        with pytest.raises(ValueError, match="have been set since the fit"):
            pmgp.sample_posterior_predictive(idata, var_names="new", **QUIET)


def test_smc_is_refused_where_it_could_not_start_from_the_prior():
    model = build("observe")
    start = pm.initial_point.make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies={},
        default_strategy="prior",
    )
    with pytest.raises(NotImplementedError, match="SMC"):
        interpret([], start)()


@pytest.mark.parametrize("kind", KINDS)
def test_single_precision_gives_the_same_density(kind):
    found = []
    for precision in ("float64", "float32"):
        with pytensor.config.change_flags(floatX=precision):
            model = build(kind)
            start = pm.initial_point.make_initial_point_fn(
                model=model, jitter_rvs=set(model.free_RVs)
            )(1)
            point = {x.name: np.full_like(start[x.name], 0.25, x.dtype) for x in model.value_vars}
            found.append(model.compile_fn([model.logp(), model.dlogp()], mode=QUICK)(point))
    assert_allclose(np.hstack(found[1]), np.hstack(found[0]), rtol=2e-3, atol=2e-3)
