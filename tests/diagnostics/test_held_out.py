import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from tests.diagnostics.cases import (
    GRID,
    SIGMA,
    X,
    Y,
    exact_lengths,
    fixed,
    grid_posterior,
    mixed,
    oracle,
)
from tests.oracle import Oracle
from tests.solvers.routes import ROUTES

TIGHT = {"rtol": 1e-8, "atol": 1e-8}
ROWS = np.arange(len(X))


def refitted(model, held, given):
    return stats.multivariate_normal(*model.predict_rows(held, given)).logpdf(model.y[held])


@pytest.mark.parametrize("name", ["products", "dense radial", "matern + linear", "nested", "grid"])
def test_scores_and_residuals_equal_refitting_on_every_solver(name):
    route = ROUTES[name]
    post = route.gp().condition(route.X, route.y, SIGMA)
    model, rows = Oracle(route.kernel(), route.X, route.y, SIGMA), np.arange(len(route.X))
    assert post.solver == route.solver
    mean, variance = np.array(
        [[*map(np.squeeze, model.predict_rows([i], rows[rows != i]))] for i in rows]
    ).T
    law, score, residuals = (
        stats.norm(mean, variance**0.5),
        pmgp.loo(post),
        pmgp.loo_residuals(post),
    )
    assert_allclose(score.elpd_i, law.logpdf(route.y), **TIGHT)
    assert_allclose([score.elpd, score.p], [law.logpdf(route.y).sum(), 0], **TIGHT)
    assert_allclose(residuals["residual"], (route.y - mean) / law.std(), **TIGHT)
    assert_allclose(residuals["pit"], law.cdf(route.y), **TIGHT)
    groups = [refitted(model, rows % 3 == g, rows % 3 != g) for g in range(3)]
    assert_allclose(pmgp.loo(post, rows % 3).elpd_i, groups, **TIGHT)
    assert_allclose(pmgp.one_step_scores(post).elpd, model.log_evidence(), **TIGHT)


def test_the_base_case_has_one_term_for_each_row():
    score = pmgp.loo(fixed([0, 1, 2.5], [1, -0.5, 0.3], 0.2, ls=1.0))
    assert_allclose(score.elpd_i, [-1.7865464985, -1.4624896997, -1.0372172390], atol=1e-9)
    assert "elpd_loo" in repr(score)


def over_refitted_lengths(held, given):
    """Return the log density of some rows, with the lengthscale refitted to others on a grid."""
    mass = grid_posterior(X=X[given], y=Y[given])
    return np.log(mass @ np.exp([refitted(oracle(ls), held, given) for ls in GRID]))


@pytest.fixture(scope="module")
def drawn():
    return mixed(exact_lengths())


def test_weights_over_draws_match_refitting_the_hyperparameters(drawn):
    score = pmgp.loo(drawn)
    worst = np.argsort(score.p_loo_i.values)[-3:]
    expected = [over_refitted_lengths([i], i != ROWS) for i in worst]
    assert_allclose(score.elpd_i[worst], expected, atol=0.005)
    # Equal weights would miss.
    assert np.abs((score.elpd_i + score.p_loo_i)[worst] - expected).min() > 0.015
    assert not score.warning


def test_residuals_over_draws_match_refitting_the_hyperparameters(drawn):
    i = int(pmgp.loo(drawn).p_loo_i.values.argmax())
    mass, found = grid_posterior(X=X[i != ROWS], y=Y[i != ROWS]), pmgp.loo_residuals(drawn)
    means, variances = np.array(
        [[*map(np.squeeze, oracle(ls).predict_rows([i], i != ROWS))] for ls in GRID]
    ).T
    sd = np.sqrt(mass @ (variances + means**2) - (mass @ means) ** 2)
    pit = mass @ stats.norm(means, variances**0.5).cdf(Y[i])
    assert_allclose(
        [found[k][i] for k in ("mean", "sd", "pit")], [mass @ means, sd, pit], atol=0.01
    )


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_one_step_scores_over_draws_match_refitting_to_the_past(drawn):
    score, order = pmgp.one_step_scores(drawn, min_observations=15), np.argsort(X[:, 0])
    assert score.elpd_i["row"].values.tolist() == sorted(order[15:])
    turns = [list(order).index(row) for row in sorted(order[15:])]
    expected = [over_refitted_lengths([order[turn]], order[:turn]) for turn in turns]
    assert_allclose(score.elpd_i, expected, atol=0.02)
    assert pmgp.one_step_scores(drawn).min_observations == 10


def test_arviz_compares_fixed_and_drawn_results_and_prefers_the_right_noise(drawn):
    scores = {
        "wrong": pmgp.loo(fixed(sigma=2)),
        "drawn": pmgp.loo(drawn),
        "fixed": pmgp.loo(fixed()),
    }
    assert az.compare(scores).index[-1] == "wrong"
    steps = {str(sigma): pmgp.one_step_scores(fixed(sigma=sigma)) for sigma in (2, SIGMA)}
    assert az.compare(steps).index[-1] == "2"
    assert "1-step-ahead" in repr(steps["2"])


def test_an_outlier_that_sets_the_hyperparameters_is_flagged():
    y = np.where(ROWS == 4, 9, Y)
    with pytest.warns(UserWarning, match="Pareto k is above"):
        score = pmgp.loo(mixed(np.random.default_rng(0).lognormal(0, 0.7, (2, 100)), y=y))
    assert score.warning
    assert score.pareto_k[4] > 1


def test_too_few_draws_to_smooth_are_flagged_and_equal_draws_are_exact():
    with pytest.warns(UserWarning, match="20 of 20 terms"):
        score = pmgp.loo(mixed([1, 2]))
    densities = [[refitted(oracle(ls), [i], i != ROWS) for i in ROWS] for ls in (1, 2)]
    assert_allclose(score.elpd_i, np.log(stats.hmean(np.exp(densities))), **TIGHT)
    same = pmgp.loo(mixed([1.5] * 30))
    assert not same.warning
    assert same.elpd == pytest.approx(pmgp.loo(fixed()).elpd)


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
@pytest.mark.parametrize(
    "score", [pmgp.loo, pmgp.one_step_scores, lambda post: pmgp.loo(post, ROWS // 4)]
)
def test_replicates_follow_one_another_without_their_missing_rows(score):
    y = np.stack([np.where(ROWS < 4, np.nan, Y), Y**2])
    expected = np.concatenate([score(fixed(y=each)).elpd_i for each in y])
    assert np.isfinite(expected).all()
    assert_allclose(score(fixed(y=y)).elpd_i, expected, **TIGHT)


def test_student_t_residuals_use_the_student_t_law():
    found, rest = pmgp.loo_residuals(fixed(scale_prior=(2, 1))), oracle(X=X[1:], y=Y[1:])
    mean, variance = map(np.squeeze, oracle().predict_rows([0], ROWS[1:]))
    factor = (2 + rest.y @ np.linalg.solve(rest.K, rest.y)) / 23
    law = stats.t(23, mean, np.sqrt(variance * factor))
    assert_allclose([found["pit"][0], found["sd"][0]], [law.cdf(Y[0]), law.std()], **TIGHT)


def test_an_input_called_row_keeps_its_values():
    found = pmgp.loo_residuals(fixed(pd.DataFrame({"row": X[:, 0]})))
    assert_allclose([found["x_row"], found["row"]], [X[:, 0], ROWS])


def test_a_long_series_needs_no_square_matrix():
    x = np.arange(200_000.0)
    score = pmgp.loo(fixed(x, np.sin(x)))
    near = oracle(X=x[:60, None], y=np.sin(x[:60]))
    assert score.elpd_i[5] == pytest.approx(refitted(near, [5], np.arange(60) != 5), abs=1e-8)


def test_a_term_that_no_hyperparameter_touches_has_equal_weights():
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.LogNormal("ls")))
        gp.marginal_likelihood("y", [0, 1, 1e6], [0.1, 0.2, 0.3], SIGMA)
    lengths = xr.Dataset({"ls": ("draw", np.linspace(1, 2, 100))})
    score = pmgp.loo(gp.posterior(lengths))
    assert score.elpd_i[2] == pytest.approx(stats.norm(0, np.hypot(1, SIGMA)).logpdf(0.3))


@pytest.mark.parametrize("count", [-1, 20, 2.5])
def test_bad_arguments_are_refused(count):
    with pytest.raises(ValueError, match="min_observations"):
        pmgp.one_step_scores(fixed(), min_observations=count)
    with pytest.raises(TypeError, match=r"gp\.posterior"):
        pmgp.loo(xr.DataTree())
