"""Recorded NumPy code against the same code run plainly."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from pmgp.jit import lapack, replay
from pmgp.jit.arrays import DOUBLE, all_finite, log_sum, pinned, sums_by
from pmgp.jit.compiled import Compiled

KEYS = itertools.count(1)


class Replayed:
    def __init__(self, function, steady=(False, False)):
        self.function, self.steady, self.key, self.calls = function, steady, next(KEYS) << 40, 0

    def counted(self, *arrays):
        self.calls += 1
        return [self.function(*arrays)]

    def check(self, *arrays):
        """Return how often Python ran."""
        expected, self.calls = self.function(*arrays), 0
        [found] = replay.run(self.key, self.counted, arrays, self.steady, [np.shape(expected)])
        assert_allclose(found, expected, rtol=1e-12, atol=1e-12)
        return self.calls


def shifted(a, b):
    out = DOUBLE.copy(a)
    out[1:] = out[:-1]
    out[[0, -1], 0] += b[0, 0]
    out[:, ::-1] *= b
    return out


def scalar_is_a_copy(a, b):
    out = DOUBLE.copy(a)
    first = out[0, 0]
    out[0, 0] = 7.0
    return out + first


FORMULAS = {
    "arithmetic": lambda a, b: (1 - a / 3) * b**3 + 2 / (1 + b**2) - abs(-a) ** 0.5,
    "broadcast": lambda a, b: (a[:, None, :] * b[None, :, ::-1]).sum(axis=1) + a.T.sum(axis=1),
    "functions": lambda a, b: np.exp(-(a**2)) + special.digamma(b**2 + 0.1) * np.fmod(a, 0.3),
    "truth values": lambda a, b: a * (a < b) + b * ~(a <= 0) + (a != b),
    "products": lambda a, b: a @ b.T @ a + a @ (a.T @ a) + (b @ b.T) @ b + a @ a[0][:, None],
    "vectors": lambda a, b: a[0] @ b[0] + a[:, 0] @ b + np.einsum("ij,ij->j", a, b),
    "picking": lambda a, b: np.hstack([a[::-1][[0, -1, 0]], np.tile(b[:1], (3, 2))]).T.reshape(-1),
    "extremes": lambda a, b: a * a.min() + b.T.max() + log_sum(b**2),
    "sums by code": lambda a, b: sums_by(np.arange(len(a)) % 2, a * b, 2),
    "overlapping writes": shifted,
    "scalars": scalar_is_a_copy,
    "eigenvalues": lambda a, b: lapack.eigh(a @ a.T)[0],
    "qr": lambda a, b: np.matmul(*lapack.qr(np.vstack([a, np.eye(a.shape[1])]))),
}


@pytest.mark.parametrize("name", FORMULAS)
@given(
    rows=st.integers(1, 12),
    columns=st.integers(1, 12),
    order=st.sampled_from("CF"),
    seed=st.integers(0, 99),
)
def test_a_replay_gives_what_numpy_gives_for_other_values(name, rows, columns, order, seed):
    replayed, rng = Replayed(FORMULAS[name]), np.random.default_rng(seed)
    for python_calls in (1, 0):
        a, b = (np.array(rng.normal(size=(rows, columns)), order=order) for _ in "ab")
        assert replayed.check(a, b) == python_calls


def test_each_branch_is_recorded_once_and_never_taken_for_the_other():
    def branching(a, b):
        if not all_finite(a):
            return np.zeros(3)
        return a + b if a.sum() > 0 else a * pinned(b)

    replayed, a, b = Replayed(branching), np.ones(3), np.arange(3.0)
    cases = [(a, b), (-a, b), (2 * a, -b), (-2 * a, b), (-a, -b), (a * np.nan, b), (a * np.inf, a)]
    assert [replayed.check(*each) for each in cases] == [1, 1, 0, 0, 1, 1, 0]


def test_any_change_in_steady_data_is_noticed():
    replayed, data = Replayed(lambda a, b: a * np.sort(b), (False, True)), np.arange(50.0)
    assert [replayed.check(np.array(x), data) for x in (1.0, 2.0)] == [1, 0]
    for place in range(len(data)):
        data[place] += 1e-3
        assert replayed.check(np.array(3.0), data) == 1


@Compiled
def double_into(source, out):
    for i in range(out.size):
        out[i] = 2 * source[i]


def into_a_constant(a, b):
    double_into(a, out := np.zeros(3))
    return out + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.sort(a),
        lambda a, b: b * float(a[0]),
        lambda a, b: np.array([a[0], b[0]]),
        lambda a, b: np.add(a, b, out=np.zeros(3)),
        into_a_constant,
    ],
)
def test_what_cannot_be_recorded_runs_in_numpy_and_is_not_tried_again(function):
    replayed, values = Replayed(function), np.random.default_rng(0).normal(size=(3, 2, 3))
    assert [replayed.check(*each) for each in values] == [2, 1, 1]


def test_memory_is_bounded_while_threads_replay_and_drop_each_others_programs(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_BYTES", 300_000)
    key = next(KEYS) << 40

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(150):
            a, b = rng.normal(size=2000), np.full(2000, float(rng.integers(4)))
            [found] = replay.run(key, lambda a, b: [a * b + 1], [a, b], [False, True], [a.shape])
            assert_allclose(found, a * b + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    work(5)
    assert replay._PROGRAMS.size <= 300_000
