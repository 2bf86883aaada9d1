"""`Rotated` is its kernel on turned inputs, in every result."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pmgp
from pmgp import cov

C, ANGLE = pm.gp.cov, 0.6
TURN = np.array([[np.cos(ANGLE), -np.sin(ANGLE), 0], [np.sin(ANGLE), np.cos(ANGLE), 0], [0, 0, 1]])
X = np.column_stack([np.random.default_rng(0).uniform(0, 3, (24, 2)), np.arange(24) % 2])
Y, NEW = np.sin(X[:, 0] + X[:, 1]), X[:3] + np.array([0.2, -0.1, 0])


def plane(kind=C.Matern52):
    return kind(3, [2.0, 0.7], active_dims=[0, 1])


class Own(C.Matern52):
    pass


KERNELS = {
    "one": lambda turn: turn(plane()),
    "opaque": lambda turn: turn(plane(Own)),
    "sum": lambda turn: turn(2 * plane(C.ExpQuad) * C.Cosine(3, 4, active_dims=[1]) + plane() + 1),
    "with_time": lambda turn: turn(plane()) * C.Matern12(3, 2.0, active_dims=[2]),
    "by_group": lambda turn: cov.ByGroup(turn(plane()), 2, ls=np.array([1.0, 1.5])),
}


def pair(name, sigma=0.1, **options):
    turned = KERNELS[name](lambda kernel: cov.Rotated(kernel, ANGLE))
    return (
        pmgp.ConjugateGP(cov_func=turned, **options).condition(X, Y, sigma),
        pmgp.ConjugateGP(cov_func=KERNELS[name](lambda x: x)).condition(X @ TURN, Y, sigma),
    )


@pytest.mark.parametrize("name", KERNELS)
def test_results_are_those_on_turned_inputs(name):
    post, plain = pair(name)
    assert_allclose(post.log_evidence(), plain.log_evidence())
    assert_allclose(post.covariance(NEW), plain.covariance(NEW @ TURN), atol=1e-12)


def test_derivatives_and_integrals_run_along_the_columns_as_given():
    post, step = pair("sum")[0], np.array([0, 1e-5, 0])
    above, below = (post.predict(NEW + side * step)["mean"].values for side in (1, -1))
    assert_allclose(post.derivative(1).predict(NEW)["mean"], (above - below) / 2e-5, rtol=1e-6)
    nodes, weights = np.polynomial.legendre.leggauss(80)
    line = post.total(np.column_stack([1 + nodes, np.ones((80, 2))]), weights)
    found = post.integral(0, 2, dim=0, at={1: 1, 2: 1})
    assert_allclose([found["mean"].item(), found["sd"].item()], [line["mean"], line["sd"]], 1e-5)


def test_vecchia_takes_it():
    post, plain = pair("one", solver=pmgp.Vecchia(neighbors=30))
    assert_allclose(post.log_evidence(), plain.log_evidence(), rtol=1e-6)


def test_double_doubles_take_it():
    smooth = C.ExpQuad(3, [30.0, 20.0], active_dims=[0, 1])
    turned, plain = (
        pmgp.ConjugateGP(cov_func=kernel, solver="dense").condition(inputs, X[:, 0], 1e-7)
        for kernel, inputs in ((cov.Rotated(smooth, ANGLE), X), (smooth, X @ TURN))
    )
    assert_allclose(turned.log_evidence(), plain.log_evidence(), rtol=1e-7)


def test_it_keeps_the_names_of_its_columns():
    kernel = cov.Rotated(cov.Matern(2, 2.5, [2.0, 0.7], active_dims=["east", "north"]), ANGLE)
    frame = pd.DataFrame({"north": X[:, 1], "east": X[:, 0]})
    post = pmgp.ConjugateGP(cov_func=kernel).condition(frame, Y, 0.1)
    assert_allclose(post.log_evidence(), pair("one")[1].log_evidence())


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (C.Matern32(3, 1.0), "reads 3"),
        (C.Linear(2, 0.0), "Linear is not one"),
        (2 * cov.Term(C.Matern32(2, 1.0), ["a", "b"]), "Put the Term outside"),
    ],
)
def test_other_kernels_are_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        cov.Rotated(kernel, 0.3)
