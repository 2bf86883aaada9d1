"""What rests on other libraries' insides: LAPACK's signatures, thread limits, unrolled code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import pmgp
from pmgp.jit import threads, unroll
from pmgp.jit.arrays import log_sum
from pmgp.jit.fortran import INFO, LapackCalls
from pmgp.jit.lapack import Blocks
from pmgp.solvers.state_space import kalman, tangents
from tests.oracle import Kernels, Oracle, logp_and_gradient, slopes


@pytest.mark.parametrize(
    "arguments",
    [
        ("L", 3, (0, 0), 3),
        ("L", 3.0, (0, 0), 3, INFO),
        (3, "L", (0, 0), 3, INFO),
        ("L", 2**31, (0, 0), 3, INFO),
    ],
)
def test_a_lapack_call_that_does_not_fit_its_signature_is_refused(arguments):
    with pytest.raises((TypeError, ValueError)):
        LapackCalls("dpotrf", *arguments)


@pytest.mark.parametrize("sizes", [[1, 2, 3, 4, 5, 9, 48], [112, 1, 7], [113, 2]])
def test_blocks_are_inverted_by_either_method(sizes):
    rng, blocks = np.random.default_rng(0), Blocks(np.array(sizes))
    matrices = [np.cov(rng.normal(size=(n, 2 * n + 2))).reshape(n, n) for n in sizes]
    buffer = np.concatenate(matrices, axis=None)
    assert blocks.factor(buffer)
    blocks.invert(buffer)
    for K, found in zip(matrices, np.split(buffer, blocks.offsets[1:]), strict=True):
        assert_allclose(np.triu(found.reshape(K.shape)), np.triu(np.linalg.inv(K)), atol=1e-11)


def test_a_sum_of_logarithms_neither_overflows_nor_underflows():
    values = 10.0 ** np.random.default_rng(0).choice([-300, -49, -3, 0.1, 49, 99, 300], 1003)
    assert log_sum(values) == pytest.approx(float(mpmath.log(mpmath.fprod(values))), rel=1e-13)


class LikeMKL:
    """A library whose limit holds only for the thread that set it."""

    internal_api = "mkl"

    def __init__(self):
        self.own = threading.local()

    def get_num_threads(self):
        return getattr(self.own, "count", 8)

    def set_num_threads(self, count):
        self.own.count = count


def test_a_limit_that_goes_by_thread_is_taken_and_given_back_by_each():
    limit, library, both_inside = threads._OneBlasThread(), LikeMKL(), threading.Barrier(2)
    limit.libraries = [library]

    def work(_):
        with limit:
            both_inside.wait(5)
            inside = library.get_num_threads()
        return inside, library.get_num_threads()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [(1, 8)] * 2


def test_replays_on_two_threads_agree_and_leave_the_thread_limit_as_it_was():
    X = np.random.default_rng(0).uniform(0, 5, (150, 2))
    with pm.Model() as model:
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(2, ls=pm.LogNormal("ls")))
        gp.marginal_likelihood("y", X, np.sin(X[:, 0]), 0.3)
    compiled, logs = logp_and_gradient(model, "NUMBA").vm.jit_fn, np.linspace(-1, 1, 100)

    def work(_):
        return [np.hstack(compiled(np.array(each))) for each in logs]

    with threadpool_limits(2), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, range(2))
        assert {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"} == {2}
    assert_allclose(first, second, rtol=1e-11)
    oracle = Oracle(Kernels(2).radial("Matern32", np.e, (0, 1)), X, np.sin(X[:, 0]), 0.3)
    assert first[-1][0] == pytest.approx(oracle.log_evidence(), rel=1e-10)


def test_plain_loops_run_where_unrolled_code_fails_to_compile(monkeypatch):
    def broken(*_):
        raise AttributeError("Numba has moved on.")

    monkeypatch.setattr(unroll, "Emitter", broken)
    monkeypatch.setattr("pmgp.jit.compiled.SOURCE_DIGEST", "not on the disk")
    monkeypatch.setattr(tangents, "_VARIANTS", {})
    for loop in (kalman.filter_rows, kalman.reverse_rows):
        monkeypatch.setattr(loop, "_unrolled", {})
    X = np.random.default_rng(8).uniform(0, 5, (20, 1))

    def expected(ls):
        return Oracle(Kernels().radial("Matern32", ls), X, np.sin(X[:, 0]), 0.3).log_evidence()

    with pytest.warns(RuntimeWarning, match="slower ones run"):
        with pm.Model() as model:
            gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.Normal("ls", 1, 0.01)))
            gp.marginal_likelihood("y", X, np.sin(X[:, 0]), 0.3)
        found = logp_and_gradient(model)(1.2)
    assert_allclose(found, [expected(1.2), slopes(expected, 1.2)], rtol=1e-7)
