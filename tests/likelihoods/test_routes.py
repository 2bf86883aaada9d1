"""Both latent GPs on every route through the solvers, against dense NumPy."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pmgp
from pmgp.likelihoods.pilot import PilotSites
from tests.likelihoods.cases import FAMILIES, DenseLaplace, U
from tests.oracle import QUICK, logp_and_gradient, slopes
from tests.solvers.routes import ROUTES, THETA

COUNTS = "poisson", "binomial", "negative binomial"


def along(function, at, step=1e-4):
    """Return a random direction, and the function's slope along it."""
    direction = np.random.default_rng(0).normal(size=len(at))
    return direction, slopes(lambda h: function(at + h * direction), 0.0, step)


def assert_slope(function, at, gradient, absolute):
    """A smooth kernel's root has rounding error of 1e-9, so no one step suits every route."""
    direction = np.random.default_rng(0).normal(size=len(at))
    found = (slopes(lambda x: function(at + x * direction), 0.0, h) for h in (1e-4, 1e-3, 1e-2))
    assert any(gradient @ direction == pytest.approx(x, rel=1e-5, abs=absolute) for x in found)


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
def test_laplace_gives_the_dense_evidence_gradient_and_predictions(name, monkeypatch, python_calls):
    route, rng = ROUTES[name], np.random.default_rng(1)
    # Every start gives the same mode, so a pilot would only take time.
    start = PilotSites(pt.constant(route.y), None, None)
    monkeypatch.setattr("pmgp.gp.ops.observations.pilot_sites", lambda *_: start)
    seen = np.arange(len(route.X)) != 4
    ys = {each: np.where(seen, FAMILIES[each].simulate(route.y, rng), np.nan) for each in COUNTS}

    def dense(x, family):
        K = route.kernel(x[:6])(route.X)[np.ix_(seen, seen)]
        return DenseLaplace(K, ys[family][seen], partial(FAMILIES[family].numpy, u=x[6:8]), x[8])

    def evidence(x):
        return sum(dense(x, family).log_evidence for family in COUNTS)

    at = np.r_[THETA, U, 0.2]
    with pm.Model() as model:
        x = pm.Normal("x", at, 0.01)
        kernel, mean = route.kernel(x[:6]), pm.gp.mean.Constant(x[8])
        for family in COUNTS:
            gp = route.gp(kernel, pmgp.LaplaceGP, mean_func=mean)
            gp.observe(family, route.X, ys[family], FAMILIES[family].pymc(x[6:8]))
    function = logp_and_gradient(model)
    # Each point leaves a recording, if it needs one. Then `at` runs on theirs.
    # x[4] makes one oscillator critically damped, which is a path of its own.
    for factor in (1.6, 0.6, 1.01, np.where(np.arange(9) == 4, 1.0, 1.01)):
        function(factor * at)
    python_calls.clear()
    value, gradient = function(at)
    summary = gp.explain().splitlines()[1]
    assert bool(python_calls) == ("toeplitz" in summary or "hole" in summary)
    assert value == pytest.approx(evidence(at), rel=1e-9)
    direction, slope = along(evidence, at)
    assert gradient @ direction == pytest.approx(slope, rel=1e-6, abs=1e-6)

    kernel = route.kernel()
    mean, covariance = dense(at, family).predict(
        kernel(route.Xnew, route.X[seen]), kernel(route.Xnew)
    )
    found = gp.posterior({"x": at}).predict(route.Xnew)
    np.testing.assert_allclose(found["mean"], 0.2 + mean, atol=1e-7)
    np.testing.assert_allclose(found["sd"] ** 2, np.diag(covariance), atol=1e-7)


@pytest.mark.parametrize("name", ROUTES)
def test_latent_f_has_the_kernels_covariance_and_an_exact_gradient(name):
    route, rng = ROUTES[name], np.random.default_rng(2)
    with pm.Model() as model:
        t = pm.Normal("t", THETA, 0.01)
        f = pmgp.LatentGP(cov_func=route.kernel(t).pymc).prior("f", route.X)
    [f], weights = model.replace_rvs_by_values([f]), rng.normal(size=len(route.X))
    gradients = pt.grad(f @ weights, model.value_vars, disconnected_inputs="ignore")
    colour, pull = (pytensor.function(model.value_vars, x, mode=QUICK) for x in (f, gradients))
    size, K = model["f_rotated_"].type.shape[0], route.kernel()(route.X)
    root = np.array([colour(THETA, z) for z in np.eye(size)]).T
    np.testing.assert_allclose(root @ root.T, K, rtol=0, atol=1e-10 * np.diag(K).mean())

    z = rng.normal(size=size)
    by_theta, by_z = pull(THETA, z)
    np.testing.assert_allclose(by_z, weights @ root, atol=1e-8)
    assert_slope(lambda theta: colour(theta, z) @ weights, THETA, by_theta, 1e-5)


@pytest.mark.parametrize("name", ROUTES)
def test_shaped_coordinates_leave_f_its_prior_and_have_an_exact_gradient(name, monkeypatch):
    # Poor sites must be as exact as good ones.
    monkeypatch.setattr("pmgp.likelihoods.pilot._climbed", lambda _, variables, first: first)
    route, rng = ROUTES[name], np.random.default_rng(3)
    family = FAMILIES[COUNTS[list(ROUTES).index(name) % 3]]
    at, y = np.r_[THETA, U], family.simulate(route.y, rng)
    with pm.Model() as model:
        x = pm.Normal("x", 1.2 * at, 0.01)
        gp = route.gp(route.kernel(x[:6]), pmgp.LatentGP)
        gp.observe("y", route.X, y, family.pymc(x[6:]))
    prior, likelihood = model.logp([model["y_f"], model["y"]], sum=False)
    [f], z = model.replace_rvs_by_values([model["y_f"]]), model.value_vars[1]
    total = prior + likelihood.sum()
    values, gradient = (
        pytensor.function(model.value_vars, outputs, mode=QUICK)
        for outputs in ([f, prior, total], pt.concatenate(pt.grad(total, model.value_vars)))
    )
    size = z.type.shape[0]
    point = np.r_[at, rng.normal(size=size)]
    assert_slope(lambda x: values(x[:8], x[8:])[2], point, gradient(at, point[8:]), 1e-4)

    # f is affine in z, and the prior's density is Gaussian in it. So the moments of f follow.
    by_z = pytensor.function(model.value_vars, [f, pt.grad(prior, z)], mode=QUICK)
    (centre, tilt), moved = by_z(at, np.zeros(size)), [by_z(at, e) for e in np.eye(size)]
    A, precision = (np.array(each) for each in zip(*moved, strict=True))
    A, precision, K = A - centre, tilt - precision, route.kernel()(route.X)
    middle, scale = np.linalg.solve(precision, tilt), np.diag(K).mean()
    np.testing.assert_allclose(A.T @ np.linalg.solve(precision, A), K, atol=2e-3 * scale)
    np.testing.assert_allclose(centre + middle @ A, 0, atol=2e-3 * scale)
    mass = values(at, middle)[1] - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    assert mass == pytest.approx(0, abs=2e-3)
