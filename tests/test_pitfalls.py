"""Ways that GP software fails its users. The values come from the formulas, in high precision."""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import mpmath as mp
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pmgp
from tests.oracle import QUICK, assert_draws_follow, logp_and_gradient

pytestmark = pytest.mark.filterwarnings("error::pmgp.JitterWarning")

C = pm.gp.cov
X, Y, XNEW = np.array([0, 1, 2.5]), np.array([1, -0.5, 0.3]), np.array([0.5, 3])
EVIDENCE = -3.8441876386
MEAN, SD = np.array([0.2394653583, 0.2808294789]), np.array([0.4358605068, 0.6352068966])


@pytest.fixture(params=["state_space", "dense"])
def make(request):
    def make(scale=1.0, **options):
        kernel = scale**2 * C.Matern32(1, ls=1)
        return pmgp.ConjugateGP(**{"cov_func": kernel, "solver": request.param} | options)

    return make


def in_model(gp, X=X, y=Y, sigma=0.2, **options):
    with pm.Model() as model:
        gp.marginal_likelihood("y", X, y, sigma, **options)
    return model


def logp(model):
    return model.observedlogp.eval(mode=QUICK)


def check(post, mean=MEAN, sd=SD, evidence=EVIDENCE, Xnew=XNEW, scale=1.0):
    found = post.predict(Xnew)
    assert_allclose(found["mean"] / scale, mean, atol=1e-9)
    assert_allclose(found["sd"] / scale, sd, atol=1e-9)
    if evidence is not None:
        assert post.log_evidence() == pytest.approx(evidence, abs=1e-8)


@pytest.mark.parametrize(
    ("c", "evidence"), [(1, EVIDENCE), (1e-6, 37.6023440353), (1e6, -45.2907193125)]
)
def test_results_scale_with_the_units_of_y(make, c, evidence):
    check(make(c).condition(X, c * Y, c * 0.2), evidence=evidence, scale=c)
    assert logp(in_model(make(c), y=c * Y, sigma=c * 0.2)) == pytest.approx(evidence, abs=1e-8)


def test_zero_noise_interpolates_without_jitter(make):
    post = make().condition(X, Y, 0)
    check(post, [0.2421482040, 0.3035938756], [0.4095522753, 0.6150881134], None)
    assert_allclose(post.predict(X)["mean"], Y, atol=1e-12)
    assert post.predict(X)["sd"].max() < 1e-7
    assert_allclose(post.draw(X, 5), np.broadcast_to(Y, (1, 5, 3)), atol=1e-7)
    assert logp(in_model(make(), sigma=0)) == pytest.approx(post.log_evidence())


NEAR = np.array([0, 1, 1 + 1e-9, 2.5])


def test_near_duplicates_get_the_same_reported_jitter_at_every_scale():
    means = []
    for c in 10.0 ** np.arange(-6, 7):
        gp = pmgp.ConjugateGP(cov_func=c**2 * C.Matern32(1, ls=1), solver="dense")
        with pytest.warns(pmgp.JitterWarning, match="1e-13 of the kernel's variance"):
            post = gp.condition(NEAR, c * np.sin(NEAR), 0)
        means.append(post.predict([1, 0.5])["mean"] / c)
    assert_allclose(means[0], [np.sin(1), 0.4308], atol=1e-4)
    assert np.ptp(means, axis=0).max() < 1e-8


def test_the_state_space_solver_reads_the_slope_from_near_duplicates():
    post = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1)).condition(NEAR, np.sin(NEAR), 0)
    assert_allclose(post.predict([1, 0.5])["mean"], [np.sin(1), 0.4109], atol=1e-4)


def test_jitter_in_a_log_density_is_fixed_when_the_model_is_built():
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(
            cov_func=pm.Normal("eta", 1) ** 2 * C.Matern32(1, ls=1), solver="dense"
        )
        with pytest.warns(pmgp.JitterWarning, match="in every evaluation"):
            gp.marginal_likelihood("y", NEAR, np.zeros(4), 0)
    function = logp_and_gradient(model)
    # With y = 0 and one relative amount, the density goes exactly as eta⁻⁴.
    for eta in (1e-4, 0.37, 1e5):
        assert function(eta)[0] + 4 * np.log(eta) == pytest.approx(function(1.0)[0], abs=1e-2)


def test_tiny_random_noise_meets_no_wall_of_minus_infinity():
    def exact(sigma):
        lags = (abs(mp.mpf(a) - b) * mp.sqrt(3) for a in NEAR for b in NEAR)
        K = mp.matrix(np.reshape([(1 + r) * mp.exp(-r) for r in lags], (4, 4)).tolist())
        K, y = K + mp.mpf(sigma) ** 2 * mp.eye(4), mp.matrix(np.sin(NEAR).tolist())
        return -((y.T * K**-1 * y)[0] + mp.log(mp.det(2 * mp.pi * K))) / 2

    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1), solver="dense")
        gp.marginal_likelihood("y", NEAR, np.sin(NEAR), pm.Normal("sigma", 1))
    with mp.workdps(60):
        expected = [float(exact(1e-10)), float(mp.diff(exact, 1e-10, h=1e-20))]
    assert_allclose(logp_and_gradient(model)(1e-10), expected, rtol=1e-6)


def test_jitter_that_the_user_gives_is_added_to_the_noise_variance(make):
    check(make().condition(X, Y, 0.1, jitter=0.03))
    assert logp(in_model(make(), sigma=0.1, jitter=0.03)) == pytest.approx(EVIDENCE)


@pytest.mark.parametrize("amplitude", np.linspace(0.3, 3, 10))
def test_contradictions_raise_and_name_their_rows(make, amplitude):
    with pytest.raises(ValueError, match="Rows 1 and 2"):
        make(amplitude).condition([0, 1, 1], [0, 1, 2], 0)


def test_contradictions_raise_when_the_model_is_built(make):
    with pm.Model(), pytest.raises(ValueError, match="Rows 1 and 2"):
        make(pm.HalfNormal("eta")).marginal_likelihood("y", [0, 1, 1], [0, 1, 2], 0)


def test_an_exact_repeat_changes_nothing(make):
    once = make().condition([0, 1], [0, 1], 0)
    check(
        make().condition([0, 1, 1], [0, 1, 1], 0), *once.predict(XNEW).values(), once.log_evidence()
    )


def test_white_noise_in_the_kernel_makes_ties_no_contradiction(make):
    post = make(cov_func=C.Matern32(1, ls=1) + C.WhiteNoise(0.2)).condition([0, 1, 1], [0, 1, 2], 0)
    noisy = make().condition([0, 1, 1], [0, 1, 2], 0.2)
    check(post, *noisy.predict(XNEW, noise=True).values(), noisy.log_evidence())


def test_y_as_a_column_is_a_vector(make):
    check(make().condition(X, Y[:, None], 0.2))
    with pm.Model() as model:
        make().marginal_likelihood("y", X, pm.Data("column", Y[:, None]), 0.2)
    assert logp(model) == pytest.approx(EVIDENCE)
    with pytest.raises(ValueError, match="X has 3 rows but y has 2 values"):
        make().condition(X, Y[:2], 0.2)


def test_noise_for_each_row_needs_sigma_new(make):
    gp, far = make(), [50, 60, 70]
    model = in_model(gp, sigma=[0.1, 0.2, 0.4])
    post = gp.posterior()
    check(post, [0.2661275522, 0.2377097421], [0.4265059769, 0.6834559411], -3.9060349069)
    for ask in (
        lambda: post.predict(far, noise=True),
        lambda: post.band(far, noise=True),
        lambda: gp.predict(far, pred_noise=True),
        lambda: gp.conditional("f", far, pred_noise=True),
    ):
        with model, pytest.raises(ValueError, match="sigma_new"):
            ask()
    assert_allclose(post.predict(far, noise=True, sigma_new=[1, 2, 3])["sd"] ** 2, [2, 5, 10])
    assert_allclose(gp.predict(far, diag=True, pred_noise=True, sigma_new=2)[1], 5)


def test_the_mean_function_is_added_back_everywhere(make):
    gp, mean = make(mean_func=pm.gp.mean.Linear(2, 10)), [0.3380516829, 5.4125106059]
    with in_model(gp) as model:
        assert logp(model) == pytest.approx(-154.696563863)
        f = gp.conditional("f", XNEW, shape=(4000, 2))
    post = gp.posterior()
    check(post, mean, SD, -154.696563863)
    assert_allclose(gp.predict(XNEW)[0], mean)
    assert_allclose(post.band(XNEW)["upper"], mean + 1.959963984540 * SD)
    for draws in (post.draw(XNEW, 4000, random_seed=1), pm.draw(f, random_seed=1, mode=QUICK)):
        assert_draws_follow(draws, mean, post.covariance(XNEW).values)


def test_a_summand_is_conditioned_through_the_whole_sum():
    mean, sd = [0.1250233054, 0.2312042526], [0.6060525406, 0.7065545159]
    part = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1))
    total = part + pmgp.ConjugateGP(cov_func=0.25 * C.ExpQuad(1, ls=3))
    in_model(total)
    check(total.posterior().component(part), mean, sd, None)
    for given in ({"gp": total}, {"gp": total, "X": X[:, None], "y": Y, "sigma": 0.2}):
        assert_allclose(
            part.predict(XNEW, diag=True, given=given), [mean, np.square(sd)], atol=1e-9
        )


def test_every_key_of_given_is_used_or_refused(make):
    gp = make()
    in_model(gp)
    assert_allclose(gp.predict(XNEW, given={"y": 2 * Y})[0], 2 * MEAN)
    assert_allclose(gp.predict(XNEW, given={"sigma": 0})[0], [0.2421482040, 0.3035938756])
    assert_allclose(gp.predict(XNEW + 5, given={"X": X + 5})[0], MEAN)
    with pytest.raises(ValueError, match="noise"):
        gp.predict(XNEW, given={"noise": 0.1})
    with pytest.raises(ValueError, match=r"lacks \['X', 'sigma'\]"):
        make().predict(XNEW, given={"y": Y})


def test_nothing_outlives_the_data_that_it_came_from(make):
    gp = make()
    with pm.Model() as model:
        gp.marginal_likelihood("y", pm.Data("X", X[::-1, None]), pm.Data("values", Y[::-1]), 0.2)
        density = model.compile_fn(model.observedlogp, mode=QUICK)
        assert density({}) == pytest.approx(EVIDENCE)
        before = gp.posterior()
        pm.set_data({"X": [[0.0], [2]], "values": [1.0, 2]})
    assert density({}) == pytest.approx(-4.0528981689)
    assert_allclose(gp.predict(XNEW)[0], [1.0512025323, 0.9076008804])
    check(before)


def test_nan_in_y_is_a_reported_missing_row(make):
    gp = make()
    model = pm.Model(coords={"row": list("abc")})
    with model, pytest.warns(pmgp.MissingDataWarning, match="1 of the 3"):
        gp.marginal_likelihood("y", X, [1, np.nan, 0.3], 0.2, dims="row")
    assert not model.free_RVs
    assert logp(model) == pytest.approx(-2.3816979389)
    check(gp.posterior(), [0.7741883795, 0.2087613718], [0.6327503696, 0.6382081416], -2.3816979389)


def test_order_and_ties_give_the_users_order_and_a_finite_gradient(make):
    rows, values = [1, 0, 2.5, 1], [-0.5, 1, 0.3, -0.1]
    post = make().condition(rows, values, 0.2)
    assert post.log_evidence() == pytest.approx(-4.2579336007)
    assert_allclose(post.predict([3, 0.5, 3])["mean"], [0.2682257375, 0.3329812136, 0.2682257375])
    with pm.Model() as model:
        make(cov_func=C.Matern32(1, ls=pm.Normal("ls", 1))).marginal_likelihood(
            "y", rows, values, 0.2
        )
    assert logp_and_gradient(model)(1.0)[1] == pytest.approx(-0.479617, abs=1e-6)


def test_unix_seconds_change_nothing(make):
    check(make().condition(X + 1.7e9, Y, 0.2), Xnew=XNEW + 1.7e9)
    assert logp(in_model(make(), X + 1.7e9)) == pytest.approx(EVIDENCE)


@pytest.mark.parametrize("solver", ["low_rank", "state_space", "dense"])
def test_periodic_keeps_pymcs_meaning(solver):
    post = pmgp.ConjugateGP(cov_func=C.Periodic(1, period=4, ls=1), solver=solver).condition(
        [0], [1], 1
    )
    assert 2 * post.predict([1])["mean"].item() == pytest.approx(0.7788007831)


@pytest.mark.parametrize("solver", ["auto", "dense"])
def test_rounding_never_makes_a_variance_negative(solver):
    gp = pmgp.ConjugateGP(cov_func=C.Polynomial(1, c=0, d=2, offset=1), solver=solver)
    found = gp.condition(np.arange(5), 1 + np.arange(5) ** 2, 1e-6).predict([2.5])
    assert found["mean"].item() == pytest.approx(7.25)
    assert 0 <= found["sd"].item() <= 1e-5


def test_a_clearly_negative_variance_raises():
    class Box(C.Stationary):
        def full_from_distance(self, dist, squared=False):
            return 1.0 * (dist < 1)

    post = pmgp.ConjugateGP(cov_func=Box(1, ls=1)).condition([0, 1.5], [1, 1], 0.1)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        post.predict([0.75])


@pytest.mark.parametrize("kernel", [C.ExpQuad(1, ls=1), C.Matern52(1, ls=30)])
def test_draws_on_a_fine_grid_are_finite_and_right(kernel):
    post, grid = (
        pmgp.ConjugateGP(cov_func=1e12 * kernel).condition(X, 1e6 * Y, 2e5),
        np.linspace(0, 3, 100),
    )
    draws = post.draw(grid, 4000, random_seed=1)
    assert_draws_follow(draws, post.predict(grid)["mean"].values, post.covariance(grid).values)


def test_a_trace_gives_the_exact_mixture_and_is_refused_as_a_point(make):
    with pm.Model():
        gp = make(cov_func=C.Matern32(1, ls=pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", X, Y, 0.2)
    idata = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"ls": (("chain", "draw"), [[0.3, 3]])})}
    )
    post = gp.posterior(idata)
    check(post, [0.1711945993], [0.6901620737], None, [0.5])
    assert_allclose(
        post.band([0.5])[["lower", "upper"]].to_dataarray(),
        [[-1.4683045326], [1.6724190135]],
        atol=1e-9,
    )
    with pytest.raises(TypeError, match=r"gp\.posterior\(idata\)"):
        gp.predict(XNEW, point=idata)


def test_leave_one_out_has_a_term_for_each_row(make):
    found = make().condition(X, Y, 0.2).leave_one_out()["log_density"].squeeze()
    assert_allclose(found, [-1.7865464985, -1.4624896997, -1.0372172390])


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_state_space_predictions_need_memory_in_proportion_to_n_plus_m():
    t = np.linspace(0, 5000, 100_000)
    gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1))
    with in_model(gp, t, np.sin(t)) as model:
        f, post = gp.conditional("f", t + 0.01), gp.posterior()
    assert peak_bytes(lambda: (post.band(t + 0.01), post.draw(t + 0.01))) < 200e6
    assert peak_bytes(lambda: pm.draw([f, model["y"]], mode=QUICK)) < 200e6


def test_dense_pointwise_results_never_form_the_covariance():
    t = np.linspace(0, 5, 300)
    post = pmgp.ConjugateGP(cov_func=C.ExpQuad(1, ls=1)).condition(t, np.sin(t), 0.1)
    assert peak_bytes(lambda: post.band(np.linspace(0, 5, 100_000))) < 150e6


def restore(payload):
    model, gp, post = cloudpickle.loads(payload)
    means = [
        each.predict(XNEW)["mean"].values
        for each in (post, gp.posterior(), gp.condition(X, Y, 0.2))
    ]
    return float(logp(model)), means


def test_pickles_work_here_and_in_a_spawned_process():
    gp = pmgp.ConjugateGP(cov_func=C.Matern32(1, ls=1))
    payload = cloudpickle.dumps((in_model(gp), gp, gp.posterior()))
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        there = pool.submit(restore, payload).result()
    for evidence, means in (restore(payload), there):
        assert evidence == pytest.approx(EVIDENCE)
        assert_allclose(means, [MEAN] * 3)
