import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmgp
from tests.oracle import QUICK

C, RNG = pm.gp.cov, np.random.default_rng(0)
AXES = [np.linspace(0, 3, 4)[:, None], RNG.random((3, 2))]
Y, KERNELS = RNG.normal(size=12), [C.Matern52(1, 1.2), 2 * C.ExpQuad(2, 0.7)]
K = np.kron(*(kernel(x).eval(mode=QUICK) for kernel, x in zip(KERNELS, AXES, strict=True)))
EXACT = stats.multivariate_normal(cov=K + 0.25 * np.eye(12)).logpdf(Y)


@pytest.mark.parametrize("how", ["keyword", "position", "data", "laplace"])
def test_a_kronecker_model_ports_with_one_word(how):
    with pm.Model() as model:
        gp = (pmgp.LaplaceGP if how == "laplace" else pmgp.ConjugateGP)(cov_funcs=KERNELS)
        if how == "position":
            gp.marginal_likelihood("y", AXES, Y, 0.5)
        elif how == "laplace":
            gp.observe("y", Xs=AXES, y=Y, likelihood=lambda f: pm.Normal.dist(f, 0.5))
        else:
            axes = [pm.Data("first", AXES[0]), AXES[1]] if how == "data" else AXES
            gp.marginal_likelihood("y", Xs=axes, y=Y, sigma=0.5)
    assert model.logp().eval(mode=QUICK) == pytest.approx(EXACT, rel=1e-9)


def test_a_latent_kronecker_model_has_the_grids_covariance():
    with pm.Model() as model:
        f = pmgp.LatentGP(cov_funcs=KERNELS).prior("f", Xs=AXES)
    root = np.array([f.eval({model["f_rotated_"]: z}, mode=QUICK) for z in np.eye(12)])
    assert_allclose(root.T @ root, K, atol=1e-5)


@pytest.mark.parametrize("kind", [pmgp.ConjugateGP, pmgp.LatentGP, pmgp.LaplaceGP])
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"m": [20], "c": 1.5}, "HSGP.*pmgp.sample.*HilbertSpace"),
        ({"approx": "FITC"}, "MarginalApprox.*InducingPoints"),
        ({"nu": 3}, "TP.*InverseGamma"),
        ({"cov_funcs": KERNELS}, "either cov_func"),
        ({"covariance": 1}, "unexpected keyword argument 'covariance'"),
    ],
)
def test_another_classs_arguments_get_what_to_write(kind, given, advice):
    with pytest.raises(TypeError, match=advice):
        kind(cov_func=KERNELS[0], **given)


def test_bad_inputs_are_named_and_change_nothing():
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_funcs=KERNELS)
        for given, message in [
            ({"Xs": AXES, "Xu": AXES[0]}, "InducingPoints"),
            ({"Xs": AXES[:1]}, "Xs has 1 axes"),
            ({}, "either the inputs X"),
            ({"Xs": AXES, "sigma": None}, "sigma"),
            ({"Xs": AXES, "y": None}, r"\by\b"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                gp.marginal_likelihood("y", **{"y": Y, "sigma": 0.5} | given)
    assert not model.named_vars
