"""One set of scripts, run on `pm.gp.Marginal` and on `ConjugateGP`."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from tests.oracle import QUICK, Kernels, Oracle, assert_draws_follow, logp_and_gradient, slopes

C, K = pm.gp.cov, Kernels()
RNG = np.random.default_rng(5)
X, XNEW = RNG.uniform(0, 4, (9, 1)), np.array([[0.5], [2.0], [5.0]])
Y = np.sin(X[:, 0]) + 0.2 * RNG.normal(size=9)
NOISE = 0.04 * 0.6 ** np.abs(np.subtract.outer(range(9), range(9)))


def cauchy(X, Xs, ls):
    return 1 / (1 + ((X - (X if Xs is None else Xs).T) / ls) ** 2)


class FromBase(C.BaseCovariance):
    def __init__(self, ls):
        self.ls = ls

    def full(self, X, Xs=None):
        return cauchy(X, Xs, self.ls)

    def diag(self, X):
        return pt.ones(X.shape[0])


class WithoutDiag(C.Covariance):
    def __init__(self, ls):
        super().__init__(1)
        self.ls = ls

    def full(self, X, Xs=None):
        return cauchy(*self._slice(X, Xs), self.ls)


class ByDistance(C.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + (dist if squared else dist**2))


class ByFull(C.Stationary):
    def full(self, X, Xs=None):
        return 1 / (1 + self.square_dist(*self._slice(X, Xs)))


class OverStock(C.Matern32):
    def full(self, X, Xs=None):
        return 2 * super().full(X, Xs)

    def diag(self, X):
        return 2 * super().diag(X)


class Renamed(C.ExpQuad):
    pass


class ByCall(C.Covariance):
    def __init__(self, ls):
        super().__init__(1)
        self.ls = ls

    def __call__(self, X, Xs=None, diag=False):
        return pt.ones(X.shape[0]) if diag else cauchy(X, Xs, self.ls)


class InNumpy(C.Covariance):
    def full(self, X, Xs=None):
        return pt.as_tensor(np.minimum.outer(X[:, 0], (X if Xs is None else Xs)[:, 0]))

    def diag(self, X):
        return pt.as_tensor(X[:, 0])


class WithNugget(WithoutDiag):
    def full(self, X, Xs=None):
        return super().full(X, Xs) + (0.1 * pt.eye(X.shape[0]) if Xs is None else 0)


class Known(C.Covariance):
    def full(self, X, Xs=None):
        return pt.constant(NOISE)

    def diag(self, X):
        return pt.constant(np.diag(NOISE))


def matern(t):
    return C.Matern52(1, ls=t)


def built(kind, kernel=matern, sigma=lambda t: 0.3):
    with pm.Model() as model:
        t = pm.LogNormal("t")
        gp = kind(cov_func=kernel(2 * t))
        gp.marginal_likelihood("y", X, Y, sigma(t), jitter=0)
    return model, gp


def assert_same(script, **options):
    results = []
    for kind in (pmgp.ConjugateGP, pm.gp.Marginal):
        model, gp = built(kind, **options)
        with model:
            results.append(script(model, gp))
    for ours, theirs in zip(*results, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)


def fit_and_predict(model, gp):
    return [*logp_and_gradient(model)(-0.4), *gp.predict(XNEW, {"t": 0.7}, jitter=0)]


@pytest.mark.parametrize(
    "kernel",
    [
        FromBase,
        WithoutDiag,
        ByCall,
        WithNugget,
        *(lambda t, kind=kind: kind(1, ls=t) for kind in (ByDistance, ByFull, OverStock, Renamed)),
        lambda t: t * InNumpy(1),
        lambda t: matern(1.0) * WithoutDiag(t) + FromBase(1.0),
        lambda t: C.ScaledCov(1, ByFull(1, ls=t), lambda x: 1 + x),
    ],
)
def test_each_kind_of_kernel_subclass(kernel):
    assert_same(fit_and_predict, kernel=kernel)


@pytest.mark.parametrize(
    "sigma",
    [lambda t: Known(1), lambda t: t * Known(1), lambda t: C.WhiteNoise(t) + matern(1.0) + NOISE],
)
def test_a_known_noise_matrix(sigma):
    assert_same(fit_and_predict, sigma=sigma)


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, np.ndarray.tolist, pt.constant])
def test_sigma_may_be_the_covariance_matrix_of_the_noise(wrap):
    oracle = Oracle(K.radial("Matern52", 1.0), X, Y, 0)
    oracle.K += NOISE
    (mean, covariance), gp = oracle.predict(XNEW), pmgp.ConjugateGP(cov_func=matern(1.0))
    post = gp.condition(X, Y, wrap(NOISE))
    assert post.log_evidence() == pytest.approx(oracle.log_evidence())
    assert_allclose(post.covariance(XNEW), covariance)
    assert_allclose(post.predict(XNEW, True, sigma_new=2)["sd"] ** 2, np.diag(covariance) + 4)
    assert_draws_follow(post.draw(XNEW, 3000, random_seed=1), mean, covariance)
    with pytest.raises(ValueError, match="sigma_new"):
        post.predict(XNEW, noise=True)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(NOISE - 0.03 * np.eye(9), "semi-definite"), (np.tril(NOISE), "symmetric")],
)
def test_a_matrix_that_is_no_covariance_is_refused_as_sigma(matrix, message):
    with pytest.raises(ValueError, match=f"sigma.*{message}"):
        pmgp.ConjugateGP(cov_func=C.Matern12(1, ls=0.01)).condition(X, Y, matrix)


DRAWS = az.from_dict({"posterior": {"t": np.array([[0.7, 0.2]])}})


@pytest.mark.parametrize(
    "point",
    [
        lambda: {"t": 0.7},
        lambda: {"t": np.array(0.7), "t_log__": np.log(0.7), "unused": 3},
        lambda: {"t": np.float32(0.75)},
        lambda: {"t": 1},
        lambda: pd.Series({"t": 0.7}),
        lambda: DRAWS.posterior.to_dataset().isel(chain=0, draw=0),
        lambda: DRAWS.posterior.to_dataset().mean(),
        lambda: {"t": xr.DataArray(0.7)},
        lambda: pm.find_MAP(progressbar=False, jitter=False, return_inferencedata=False),
    ],
)
def test_each_kind_of_point(point):
    assert_same(lambda model, gp: gp.predict(XNEW, point(), diag=True, jitter=0))


def test_a_point_may_be_a_node_of_a_trace_or_hold_transformed_values():
    gp, expected = built(pmgp.ConjugateGP)[1], Oracle(K.radial("Matern52", 1.4), X, Y, 0.3)
    for point in (
        DRAWS.posterior.isel(chain=0, draw=0),
        DRAWS.isel(draw=[0]),
        {"t_log__": np.log(0.7)},
    ):
        assert_allclose(gp.predict(XNEW, point)[0], expected.predict(XNEW)[0])


def test_the_hessian_is_that_of_the_density():
    def gradient(u):
        def density(u):
            kernel = K.radial("Matern52", np.exp(u[0])) * np.exp(u[1]) + K.radial("ExpQuad", 3.0)
            return Oracle(kernel, X, Y - u[3] * X[:, 0], np.exp(u[2])).log_evidence() - u @ u / 2

        return slopes(density, u, 1e-3)

    with pm.Model() as model:
        u = pm.Normal("u", shape=4)
        kernel = pt.exp(u[1]) * matern(pt.exp(u[0])) + C.ExpQuad(1, ls=3.0)
        gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Linear(u[3:]), cov_func=kernel)
        gp.marginal_likelihood("y", X, Y, pt.exp(u[2]))
    at = np.array([0.2, -0.3, -1.0, 0.0])
    expected = [slopes(lambda u, i=i: gradient(u)[i], at, 1e-3) for i in range(4)]
    found = model.compile_d2logp(negate_output=False)({"u": at})
    assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def test_init_map():
    def script(model, gp):
        start, step = pm.init_nuts(init="map", progressbar=False, random_seed=1)
        return [start[0]["t_log__"], step.potential._cov]

    assert_same(script)
    options = {"tune": 3, "chains": 1, "progressbar": False, "compute_convergence_checks": False}
    with built(pmgp.ConjugateGP)[0]:
        idata = pm.sample(3, init="map", nuts_sampler="pymc", random_seed=1, **options)
    assert np.isfinite(idata.sample_stats["lp"]).all()


@pytest.mark.parametrize("mode", [QUICK, "NUMBA", "JAX"], ids=["python", "numba", "jax"])
def test_vectorize_over_posterior(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    (model, gp), values = built(pmgp.ConjugateGP), [0.2, 1.5]
    with model:
        f = gp.conditional("f", XNEW)
    posterior = az.from_dict({"posterior": {"t": np.repeat([values], 400, 0).T}}).posterior
    outputs = [f, model["y"], pm.logp(model["y"], Y, warn_rvs=False)]
    graphs = pm.vectorize_over_posterior(outputs, posterior.to_dataset(), [model["t"]])
    fs, ys, densities = pm.compile([], graphs, random_seed=1, mode=mode)()
    for chain, t in enumerate(values):
        oracle = Oracle(K.radial("Matern52", 2 * t), X, Y, 0.3)
        assert_draws_follow(fs[chain], *oracle.predict(XNEW))
        assert_draws_follow(ys[chain], np.zeros(9), oracle.K)
        assert_allclose(densities[chain], oracle.log_evidence())


def test_a_vectorised_density_has_each_entrys_gradient():
    def script(model, gp):
        many, value = pt.dvector(), model.value_vars[0]
        densities = pytensor.graph.vectorize_graph(model.logp(), {value: many})
        both = pytensor.graph.vectorize_graph(model.dlogp(), {value: many})
        outputs = [densities, pt.grad(densities @ np.array([1.0, -2.0]), many), both]
        return pytensor.function([many], outputs)([-0.4, 0.3])

    assert_same(script)
