"""PyMC's and PyTensor's own calls, on each class of GP."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph import vectorize_graph

import pmgp
from tests.oracle import QUICK, Kernels, Oracle

C = pm.gp.cov
X = np.arange(8.0)
COUNTS = np.array([0, 1, 3, 2, 0, 5, 1, 2.0])
KINDS = "conjugate", "laplace", "observe", "prior"


def poisson(f):
    return pm.Poisson.dist(pm.math.exp(f))


def model_of(kind, X=X, y=COUNTS):
    with pm.Model() as model:
        kernel, X, y = C.Matern32(1, pm.LogNormal("ls")), pm.Data("X", X), pm.Data("values", y)
        if kind == "conjugate":
            pmgp.ConjugateGP(cov_func=kernel).marginal_likelihood("y", X, y, pm.HalfNormal("sd"))
        elif kind == "prior":
            pm.Poisson("y", pm.math.exp(pmgp.LatentGP(cov_func=kernel).prior("f", X)), observed=y)
        else:
            gp = (pmgp.LaplaceGP if kind == "laplace" else pmgp.LatentGP)(cov_func=kernel)
            gp.observe("y", X, y, poisson)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_vectorised_log_density_has_the_plain_gradient(kind):
    model, rng = model_of(kind), np.random.default_rng(0)
    start = model.initial_point()
    points = {name: x + rng.normal(0, 0.3, (2, *x.shape)) for name, x in start.items()}
    batches = [pt.tensor(shape=(None, *each.type.shape)) for each in model.value_vars]
    logps = vectorize_graph(model.logp(), dict(zip(model.value_vars, batches, strict=True)))
    gradients = pt.grad(logps @ np.array([1.0, 3.0]), batches)
    found = pt.concatenate([each[1].ravel() for each in gradients]).eval(
        dict(zip(batches, points.values(), strict=True)), mode=QUICK
    )
    expected = model.compile_dlogp(mode=QUICK)({name: x[1] for name, x in points.items()})
    assert_allclose(found, 3 * expected, rtol=1e-8, atol=1e-10)


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
@pytest.mark.parametrize("kind", ["conjugate", "laplace"])
def test_a_compiled_log_density_leaves_out_rows_that_are_set_to_nan_or_masked(kind):
    model, seen = model_of(kind), X != 2
    point, logp = model.initial_point(), model.compile_logp(mode="NUMBA")
    expected = model_of(kind, X[seen], COUNTS[seen]).compile_logp(mode=QUICK)(point)
    for missing in (np.where(seen, COUNTS, np.nan), np.ma.array(COUNTS, mask=~seen)):
        pm.set_data({"values": missing}, model)
        assert logp(point) == pytest.approx(expected, rel=1e-10)
        pm.set_data({"values": COUNTS}, model)
        assert logp(point) != pytest.approx(expected)


@pytest.mark.parametrize(("scale", "sigma"), [(1.0, 0.1), (1e8, 0.1), (1.0, 0.0)])
def test_mvnormal_can_draw_from_a_predicted_covariance(scale, sigma):
    kernel, data = Kernels().radial("ExpQuad", 2.0) * scale, 1.5 * X[:, None]
    new = np.r_[data, np.linspace(8, 14, 100)[:, None]]
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=kernel.pymc)
        gp.marginal_likelihood("y", data, np.sin(X), sigma)
    mean, covariance = gp.predict(new)
    assert np.isfinite(pm.draw(pm.MvNormal.dist(mean, covariance), 2, mode=QUICK)).all()
    expected = Oracle(kernel, data, np.sin(X), sigma).predict(new)[1]
    assert_allclose(covariance, expected, rtol=0, atol=1e-12 * scale)


VARIANCES = np.linspace(0.01, 0.2, len(X))


class ByRow(C.Covariance):
    def diag(self, X):
        return pt.as_tensor(VARIANCES)

    def full(self, X, Xs=None):
        return pt.diag(self.diag(X)) if Xs is None else pt.zeros((X.shape[0], Xs.shape[0]))


class LookedUp(ByRow):
    def diag(self, X):
        return pt.as_tensor(VARIANCES)[pt.cast(X[:, 0], "int64")]


@pytest.mark.parametrize(
    "noise",
    [ByRow(1), LookedUp(1), C.ScaledCov(1, C.Matern12(1, 1e-3), lambda X: np.sqrt(VARIANCES))],
    ids=["by row", "looked up", "scaled"],
)
def test_noise_with_no_value_at_new_inputs_does_not_stop_predictions_of_f(noise):
    kernel, new = Kernels().radial("Matern32", 1.0), np.array([[0.5], [3.0], [9.0]])
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=kernel.pymc)
        gp.marginal_likelihood("y", X, np.sin(X), noise)
        f = gp.conditional("f", new)
    mean, covariance = Oracle(kernel, X[:, None], np.sin(X), np.sqrt(VARIANCES)).predict(new)
    assert_allclose(gp.predict(new)[1], covariance, atol=1e-10)
    post = gp.posterior()
    assert_allclose(post.predict(new)["mean"], mean, atol=1e-10)
    assert np.isfinite(post.draw(new, 2)).all() and np.isfinite(pm.draw(f, mode=QUICK)).all()
    expected = pm.logp(pm.MvNormal.dist(mean, covariance), np.zeros(3)).eval(mode=QUICK)
    assert pm.logp(f, np.zeros(3)).eval(mode=QUICK) == pytest.approx(expected)
    assert np.isfinite(post.integral(0.0, 9.0)["mean"])
    if type(noise) is not LookedUp:
        with pytest.raises(ValueError, match="Pass sigma_new="):
            post.predict(new, noise=True)
        sds = post.predict(new, noise=True, sigma_new=0.5)["sd"]
        assert_allclose(sds**2, np.diag(covariance) + 0.25, atol=1e-10)
