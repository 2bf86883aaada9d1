import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose

import pmgp
from tests.diagnostics.cases import SIGMA, XNEW, X, Y, exact_lengths, fixed, kernel, mixed, trace

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LENGTHS = exact_lengths(200)


def observed(y=Y, dims="day"):
    idata = trace(LENGTHS)
    idata["observed_data"] = xr.Dataset({"y": (dims, y)}, {"day": np.arange(100, 120)})
    return idata


def test_arviz_finds_the_same_scores_and_the_trace_is_untouched():
    post, idata = mixed(LENGTHS), observed()
    tree = pmgp.to_arviz(post, idata, random_seed=1)
    xr.testing.assert_identical(idata, observed())
    assert tree["log_likelihood"]["y"].dims == ("chain", "draw", "day")
    theirs, ours = az.loo(tree, pointwise=True), pmgp.loo(post)
    for name in ("elpd", "se", "p", "good_k", "elpd_i", "pareto_k"):
        assert_allclose(ours[name], theirs[name], rtol=1e-9, err_msg=name)
    assert_allclose(az.loo_pit(tree)["y"], pmgp.loo_residuals(post)["pit"], atol=0.13)
    xr.testing.assert_identical(tree, pmgp.to_arviz(post, idata, random_seed=1))


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (2, False), (0.5, False)])
def test_loo_pit_through_arviz_passes_the_right_noise_only(factor, passes):
    rng, x = np.random.default_rng(2), np.linspace(0, 30, 150)[:, None]
    y = np.linalg.cholesky(kernel()(x) + SIGMA**2 * np.eye(150)) @ rng.normal(size=150)
    lengths = exact_lengths(400, X=x, y=y, sigma=factor * SIGMA)
    tree = pmgp.to_arviz(mixed(lengths, x, y, factor * SIGMA), trace(lengths), random_seed=1)
    p_value = array_stats.uniformity_test(az.loo_pit(tree, pareto_pit=True)["y"].values)[0]
    assert p_value > 0.05 if passes else p_value < 0.01


def test_the_tree_survives_netcdf_and_arviz_plots_it(tmp_path):
    def dated(days):
        return pd.Timestamp("2020-01-01") + pd.to_timedelta(days[:, 0], "D")

    post = mixed(LENGTHS, dated(X), time_unit="D")
    tree = pmgp.to_arviz(post, observed(), dated(XNEW), random_seed=1)
    assert tree["predictions"]["f"].shape == (2, 100, 10)
    tree.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as restored:
        xr.testing.assert_equal(restored.load(), tree)
    assert az.plot_loo_pit(restored, backend="matplotlib").viz["figure"].item().axes[0].has_data()
    plt.close("all")


@pytest.mark.filterwarnings("ignore::pmgp.MissingDataWarning")
@pytest.mark.parametrize("replicated", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
def test_missing_rows_and_replicates_give_the_scores_of_pmgp(replicated, gaps):
    y = np.where(gaps & (np.arange(20) % 7 == 0), np.nan, Y)
    y, dims = (np.stack([y, -Y]), ("run", "day")) if replicated else (y, "day")
    post, name = mixed(LENGTHS, y=y), "y_observed" if gaps else "y"
    tree = pmgp.to_arviz(post, observed(y, dims), random_seed=1)
    assert az.loo(tree).elpd == pytest.approx(pmgp.loo(post).elpd)
    pit = az.loo_pit(tree, var_names=name)[name]
    assert_allclose(np.ravel(pit), pmgp.loo_residuals(post)["pit"], atol=0.15)
    assert_allclose(tree["observed_data"]["y"], y)


def test_student_t_replicates_have_student_t_tails():
    lengths = np.linspace(1, 1.01, 1000)
    post = mixed(lengths, X[:2], Y[:2], scale_prior=(1, 1))
    held = post.leave_one_out()
    replicates = pmgp.to_arviz(post, trace(lengths), random_seed=1)["posterior_predictive"]["y"]
    beyond = np.abs((replicates.values - held["mean"]) / held["scale"]) > 3.182
    assert beyond.mean() == pytest.approx(0.05, abs=0.015)


def test_a_name_that_is_taken_is_never_overwritten():
    post = mixed(LENGTHS)
    first = pmgp.to_arviz(post, observed(), random_seed=1)
    with pytest.raises(ValueError, match="nothing is overwritten"):
        pmgp.to_arviz(post, first)
    second = pmgp.to_arviz(post, first, var_name="again")
    xr.testing.assert_equal(second["posterior_predictive"]["y"], first["posterior_predictive"]["y"])
    assert az.loo(second, var_name="again").elpd == pytest.approx(az.loo(first).elpd)


def test_a_trace_of_something_else_is_refused():
    with pytest.raises(ValueError, match="other draws"):
        pmgp.to_arviz(mixed(LENGTHS), trace(LENGTHS[::-1]))
    with pytest.raises(ValueError, match="other values of 'y'"):
        pmgp.to_arviz(mixed(LENGTHS), observed(-Y))
    with pytest.raises(ValueError, match="fixed hyperparameters"):
        pmgp.to_arviz(fixed(), observed())
    with pytest.raises(TypeError, match="no posterior group"):
        pmgp.to_arviz(mixed(LENGTHS), XNEW)
