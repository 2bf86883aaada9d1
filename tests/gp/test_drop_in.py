"""`ConjugateGP` beside `pm.gp.Marginal` and scikit-learn."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pmgp
from tests.oracle import QUICK, Kernels, Oracle, assert_draws_follow, logp_and_gradient, slopes

C = pm.gp.cov
RNG = np.random.default_rng(2)
X = np.column_stack([RNG.uniform(0, 3, 12), RNG.integers(0, 2, 12)])
XNEW, Y = np.array([[0.4, 0], [2.2, 1], [3.5, 1]]), RNG.normal(size=12)
FIRST = {"active_dims": [0]}


class Own(C.Covariance):
    def __init__(self, ls):
        super().__init__(2)
        self.ls = ls

    def full(self, X, Xs=None):
        other = X if Xs is None else Xs
        return 1 / (1 + ((X[:, :1] - other[:, 0]) / self.ls) ** 2)

    def diag(self, X):
        return pt.ones(X.shape[0])


class Step(pm.gp.mean.Mean):
    def __init__(self, height):
        self.height = height

    def __call__(self, X):
        return self.height * np.where(X[:, 0] > np.ones(len(X)), 1.0, 0.0)


STOCK = {
    **{
        name: lambda t, name=name: getattr(C, name)(2, ls=t)
        for name in ("ExpQuad", "Matern12", "Matern32", "Matern52", "Exponential")
    },
    "ls_inv": lambda t: C.Matern32(2, ls_inv=t, **FIRST),
    "negative ls": lambda t: C.Matern52(2, ls=-t, **FIRST),
    "RatQuad": lambda t: C.RatQuad(2, alpha=t, ls=[1, 2]),
    "Cosine": lambda t: C.Cosine(2, ls=t, **FIRST),
    "Periodic": lambda t: C.Periodic(2, period=[2, 3], ls=t),
    "WrappedPeriodic": lambda t: C.WrappedPeriodic(C.Matern52(2, ls=t, **FIRST), 2.0),
    "Circular": lambda t: C.Circular(2, period=5.0, tau=4 + t, **FIRST),
    "Linear": lambda t: C.Linear(2, c=[t, 0.5]),
    "Polynomial": lambda t: C.Polynomial(2, c=0.5, d=2, offset=t),
    "Constant": C.Constant,
    "WhiteNoise": lambda t: C.Matern32(2, ls=1, **FIRST) + C.WhiteNoise(t) * C.Linear(2, 0.0),
    "Gibbs": lambda t: C.Gibbs(2, lambda x, a: a + x**2, args=t, **FIRST),
    "WarpedInput": lambda t: C.WarpedInput(2, C.Matern32(1, ls=1), lambda x, a: x**a, t, **FIRST),
    "ScaledCov": lambda t: C.ScaledCov(2, C.ExpQuad(1, ls=1), lambda x, a: a + x, t, **FIRST),
    "Coregion": lambda t: (
        C.Coregion(2, W=t * np.ones((2, 1)), kappa=[1, 2], active_dims=[1])
        * C.Matern32(2, 1, **FIRST)
    ),
    "power": lambda t: C.Matern32(2, ls=1) ** t,
    "plus a tensor": lambda t: 2 * C.Matern32(2, ls=1, **FIRST) + t + 0.5,
    "length-one amplitude": lambda t: t[None] * C.Matern32(2, ls=t[None], **FIRST),
    "own": Own,
}


def twins(kernel, mean=lambda t: pm.gp.mean.Zero(), sigma=lambda t: 0.3, y=Y):
    for kind in (pmgp.ConjugateGP, pm.gp.Marginal):
        with pm.Model() as model:
            t = pm.Normal("t", 1.3, 0.01)
            gp = kind(mean_func=mean(t), cov_func=kernel(t))
            gp.marginal_likelihood("y", X, y, sigma(t), jitter=0)
        yield model, gp


def assert_same(pairs, **options):
    results = []
    for model, gp in pairs:
        with model, pytensor.config.change_flags(mode=QUICK):
            found = [
                gp.predict(XNEW, {"t": 1.3}, diag=d, jitter=0, **options) for d in (True, False)
            ]
        results.append([*logp_and_gradient(model)(1.3), *found[0], *found[1]])
    for ours, theirs in zip(*results, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        # PyMC puts 1e-12 under each square root, which moves a rough kernel by 1e-6.
        assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_kernel_gives_pymcs_answer(name):
    assert_same(list(twins(STOCK[name])))


@pytest.mark.parametrize("pred_noise", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {
            "mean": lambda t: (
                pm.gp.mean.Linear(pt.stack([t, 2.0]), t) + pm.gp.mean.Constant(1) * Step(t)
            )
        },
        {"sigma": lambda t: -t},
        {"sigma": lambda t: C.Matern12(2, ls=t, **FIRST) + C.WhiteNoise(t / 4)},
        {"y": np.stack([Y, Y**2])},
    ],
)
def test_means_noises_and_replicates_give_pymcs_answer(options, pred_noise):
    assert_same(list(twins(STOCK["ls_inv"], **options)), pred_noise=pred_noise)


def test_kron_is_the_product_of_its_factors():
    first, second = C.Matern32(1, ls=1), C.ExpQuad(1, ls=2)
    product = C.Matern32(2, ls=1, **FIRST) * C.ExpQuad(2, ls=2, active_dims=[1])
    ours, same = (
        pmgp.ConjugateGP(cov_func=k).condition(X, Y, 0.3)
        for k in (C.Kron([first, second]), product)
    )
    assert_allclose(ours.covariance(XNEW), same.covariance(XNEW), atol=1e-12)


def test_a_matrix_in_the_sum_fits_but_cannot_predict():
    pairs = list(twins(lambda t: C.Matern32(2, ls=t) + np.diag(np.arange(12.0))))
    assert_allclose(*(logp_and_gradient(model)(1.3) for model, _ in pairs), rtol=1e-6)
    with pytest.raises(ValueError, match="says nothing about new inputs"):
        pairs[0][1].predict(XNEW, {"t": 1.3})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (2.0 * C.Matern12(1, ls=0.7), 2 * kernels.Matern(0.7, nu=0.5)),
        (C.Matern52(1, ls=0.7) + 3.0, kernels.Matern(0.7, nu=2.5) + 3),
        (
            C.ExpQuad(1, ls=2) * C.Periodic(1, 1.5, ls=0.4),
            kernels.RBF(2) * kernels.ExpSineSquared(0.8, 1.5),
        ),
        (C.Polynomial(1, 0.0, 2, 1.0), kernels.DotProduct(1.0) ** 2),
    ],
)
def test_predictions_match_scikit_learn(ours, theirs):
    post = pmgp.ConjugateGP(cov_func=ours).condition(X[:, :1], Y, 0.3)
    peer = GaussianProcessRegressor(theirs, alpha=0.09, optimizer=None).fit(X[:, :1], Y)
    mean, covariance = peer.predict(XNEW[:, :1], return_cov=True)
    assert_allclose(post.predict(XNEW[:, :1])["mean"], mean, atol=1e-9)
    assert_allclose(post.covariance(XNEW[:, :1]), covariance, atol=1e-9)
    assert post.log_evidence() == pytest.approx(peer.log_marginal_likelihood_value_, rel=1e-9)


@pytest.mark.parametrize("pred_noise", [False, True])
@pytest.mark.parametrize("name", ["ls_inv", "own", "ExpQuad"])
def test_a_summands_conditional_has_the_density_and_draws_that_predict_gives(name, pred_noise):
    with pm.Model() as model:
        t = pm.Normal("t", 1.3, 0.01)
        part = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(t), cov_func=STOCK[name](t))
        total = part + pmgp.ConjugateGP(mean_func=Step(2.0), cov_func=C.Matern12(2, ls=t, **FIRST))
        total.marginal_likelihood("y", X, Y, C.Matern32(2, ls=0.5, **FIRST) + C.WhiteNoise(0.3))
        options = {"pred_noise": pred_noise, "given": {"gp": total}}
        f = part.conditional("f", XNEW, **options)

    def expected(point):
        return stats.multivariate_normal(*part.predict(XNEW, {"t": point[0]}, **options)).logpdf(
            point[1:]
        )

    point, density = np.array([1.3, 0.5, 1.0, 2.0]), model.logp(f)
    outputs = [density, *pt.grad(density, model.value_vars)]
    value, *gradient = pytensor.function(model.value_vars, outputs, mode=QUICK)(point[0], point[1:])
    assert value == pytest.approx(expected(point), rel=1e-8)
    assert_allclose(np.hstack(gradient), slopes(expected, point), rtol=1e-6)
    mean, covariance = part.predict(XNEW, {"t": 1.3}, **options)
    assert_allclose(model.initial_point()["f"], mean)
    many = pm.distributions.shape_utils.change_dist_size(f, 4000)
    assert_draws_follow(pm.compile([t], many, random_seed=1, mode=QUICK)(1.3), mean, covariance)


def test_the_density_of_a_conditional_on_a_fine_grid_reports_its_jitter():
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=C.ExpQuad(1, ls=1))
        gp.marginal_likelihood("y", X[:, 0], Y, 0.3)
        gp.conditional("f", np.linspace(0, 3, 60))
    with pytest.warns(pmgp.JitterWarning, match="The density of 'f'"):
        assert np.isfinite(model.compile_logp(mode=QUICK)(model.initial_point()))


@pytest.mark.parametrize("scale_prior", [None, (6.0, 10.0)])
def test_forward_draws_of_y_follow_the_prior(scale_prior):
    kernel = C.Matern32(2, ls=1, **FIRST) + C.Linear(2, 1.0) + C.WhiteNoise(0.5)
    with pm.Model():
        gp = pmgp.ConjugateGP(mean_func=Step(2.0), cov_func=kernel)
        y = gp.marginal_likelihood("y", X, np.zeros((20_000, 12)), 0.3, scale_prior=scale_prior)
    draws, inflation = pm.draw(y, random_seed=1, mode=QUICK), 2.0 if scale_prior else 1.0
    covariance = inflation * (kernel(X).eval(mode=QUICK) + 0.09 * np.eye(12))
    assert_draws_follow(draws, 2.0 * (X[:, 0] > 1), covariance)


def test_replicates_with_their_own_gaps_scales_and_weights_have_the_right_gradient():
    y, weights = np.stack([Y, Y**2, -Y]), np.array([1.0, -2.0, 0.5])
    y[0, 3] = y[2, 5] = np.nan
    with pm.Model() as model, pytest.warns(pmgp.MissingDataWarning):
        t = pm.Normal("t", [1.3, 0.3, 2.0, 0.7], 0.01)
        gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=t[0]))
        observed = gp.marginal_likelihood("y", X[:, 0], y, t[1], scale_prior=(t[2], t[3]))

    def expected(t):
        r = np.sqrt(3) * np.abs(X[:, :1] - X[:, 0]) / t[0]
        shape = ((1 + r) * np.exp(-r) + t[1] ** 2 * np.eye(12)) * t[3] / t[2]
        laws = [
            stats.multivariate_t(shape=shape[np.ix_(seen, seen)], df=2 * t[2]) for seen in y == y
        ]
        return weights @ [law.logpdf(row[row == row]) for law, row in zip(laws, y, strict=True)]

    total, point = model.logp(observed, sum=False)[0] @ weights, np.array([1.3, 0.3, 2.0, 0.7])
    value, gradient = pytensor.function(
        model.value_vars, [total, pt.grad(total, model.value_vars[0])], mode=QUICK
    )(point)
    assert value == pytest.approx(expected(point))
    assert_allclose(gradient, slopes(expected, point), rtol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "dense"])
def test_bad_parameter_values_never_crash_or_give_nan(solver):
    with pm.Model() as model:
        t = pm.Normal("t", np.ones(7), 0.01)
        kernel = (
            t[0] * C.Matern52(1, ls=t[1])
            + C.Periodic(1, t[2], ls=t[3])
            + pmgp.cov.DampedOscillator(1, 2.0, t[4])
        )
        gp = pmgp.ConjugateGP(mean_func=pm.gp.mean.Constant(t[5]), cov_func=kernel, solver=solver)
        gp.marginal_likelihood("y", X[:, 0], Y, t[6])
    function = logp_and_gradient(model)

    def expected(t, k=Kernels()):  # noqa: B008
        kernel = k.radial("Matern52", abs(t[1])) * t[0] + k.periodic(t[2], t[3])
        return Oracle(kernel + k.oscillator(2.0, t[4]), X[:, :1], Y - t[5], t[6]).log_evidence()

    # For each odd value, the places at which it is valid, and those at which it is not.
    odd = {
        np.nan: ([], range(7)),
        np.inf: ([], [0, 5, 6]),
        -np.inf: ([], [0, 4, 5, 6]),
        0.0: ([0, 5, 6], [1, 2, 3]),
        # As in PyMC, a negative scale is valid while the whole covariance is.
        -1.0: ([0, 1, 2, 3, 5, 6], [4]),
        -1e3: ([], [0]),
        1e-300: ([0, 4, 5, 6], []),
        1e100: ([1, 2, 3], []),
        1e300: ([1, 2], [5]),
    }
    for bad, (valid, invalid) in odd.items():
        for place in range(7):
            point = np.where(np.arange(7) == place, bad, 1.0)
            with np.errstate(all="ignore"):
                value = function(point)[0]
            assert value == -np.inf if place in invalid else value < np.inf, (bad, place)
            if place in valid:
                assert value == pytest.approx(expected(point), rel=1e-8), (bad, place)


def test_a_second_likelihood_and_an_unknown_solver_raise():
    [(model, gp), _] = twins(STOCK["ExpQuad"])
    with model, pytest.raises(ValueError, match="already has the likelihood 'y'"):
        gp.marginal_likelihood("again", X, Y, 0.3)
    with pytest.raises(ValueError, match="solver is 'kalman'"):
        pmgp.ConjugateGP(solver="kalman")


def test_explain_names_the_solver_and_the_swap():
    text = pmgp.ConjugateGP(cov_func=C.RatQuad(1, 2.0, ls=1)).explain(np.arange(5000.0) ** 0.5)
    assert text.startswith("dense solver, n = 5,000")
    assert "state_space declined: RatQuad has no known state-space form." in text
    assert "use Matern52 in place of RatQuad" in text
    assert "made-up inputs" in pmgp.ConjugateGP(cov_func=C.RatQuad(1, 1.0, ls=1)).explain()
