"""An approximate kernel has one predictive variance."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import pmgp
from pmgp.cov import HilbertSpace, InducingPoints, Term
from tests.oracle import QUICK, Kernels, Oracle, Pair, assert_draws_follow

K, RNG = Kernels(), np.random.default_rng(0)
EXACT, SMOOTH = K.radial("ExpQuad", 1.0), K.radial("Matern52", 2.0)
X = np.sort(RNG.uniform(0, 10, (20, 1)), axis=0)
Y, XU = np.sin(X[:, 0]), np.linspace(0, 10, 8)[:, None]
FAR, OMEGA = np.array([[5.5], [10.2], [10.9]]), np.pi * np.arange(11) / 12
DENSITY = np.sqrt(2 * np.pi) * np.exp(-(OMEGA**2) / 2)


def inducing(A, B=None):
    return EXACT(A, XU) @ np.linalg.solve(EXACT(XU), EXACT(XU, A if B is None else B))


def sines(A, B=None):
    return np.sin((A + 1) * OMEGA) * DENSITY @ np.sin(((A if B is None else B) + 1) * OMEGA).T / 6


def band_limited(A):
    return np.cos((A - A.T)[..., None] * OMEGA) @ (DENSITY * np.where(OMEGA, 1, 0.5)) / 12


@pytest.fixture(params=["inducing", "sines"])
def approximation(request):
    if request.param == "sines":
        return Pair(HilbertSpace(EXACT.pymc, 10, (-1, 11)), sines)
    return Pair(InducingPoints(EXACT.pymc, XU), inducing)


def omitted(approximation, rows, weights, nearest):
    """Return the variance to add to weights · f(rows), given its counterpart among the data."""

    def parts(rows, weights):
        edgeless = band_limited if approximation.numpy is sines else inducing
        k, b, q = (weights @ x(rows) @ weights for x in (EXACT, edgeless, approximation))
        return (detail := max(k - max(b, q), 0)), max(k - q, 0) - detail

    (detail, edge), seen = parts(rows, weights), parts(*nearest)[1]
    return detail + max(edge - seen, 0) ** 2 / max(edge, 1e-100)


def at_points(approximation, new):
    one, pairs = np.ones(1), zip(new, np.clip(new, X.min(), X.max()), strict=True)
    return np.array([omitted(approximation, x[None], one, (x0[None], one)) for x, x0 in pairs])


def test_values_parts_and_draws_get_it_back(approximation):
    part = approximation * 4.0
    oracle, lacking = Oracle(part + SMOOTH, X, Y, 0.1), np.diag(4 * at_points(approximation, FAR))
    (mean, covariance), own = oracle.predict(FAR), oracle.predict(FAR, part)[1]
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=part.pymc + SMOOTH.pymc)
        gp.marginal_likelihood("y", X, Y, 0.1)
        f = gp.conditional("f", FAR, shape=(4000, 3))
    post, covariance = gp.posterior(), covariance + lacking
    assert lacking[-1, -1] > 1
    assert_allclose(gp.predict(FAR)[1], covariance, atol=1e-9)
    assert_allclose(
        post.band(FAR)["upper"], stats.norm.ppf(0.975, mean, np.diag(covariance) ** 0.5)
    )
    assert_allclose(post.component(part.pymc).covariance(FAR), own + lacking, atol=1e-9)
    assert_allclose(post.component(SMOOTH.pymc).covariance(FAR), oracle.predict(FAR, SMOOTH)[1])
    for draws in (post.draw(FAR, 4000, random_seed=1), pm.draw(f, random_seed=1, mode=QUICK)):
        assert_draws_follow(draws, mean, covariance)
    density = pm.logp(f, np.broadcast_to(mean + 1, (4000, 3))).eval(mode=QUICK)[0]
    assert density == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(mean + 1))
    assert_allclose(gp.prior_process().predict(FAR)["sd"] ** 2, 5, rtol=1e-3)


def test_slopes_and_integrals_get_it_back_too(approximation):
    post = pmgp.ConjugateGP(cov_func=approximation.pymc).condition(X, Y, 0.1)

    def area(high):
        grid = np.linspace(8, high, 401)
        return grid[:, None], integrate.simpson(np.eye(401), x=grid)

    def slope(at):
        return np.array([[at - 1e-4], [at + 1e-4]]), np.array([-5e3, 5e3])

    for found, (rows, weights), nearest in (
        (post.integral(8, 10.9), area(10.9), area(X.max())),
        (post.derivative().predict([10.5]), slope(10.5), slope(X.max())),
    ):
        expected = weights @ Oracle(approximation, X, Y, 0.1).predict(rows)[1] @ weights
        expected += omitted(approximation, rows, weights, nearest)
        assert found["sd"].item() ** 2 == pytest.approx(expected, rel=1e-6)
    draws, found = post.draw_integral(8, 10.9, 4000, random_seed=1), post.integral(8, 10.9)
    assert draws.std() == pytest.approx(found["sd"].item(), rel=0.05)


@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pmgp.LaplaceGP])
def test_held_out_rows_get_the_variance_that_a_refit_predicts(approximation, kind):
    is_gaussian, every = kind is pmgp.ConjugateGP, np.arange(20)

    def fitted(rows):
        noise = 0.3 if is_gaussian else lambda f: pm.Normal.dist(f, 0.3)
        return kind(cov_func=approximation.pymc).condition(X[rows], Y[rows], noise)

    def check(sd, log_density, kept, rows, noise=is_gaussian):
        refit = fitted(kept)
        mean, covariance = refit.predict(X[rows])["mean"], refit.covariance(X[rows]).to_numpy()
        assert_allclose(np.ravel(sd) ** 2, np.diag(covariance) + 0.09 * noise, rtol=1e-6)
        law = stats.multivariate_normal(mean, covariance + 0.09 * np.eye(len(rows)))
        assert log_density is None or log_density == pytest.approx(law.logpdf(Y[rows]))

    post = fitted(every)
    for held, row, kept in [
        *((post.leave_one_out(), row, every != row) for row in (0, 7, 19)),
        (post.one_step_ahead(), 12, every < 12),
    ]:
        check(held["sd"][..., row], held["log_density"][..., row].item(), kept, [row])
    held = post.leave_one_out(every // 4)
    joint = held["log_density"][..., 4].item() if is_gaussian else None
    check(held["sd"][..., 16:], joint, every < 16, every[16:])
    table = pmgp.backtest(post, X[18], 5).forecasts
    check(
        table["sd"] if is_gaussian else held["sd"][..., 19],
        None,
        every < (19 if is_gaussian else 16),
        [19],
    )
    check(
        fitted(every < 19).predict(X[19:])["sd"],
        table["log_density"].item(),
        every < 19,
        [19],
        False,
    )


@pytest.mark.parametrize("name", ["Matern32", "Matern52", "ExpQuad"])
def test_it_is_near_the_exact_one_among_the_data_and_out_to_the_boundary(name):
    x, exact = np.random.default_rng(0).uniform(-1, 1, 600), getattr(pm.gp.cov, name)(1, 1.0)
    theirs, ours = (
        pmgp.ConjugateGP(cov_func=Term(each, "x") + 9.0).condition({"x": x}, np.sin(2 * x), 0.5)
        for each in (exact, HilbertSpace(exact, 40, (-2, 2)))
    )
    for view in (lambda post: post, lambda post: post.component("x", center=True)):
        grid = np.linspace(-2, 2, 41)
        ratio = view(ours).predict({"x": grid})["sd"] / view(theirs).predict({"x": grid})["sd"]
        assert_allclose(ratio[10:31], 1, atol=0.1)
        # Beyond the data it errs on the wide side, most of all for the smoothest kernel.
        assert 0.8 < ratio.min() <= ratio.max() < (2.3 if name == "ExpQuad" else 1.6)


def test_it_is_put_back_inside_other_kernels_or_the_prediction_is_refused():
    few, far, C = InducingPoints(EXACT.pymc, XU[:3]), [60.0], pm.gp.cov
    for kernel, variance in (
        (few * EXACT.pymc, 1),
        ((few + EXACT.pymc) ** 2, 4),
        (C.WarpedInput(1, few, lambda X: X / 2), 1),
        (C.ScaledCov(1, few, lambda X: X / 20), 9),
    ):
        post = pmgp.ConjugateGP(cov_func=kernel).condition(X, Y, 0.1)
        assert post.predict(far)["sd"].item() ** 2 == pytest.approx(variance)
    hidden = pmgp.ConjugateGP(cov_func=(few + 1) ** 9).condition(X, Y, 0.1)
    with pytest.raises(ValueError, match="an approximation inside Exponentiated"):
        hidden.predict(far)
