"""Traces and posteriors keep their meaning, though the jitter and `Vecchia` have since changed."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from pmgp.graphs.interpreter import interpret
from tests.posterior.io.fitted_models import (
    ARCHIVES,
    FIELDS,
    MODELS,
    NEW,
    NEW_SITES,
    VARIANCE,
    T,
    kernel,
)

pytestmark = pytest.mark.filterwarnings("error")

FILES = {}
for archive in ARCHIVES:
    with tarfile.open(Path(__file__).with_name(f"{archive}.tar.xz")) as tar:
        FILES |= {member.name: tar.extractfile(member).read() for member in tar}
# Laplace's results have since moved from the mode to the mean.
UNCHANGED = [name for name in MODELS if name != "laplace"]


def stored(name):
    record = json.loads(FILES[f"{name}.json"])
    groups = {key: xr.Dataset.from_dict(group) for key, group in record["trace"].items()}
    return xr.DataTree.from_dict(groups), {k: np.array(v) for k, v in record["predicted"].items()}


def rebuilt(name):
    with pm.Model() as model:
        return (MODELS | FIELDS)[name](), model


def loaded(name, folder):
    (folder / "old.pkl").write_bytes(FILES[f"{name}.pkl"])
    return pmgp.load(folder / "old.pkl")


def assert_predicts(post, then, jitter=0.0, new=NEW):
    found = post.predict(new)
    assert_allclose(found["mean"], then["mean"], rtol=1e-8)
    assert_allclose(found["sd"] ** 2, then["sd"] ** 2 + jitter, rtol=1e-8)


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_saved_posterior_has_the_results_that_it_had(name, tmp_path):
    post = loaded(name, tmp_path)
    assert_predicts(post, stored(name)[1])
    post.save(tmp_path / "again.pkl")
    assert_predicts(pmgp.load(tmp_path / "again.pkl"), stored(name)[1])


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_trace_is_read_with_its_own_jitter_which_new_inputs_get_too(name, tmp_path):
    trace, then = stored(name)
    post, jitter = rebuilt(name)[0].posterior(trace), 1e-6 * VARIANCE * ("conjugate" not in name)
    assert_predicts(post, then, jitter)
    post.save(tmp_path / "new.pkl")
    assert_predicts(pmgp.load(tmp_path / "new.pkl"), then, jitter)


def test_laplaces_trace_and_saved_posterior_agree(tmp_path):
    trace, then = stored("laplace")
    found = rebuilt("laplace")[0].posterior(trace).predict(NEW)
    assert_predicts(loaded("laplace", tmp_path), found)
    assert np.all(np.abs(found["mean"] - then["mean"]) < 0.3 * then["sd"])


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("prior_dense", "f"),
        ("prior_sum", "f"),
        ("prior_dense", "f_rotated_"),
        ("prior_sum", "f_rotated_"),
    ],
)
def test_f_or_its_normals_alone_tell_the_jitter(name, dropped):
    trace, then = stored(name)
    trace["posterior"] = trace["posterior"].to_dataset().drop_vars(dropped)
    assert_predicts(rebuilt(name)[0].posterior(trace), then, 1e-6 * VARIANCE)


def normals_alone(name):
    trace, then = stored(name)
    return trace["posterior"].to_dataset().drop_vars("f"), then


def test_the_number_of_normals_tells_the_root():
    draws, then = normals_alone("prior_sum")
    gp, model = rebuilt("prior_sum")
    assert_predicts(gp.posterior(draws), then, 1e-6 * VARIANCE)
    new = pmgp.sample_posterior_predictive(draws, model, var_names=["f"], progressbar=False)
    assert_allclose(new.posterior_predictive["f"], stored("prior_sum")[0].posterior["f"])


def test_normals_are_read_by_their_likelihood_and_refused_if_it_cannot_tell():
    draws, then = normals_alone("prior_dense")
    assert_predicts(rebuilt("prior_dense")[0].posterior(draws), then, 1e-6 * VARIANCE)
    with pm.Model():
        gp = pmgp.LatentGP(cov_func=kernel(pm.gp.cov.ExpQuad, 3))
        gp.prior("f", T)
    with pytest.raises(ValueError, match="compute_deterministics"):
        gp.posterior(draws)


@pytest.mark.parametrize("jitter", [1e-6 * VARIANCE, None])
@pytest.mark.parametrize("kind", [pm.gp.cov.ExpQuad, pm.gp.cov.Matern12])
def test_exact_draws_of_the_normals_are_read_with_their_own_root(kind, jitter):
    X, noise, rng = np.column_stack([T, np.cos(T)]) / 4, 0.03, np.random.default_rng(0)

    def built(jitter):
        with pm.Model() as model:
            gp = pmgp.LatentGP(cov_func=VARIANCE * kind(2, 1.0))
            pm.Normal("y", gp.prior("f", X, jitter=jitter), noise, observed=np.sin(T))
        return gp, model

    model = built(jitter)[1]
    root = np.array([interpret(model.free_RVs, model["f"])(z) for z in np.eye(len(T))]).T
    covariance = np.linalg.inv(np.eye(len(T)) + root.T @ root / noise**2)
    z = rng.multivariate_normal(covariance @ root.T @ np.sin(T) / noise**2, covariance, (1, 200))
    draws = xr.Dataset({"f_rotated_": (("chain", "draw", "row"), z)}, attrs={"sampling_time": 1.0})
    assert_allclose(built(None)[0].posterior(draws).data, z @ root.T, atol=1e-4)


def test_the_draws_alone_tell_the_jitter():
    trace, then = stored("observe_smooth")
    post = rebuilt("observe_smooth")[0].posterior(trace["posterior"].to_dataset())
    assert_predicts(post, then, 1e-6 * VARIANCE)
    assert "1e-06" in repr(post)


def test_an_earlier_trace_of_another_model_is_still_refused():
    trace = stored("prior_dense")[0]
    trace["posterior"]["ls"] = 1.2 * trace["posterior"]["ls"]
    with pytest.raises(ValueError, match="does not belong"):
        rebuilt("prior_dense")[0].posterior(trace)


def test_an_earlier_trace_predicts_at_inputs_that_are_set():
    (trace, then), model = stored("prior_sum"), rebuilt("prior_sum")[1]
    with model:
        pm.set_data({"X": NEW[:2, None]})
        new = pmgp.sample_posterior_predictive(
            trace, var_names=["f"], random_seed=1, progressbar=False
        )
    found = new.posterior_predictive["f"].mean(("chain", "draw"))
    assert_allclose(found, then["mean"][:2], atol=5 * np.sqrt(1e-6 * VARIANCE / 4))


@pytest.mark.parametrize("name", FIELDS)
def test_a_saved_vecchia_posterior_keeps_its_own_neighbours(name, tmp_path):
    post = loaded(name, tmp_path)
    assert_predicts(post, stored(name)[1], new=NEW_SITES)
    post.save(tmp_path / "again.pkl")
    assert_predicts(pmgp.load(tmp_path / "again.pkl"), stored(name)[1], new=NEW_SITES)


@pytest.mark.parametrize("name", FIELDS)
def test_a_vecchia_trace_opens_and_one_of_another_model_does_not(name):
    (trace, then), gp = stored(name), rebuilt(name)[0]
    found = gp.posterior(trace).predict(NEW_SITES)
    # The neighbours are now fitted to the data, so the two differ by the approximations' errors.
    assert np.all(np.abs(found["mean"] - then["mean"]) < 0.3 * then["sd"])
    assert_allclose(found["sd"], then["sd"], rtol=0.15)
    trace["posterior"]["ls"] = 1.3 * trace["posterior"]["ls"]
    with pytest.raises(ValueError, match="does not belong"):
        gp.posterior(trace)


def test_the_files_name_no_path():
    assert not [name for name, each in FILES.items() if re.search(rb"/\w+/[\w/.-]+\.py", each)]
