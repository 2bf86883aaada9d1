"""The Toeplitz solver, and holes in it and in grids, at their edges."""

import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pmgp
from pmgp.errors import TooLargeError
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.toeplitz.solver import Toeplitz
from tests.oracle import Kernels, Oracle, assert_draws_follow, logp_and_gradient, slopes

K1, K2, K3 = Kernels(), Kernels(2), Kernels(3)
TIGHT = {"rtol": 1e-8, "atol": 1e-8}
GAPS = [3, 40, 41, 42, 77]
CORNER = [12 * i + j for i in range(9) for j in range(8)]


def rational(ls, alpha=1.5):
    return K1.radial("RatQuad", ls, alpha=alpha)


def two_materns(first=1.0, second=1.5):
    return K2.radial("Matern52", first) * K2.radial("Matern32", second, (1,))


def steps(count, missing=()):
    return np.delete(np.arange(count, dtype=float), missing)[:, None]


def grid(rows, columns, missing=()):
    X = pm.math.cartesian(np.linspace(0, 5, rows), np.linspace(0, 4, columns))
    return np.delete(X, missing, axis=0)


def wiggles(X):
    return np.sin(np.arange(len(X)) / 5) + np.cos(7.0 * np.arange(len(X))) / 3


def fit(kernel, X, sigma=0.3, solver="toeplitz", y=None):
    y = wiggles(X) if y is None else y
    post = pmgp.ConjugateGP(cov_func=kernel.pymc, solver=solver).condition(X, y, sigma)
    return post, Oracle(kernel, X, y, sigma)


def assert_matches(post, oracle, Xnew):
    mean, covariance = oracle.predict(Xnew)
    found = post.predict(Xnew)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    assert_allclose(found["mean"], mean, **TIGHT)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), **TIGHT)


@pytest.fixture
def dense_rows(monkeypatch):
    """The number of rows of each dense matrix that is factored, for a solver or a draw."""
    sizes = []
    for name in ("solver", "draw"):
        method = getattr(DensePlan, name)

        def spy(plan, points, other, method=method):
            sizes.append(len(points))
            return method(plan, points, other)

        monkeypatch.setattr(DensePlan, name, spy)
    return sizes


LINSPACE = np.linspace(-3.7, 11.3, 90)
YEARS = 1958.2 + np.arange(90) * 7 / 365.25


@pytest.mark.parametrize(
    "x",
    [
        LINSPACE,
        LINSPACE[::-1],
        LINSPACE * 1e-9,
        YEARS,
        YEARS - 1958,
        (YEARS - YEARS.mean()) / YEARS.std(),
        1.7e9 + 60 * np.arange(90),
    ],
    ids=["linspace", "backwards", "tiny", "years", "centred", "standardised", "unix minutes"],
)
def test_inputs_that_are_even_but_for_rounding_need_no_dense_matrix(x, dense_rows):
    X, step = np.delete(x, GAPS)[:, None], x[1] - x[0]
    post, oracle = fit(rational(4 * abs(step)), X)
    assert_matches(post, oracle, X[[0, 39, -1]] + 1.4 * step)
    assert not dense_rows


@pytest.mark.parametrize(
    ("kernel", "x", "sigma", "message"),
    [
        (rational(1.0), LINSPACE + 1e-10 * np.cos(np.arange(90)), 0.3, "not evenly spaced"),
        (rational(1.0), LINSPACE.astype(np.float32).astype(float), 0.3, "count of steps"),
        (rational(1.0), 1.7e9 + np.arange(90) / 10, 0.3, "so far from zero"),
        (rational(1.0), np.r_[np.arange(89.0), 1000], 0.3, "fill only 90 of 1,001"),
        (rational(1.0), np.r_[np.arange(89.0), 5], 0.3, "the same input"),
        (rational(1.0), np.ones(90), 0.3, "two distinct inputs"),
        (rational(1.0), LINSPACE, np.linspace(0.2, 0.3, 90), "one noise variance"),
        (rational(1.0) * K1.linear(0.0), LINSPACE, 0.3, "Linear is not known to be stationary"),
        (K1.warped(rational(1.0), 0.5), LINSPACE, 0.3, "warped inputs"),
        (two_materns(), grid(10, 9), 0.3, "reads 2 columns"),
    ],
)
def test_what_is_not_toeplitz_is_declined_with_the_reason(kernel, x, sigma, message):
    with pytest.raises(ValueError, match=message):
        fit(kernel, x.reshape(90, -1), sigma)


def test_dates_with_nan_are_the_same_as_absent_days():
    days, y = pd.date_range("2020-01-01", periods=90), wiggles(steps(90))
    y[GAPS] = np.nan
    gp = pmgp.ConjugateGP(cov_func=rational(5.0).pymc, solver="toeplitz")
    with pytest.warns(pmgp.MissingDataWarning):
        post = gp.condition(days, y, 0.3, time_unit="D")
    oracle = Oracle(rational(5.0), steps(90, GAPS), np.delete(y, GAPS), 0.3)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    assert_allclose(post.predict(days)["mean"], oracle.predict(steps(90))[0], **TIGHT)
    assert "with 5 hole(s)" in gp.explain(steps(90, GAPS))


@pytest.mark.parametrize(("ls", "goes_dense"), [(300.0, False), (2.0, True)])
def test_rounded_inputs_go_dense_only_where_the_rounding_would_show(ls, goes_dense, dense_rows):
    X = 2020 + steps(200) / 8766
    post, oracle = fit(rational(ls / 8766), X, 0.05)
    assert_matches(post, oracle, X[:3] + 1e-5)
    assert bool(dense_rows) == goes_dense


def test_a_period_that_the_steps_hide_still_counts_against_the_rounding(dense_rows):
    X = 2020 + steps(200) / 8766
    post, oracle = fit(K1.radial("Cosine", 1 / 8766) + rational(1.0), X, 0.05)
    assert post.log_evidence() == pytest.approx(oracle.log_evidence(), rel=1e-8)
    assert dense_rows


@pytest.mark.filterwarnings("error::pmgp.JitterWarning")
@pytest.mark.parametrize(
    ("kernel", "X", "solver"),
    [
        (rational(20.0), steps(150), "toeplitz"),
        (K1.periodic(17.3, 0.5) * rational(200.0), steps(150, GAPS), "toeplitz"),
        (K1.radial("ExpQuad", 3.0), steps(150, range(50, 90)), "toeplitz"),
        (
            K2.radial("ExpQuad", 0.9, (0, 1)),
            grid(14, 12, CORNER),
            "kronecker",
        ),
    ],
    ids=["smooth", "periodic", "wide gap", "grid"],
)
def test_eight_digits_hold_up_to_the_change_to_dense_and_past_it(kernel, X, solver, monkeypatch):
    rng, used = np.random.default_rng(0), set()
    build = DensePlan.solver
    monkeypatch.setattr(DensePlan, "solver", lambda *args: used.add(sigma) or build(*args))
    # This makes the dense solver use double-doubles.
    monkeypatch.setattr("pmgp.solvers.dense.solver.DOUBLE_LOSS", 0.0)
    found, sigmas = {}, np.geomspace(1e-2, 1e-5, 13)
    for sigma in sigmas:
        y = np.linalg.cholesky(kernel(X) + sigma**2 * np.eye(len(X))) @ rng.normal(size=len(X))
        found[sigma] = y, fit(kernel, X, sigma, solver, y)[0].log_evidence()
    assert sigmas[-1] in used and used.isdisjoint(sigmas[:3])
    for sigma, (y, value) in found.items():
        assert value == pytest.approx(fit(kernel, X, sigma, "dense", y)[0].log_evidence(), rel=1e-8)


def test_a_grid_that_goes_dense_keeps_six_digits_of_its_held_out_sds(monkeypatch):
    X, kernel = grid(20, 18), two_materns(4.3, 5.2)
    X = X[(X > 2.3).any(axis=1)]
    found = fit(kernel, X, 1e-6, "kronecker")[0].leave_one_out()["sd"]
    monkeypatch.setattr("pmgp.solvers.dense.solver.DOUBLE_LOSS", 0.0)
    assert_allclose(found, fit(kernel, X, 1e-6, "dense")[0].leave_one_out()["sd"], rtol=1e-6)


def test_the_log_density_does_not_depend_on_the_values_before():
    X = steps(90, GAPS)
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=rational(9.0).pymc, solver="toeplitz")
        gp.marginal_likelihood("y", X, wiggles(X), pm.LogNormal("sigma"))
    function = logp_and_gradient(model)
    easy, hard, *again = (np.hstack(function(np.log(each))) for each in (0.3, 1e-6) * 2)
    np.testing.assert_array_equal([easy, hard], again)
    assert easy[0] == pytest.approx(Oracle(rational(9.0), X, wiggles(X), 0.3).log_evidence())


def test_only_a_lack_of_memory_refuses_a_hard_corner(monkeypatch):
    monkeypatch.setattr("pmgp.solvers.memory._room_in_containers", lambda: [2**27])
    X = steps(5000)
    gp = pmgp.ConjugateGP(cov_func=rational(50.0).pymc, solver="toeplitz")
    with pytest.raises(TooLargeError, match=r"loses too many digits.*room for doubles while sigma"):
        gp.condition(X, wiggles(X), 1e-6).log_evidence()


@pytest.mark.filterwarnings("error::pmgp.JitterWarning")
def test_a_rough_kernel_needs_no_noise(dense_rows):
    X = steps(90, GAPS)
    assert_matches(*fit(K1.radial("Matern", 3.0, nu=0.8), X, 0.0), steps(100))
    assert not dense_rows


@pytest.mark.parametrize("offset", [0.0, 0.37])
def test_points_whole_steps_apart_are_predicted_together(offset, monkeypatch):
    X, parts = steps(90, GAPS), [rational(6.0), K1.periodic(7.3, 0.8) * rational(40.0)]
    post, oracle = fit(parts[0] + parts[1], X)
    Xnew = np.random.default_rng(0).integers(-30, 130, (70, 1)) + offset
    slope = post.derivative().predict(Xnew[:9])
    monkeypatch.delattr(Toeplitz, "_point_by_point")
    assert_matches(post, oracle, Xnew)
    found, (mean, covariance) = post.component(parts[1].pymc), oracle.predict(Xnew, parts[1])
    assert_allclose(found.predict(Xnew).to_dataarray(), [mean, np.diag(covariance) ** 0.5], **TIGHT)
    assert_allclose(post.derivative().predict(Xnew).to_dataarray()[:, :9], slope.to_dataarray())


def test_variances_along_the_lattice_hold_six_digits_at_small_noise(dense_rows, monkeypatch):
    X, kernel = steps(300), rational(200.0)
    found = fit(kernel, X, 1.5e-3)[0].predict(steps(320))["sd"]
    assert not dense_rows
    monkeypatch.setattr("pmgp.solvers.dense.solver.DOUBLE_LOSS", 0.0)
    assert_allclose(found, fit(kernel, X, 1.5e-3, "dense")[0].predict(steps(320))["sd"], rtol=1e-6)


def test_memory_is_linear_in_the_rows():
    X, gp = steps(10_000, GAPS), pmgp.ConjugateGP(cov_func=rational(9.0).pymc, solver="toeplitz")

    def everything(X):
        post = gp.condition(X, wiggles(X), 0.3)
        post.predict(X + 100), post.leave_one_out(), post.leave_one_out(X[:, 0] // 7)
        post.one_step_ahead(), post.draw(X[::50] * 1.0123, 2, random_seed=0)

    everything(X[:300])
    tracemalloc.start()
    everything(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) ** 2


BEYOND, BETWEEN = np.array([[41.0], [-3], [130], [305], [330]]), np.array([[41.3], [-2.2], [310.6]])


@pytest.mark.parametrize(
    ("kernel", "Xnew"),
    [
        (K1.radial("Matern", 20.0, nu=0.8), BEYOND),
        (K1.radial("Matern", 20.0, nu=0.8), BEYOND + 0.5),
        (rational(1.5, 0.6), BETWEEN),
        (rational(12.0, 0.6), BETWEEN),
        (rational(400.0), BETWEEN),
        (K1.radial("Cosine", 0.95) * rational(30.0), BETWEEN),
    ],
    ids=["rough", "half steps", "short", "heavy tail", "long", "aliased"],
)
def test_draws_on_and_around_the_lattice_need_no_dense_matrix(kernel, Xnew, dense_rows):
    post, oracle = fit(kernel, steps(300, GAPS) if len(Xnew) > 3 else steps(900, GAPS), 0.02)
    assert_draws_follow(post.draw(Xnew, 600, random_seed=1), *oracle.predict(Xnew))
    assert not dense_rows


def test_a_rough_kernel_between_the_cells_is_still_drawn_exactly():
    post, oracle = fit(K1.radial("Matern", 5.0, nu=0.3), steps(300, GAPS), 0.02)
    Xnew = np.array([[10.01], [10.5], [np.pi]])
    assert_draws_follow(post.draw(Xnew, 2000, random_seed=1), *oracle.predict(Xnew))


@pytest.mark.parametrize("missing", [[], GAPS])
@pytest.mark.parametrize("kernel", [two_materns(), K2.radial("ExpQuad", 1.5, (0, 1))])
def test_scattered_draws_around_a_grid_are_dense_only_in_their_own_number(
    kernel, missing, dense_rows
):
    X = grid(20, 15, missing)
    Xnew = np.random.default_rng(0).uniform(-1, 6, (120, 2))
    Xnew[:4] = grid(20, 15)[41], X[0], [X[50, 0], 1.234], Xnew[4]
    post, oracle = fit(kernel, X, 0.01, "kronecker")
    assert_matches(post, oracle, Xnew)
    draws = post.draw(Xnew, 1500, random_seed=1).values.reshape(1500, -1)
    assert_draws_follow(draws[:, :20], *oracle.predict(Xnew[:20]))
    assert_allclose(draws[:, 3], draws[:, 4], atol=1e-10)
    slope = post.derivative(0)
    moments = slope.predict(Xnew[:20])["mean"].values, slope.covariance(Xnew[:20]).values
    assert_draws_follow(slope.draw(Xnew, 1500, random_seed=2).values[..., :20], *moments)
    assert not dense_rows


def test_stations_with_missed_days_are_one_axis():
    places = np.random.default_rng(0).uniform(0, 3, (9, 2))
    X = np.delete([[day, *place] for day in range(10) for place in places], GAPS, axis=0)
    kernel = K3.radial("ExpQuad", np.array([2, 1, 1.5]), (0, 1, 2))
    gp = pmgp.ConjugateGP(cov_func=kernel.pymc, solver="kronecker")
    assert "a grid of 9 × 10, with 5 hole(s)" in gp.explain(X)
    assert_matches(*fit(kernel, X, solver="kronecker"), X[:4] + 0.2)


@pytest.mark.parametrize("solver", ["toeplitz", "kronecker"])
def test_gradients_hold_with_replicates_an_unknown_scale_and_noise_along_an_axis(solver):
    on_grid = solver == "kronecker"
    X = grid(9, 10, GAPS) if on_grid else steps(90, GAPS)
    y, level = np.stack([wiggles(X), wiggles(X)[::-1]]), (X[:, -1] > 2) * 1 if on_grid else 0

    def kernel(t):
        return two_materns(t[0], t[1]) if on_grid else rational(t[0], t[1])

    def expected(t, prior):
        oracles = [Oracle(kernel(t), X, each - t[4], t[2:4][level]) for each in y]
        return sum(x.student_evidence(*prior) if prior else x.log_evidence() for x in oracles)

    theta = np.array([1.4, 0.9, 0.3, 0.5, 0.2])
    for prior in (None, (2.5, 0.7)):
        with pm.Model() as model:
            t = pm.Normal("t", theta, 0.01)
            mean = pm.gp.mean.Constant(t[4])
            gp = pmgp.ConjugateGP(mean_func=mean, cov_func=kernel(t).pymc, solver=solver)
            gp.marginal_likelihood("y", X, y, t[2:4][level], scale_prior=prior)
        value, gradient = logp_and_gradient(model)(theta)
        assert value == pytest.approx(expected(theta, prior), rel=1e-8)
        assert_allclose(gradient, slopes(lambda t, p=prior: expected(t, p), theta), 1e-6, 1e-6)


FACTORS = {
    "RatQuad": lambda ls, shape: rational(ls, shape),
    "Matern": lambda ls, shape: K1.radial("Matern", ls, nu=shape),
    "ExpQuad": lambda ls, shape: K1.radial("ExpQuad", ls),
    "Matern12": lambda ls, shape: K1.radial("Matern12", ls),
    "Cosine": lambda ls, shape: K1.radial("Cosine", ls),
    "Periodic": lambda ls, shape: K1.periodic(ls, shape),
    "oscillator": lambda ls, shape: K1.oscillator(ls, shape),
}


@settings(max_examples=25)
@given(
    terms=st.lists(
        st.lists(st.sampled_from(sorted(FACTORS)), min_size=1, max_size=2), min_size=1, max_size=2
    ),
    size=st.integers(2, 70),
    share=st.sampled_from([0, 0.1, 0.45]),
    origin=st.sampled_from([0, -7.3, 1958.2]),
    seed=st.integers(0, 1000),
)
def test_generated_series_match_the_oracle(terms, size, share, origin, seed):
    rng = np.random.default_rng(seed)
    missing = 2 + rng.permutation(size - 2)[: int(share * size)]
    X = origin + rng.permutation(steps(size, missing)) * rng.uniform(0.05, 1)
    y, theta, direction = rng.normal(size=len(X)), rng.uniform(0.4, 2, 7), rng.normal(size=7)

    def kernel(t):
        total = K1.constant(t[4])
        for i, (first, *rest) in enumerate(terms):
            product = FACTORS[first](t[i], t[2]) * t[5]
            total += product * FACTORS[rest[0]](3 * t[3], t[1 - i]) if rest else product
        return total

    def oracle(t):
        return Oracle(kernel(t), X, y, t[6] / 4)

    with pm.Model() as model:
        t = pm.Normal("t", theta, 0.01)
        gp = pmgp.ConjugateGP(cov_func=kernel(t).pymc, solver="toeplitz")
        gp.marginal_likelihood("y", X, y, t[6] / 4)
    along = slopes(lambda step: oracle(theta + step * direction).log_evidence(), 0.0, 1e-6)
    assert logp_and_gradient(model)(theta)[1] @ direction == pytest.approx(along, 1e-6, 1e-6)
    post = gp.posterior({"t": theta})
    assert_matches(post, oracle(theta), origin + rng.uniform(-2, 20, (3, 1)))
    row = rng.integers(len(X))
    for found, given_rows in [
        (post.leave_one_out(), np.arange(len(X)) != row),
        (post.one_step_ahead(), X[:, 0] < X[row, 0]),
    ]:
        mean, variance = oracle(theta).predict_rows([row], np.flatnonzero(given_rows))
        assert_allclose(found["mean"].values.ravel()[row], mean[0], **TIGHT)
        assert_allclose(found["sd"].values.ravel()[row] ** 2, variance[0, 0], **TIGHT)


@settings(max_examples=15)
@given(
    shape=st.lists(st.integers(2, 6), min_size=3, max_size=3),
    share=st.sampled_from([0.05, 0.2, 0.45]),
    seed=st.integers(0, 1000),
)
def test_generated_grids_with_holes_match_the_oracle(shape, share, seed):
    rng = np.random.default_rng(seed)
    X = rng.permutation(pm.math.cartesian(*(rng.uniform(0, 3, size) for size in shape)))
    X = X[int(share * len(X)) :]
    kernel = K3.radial("Matern32", 1.2) * K3.radial("ExpQuad", rng.uniform(0.3, 3, 2), (1, 2))
    post, oracle = fit(kernel, X, solver="kronecker")
    assert_matches(post, oracle, rng.uniform(0, 3, (3, 3)))
    variances = post.leave_one_out()["sd"].values.ravel() ** 2
    assert_allclose(variances, 1 / np.diag(np.linalg.inv(oracle.K)), **TIGHT)


@pytest.mark.parametrize("missing", [(), GAPS])
def test_a_low_rank_solver_predicts_between_the_steps_of_a_series(missing, monkeypatch):
    X, kernel = steps(900, missing), K1.periodic(365.2422, 0.018)
    y, new = np.sin(X[:, 0] / 9), np.linspace(-20.5, 950.3, 400)[:, None]
    post = pmgp.ConjugateGP(cov_func=kernel.pymc).condition(X, y, 0.5)
    assert post.solver == "toeplitz"
    mean, covariance = Oracle(kernel, X, y, 0.5).predict(new)
    monkeypatch.delattr(Toeplitz, "_point_by_point")
    found = post.predict(new)
    assert_allclose(found["mean"], mean, **TIGHT)
    assert_allclose(found["sd"] ** 2, np.diag(covariance), **TIGHT)
