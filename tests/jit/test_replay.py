"""Recorded NumPy code against the same code run plainly."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from pmgp.jit import lapack, replay
from pmgp.jit.array_loops import UFUNCS
from pmgp.jit.arrays import DOUBLE, all_finite, log_sum, pinned, sums_by
from pmgp.jit.compiled import Compiled
from pmgp.jit.control_flow import while_true
from pmgp.jit.recording import is_recording

KEYS = itertools.count(1)


class Replayed:
    def __init__(self, function, steady=(False, False)):
        self.function, self.steady, self.key, self.calls = function, steady, next(KEYS), 0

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
    "diagonals": lambda a, b: np.einsum("kii->ki", a[:, :, None] * b[:, None, :]) + a,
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


def test_a_large_matrix_times_a_few_columns_replays():
    replayed, rng = Replayed(lambda a, b: a.T @ (a @ b)), np.random.default_rng(0)
    pairs = [(rng.normal(size=(900, 40)), rng.normal(size=(40, 3))) for _ in range(2)]
    assert [replayed.check(*each) for each in pairs] == [1, 0]


def test_each_branch_is_recorded_once_and_never_taken_for_the_other():
    def branching(a, b):
        if not all_finite(a):
            return np.zeros(3)
        return a + b if a.sum() > 0 else a * pinned(b)

    replayed, a, b = Replayed(branching), np.ones(3), np.arange(3.0)
    cases = [(a, b), (-a, b), (2 * a, -b), (-2 * a, b), (-a, -b), (a * np.nan, b), (a * np.inf, a)]
    assert [replayed.check(*each) for each in cases] == [1, 1, 0, 0, 1, 1, 0]


def test_many_points_in_one_call_take_each_branch_and_refusal_in_its_turn():
    calls, a, b = [], np.random.default_rng(0).normal(size=(60, 2, 3)), np.arange(3.0)[None]

    def formula(a, b):
        calls.append(1)
        return [np.sort(a) if a[0, 0] > 1.5 else a * b if a[0, 0] > 0 else a - b]

    [found] = replay.run_each(next(KEYS), formula, [a[::-1], b], [False, True], [(2, 3)])
    assert len(calls) <= 4 + np.sum(a[:, 0, 0] > 1.5)
    assert_allclose(found, [formula(each, b[0])[0] for each in a[::-1]])


def test_any_change_in_steady_data_is_noticed():
    replayed, data = Replayed(lambda a, b: a * np.sort(b), (False, True)), np.arange(50.0)
    assert [replayed.check(np.array(x), data) for x in (1.0, 2.0)] == [1, 0]
    for place in range(len(data)):
        data[place] += 1e-3
        assert replayed.check(np.array(3.0), data) == 1


@Compiled
def add_positive(source, out):
    for i in range(source.size):
        if source[i] > 0:
            out[i] += source[i]


def into_a_constant(size):
    def formula(a, b):
        add_positive(a, out := np.zeros(size))
        return out[:3] + b

    return formula


def refills_a_buffer(a, b):
    buffer, total = np.empty(3), 0.0
    for weight in (2.0, 5.0):
        buffer[:] = weight
        total = total + buffer * a
    return total


def changes_a_constant_afterwards(a, b):
    scaled = a * (weights := np.ones(3))
    weights += 1
    return scaled


def adds_to_a_scalar(a, b):
    first = total = a.sum()
    total += b[0]
    return a * first + total


def overwrites_an_item(a, b):
    own = a[:1] * 1.0
    before = own.item(), own.min()
    own[0] = 7.0
    return b * before[0] + before[1]


def writes_to_a_reshaped_transpose(a, b):
    table = (a[:, None] * b).T * 2.0
    table.reshape(-1)[1] = 7.0
    return table


def catches_the_refusal(a, b):
    try:
        return np.sort(a)
    except Exception:
        return b


def rebinds_in_a_loop(a, b):
    x = abs(a) + 1

    def double():
        nonlocal x
        x = 2 * x
        return x[0] < 50

    while_true(double)
    return x


def counts_in_a_loop(a, b):
    x, count = abs(a) + 1, np.zeros(1)

    def grow():
        count[:] += 1
        x[:] += count
        count[:] += 1
        return x[0] < 50

    while_true(grow)
    return x


@Compiled
def total_of(values):
    return values[0] + values[1]


HAZARDS = {
    "min along an axis": lambda a, b: (a[:, None] * b).min(0),
    "max along an axis": lambda a, b: np.max(a[:, None] * b, axis=1),
    "all of numbers": lambda a, b: b * np.all(a),
    "all along an axis": lambda a, b: np.all(a[:, None] < b, 0) * 1.0,
    "inverted any": lambda a, b: b * ~np.any(a > 0),
    "vstack of vectors": lambda a, b: np.vstack([a, b]),
    "negative axis": lambda a, b: np.concatenate([a[:, None], b[:, None]], -1),
    "sum of booleans": lambda a, b: ((a > 0) + (b > 0)) * 1.0,
    "product of booleans": lambda a, b: ((a > 0) @ (b > 0)) * a,
    "function of booleans": lambda a, b: np.exp(a > 0) * b,
    "boolean index": lambda a, b: a[True] * 2,
    "sum with a dtype": lambda a, b: np.sum(a, 0, int) * b,
    "implicit einsum": lambda a, b: np.einsum("i,j", a, b),
    "vdot of two shapes": lambda a, b: np.vdot(a[:, None], b[None]) * a,
    "vector times a stack": lambda a, b: a @ (a[:, None, None] * b[:, None] * b),
    "masked constant": lambda a, b: np.ma.filled(np.add(a, np.ma.masked_equal([1, 2, 3.0], 2)), 9),
    "sort": lambda a, b: np.sort(a),
    "float": lambda a, b: b * float(a[0]),
    "array of scalars": lambda a, b: np.array([a[0], b[0]]),
    "constant output": lambda a, b: np.add(a, b, out=np.zeros(3)),
    "whole numbers out": lambda a, b: np.arange(3),
    "float from compiled code": lambda a, b: b * total_of(a),
    "small constant written": into_a_constant(3),
    "large constant written": into_a_constant(10_000),
    **{
        each.__name__: each
        for each in (
            refills_a_buffer,
            changes_a_constant_afterwards,
            adds_to_a_scalar,
            overwrites_an_item,
            writes_to_a_reshaped_transpose,
            catches_the_refusal,
            rebinds_in_a_loop,
            counts_in_a_loop,
        )
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HAZARDS)
def test_code_that_could_replay_wrongly_gives_what_numpy_gives(name):
    replayed, values = Replayed(HAZARDS[name]), np.random.default_rng(0).normal(size=(6, 2, 3))
    # At the recorded point no entry is positive, so `add_positive` writes nothing.
    for a, b in (-abs(values[0]), *(3 * values), abs(values[0]), 0 * values[0]):
        replayed.check(a, b)


def test_a_refused_formula_is_not_recorded_again():
    replayed, values = Replayed(HAZARDS["sort"]), np.random.default_rng(0).normal(size=(3, 2, 3))
    assert [replayed.check(*each) for each in values] == [2, 1, 1]


@pytest.mark.parametrize(
    "other",
    [np.ma.masked_equal([1.0, 2, 3], 2), np.arange(3), np.float32([1, 2, 3]), np.ones((1, 3))],
)
def test_inputs_of_another_kind_never_meet_the_program(other):
    replayed = Replayed(lambda a, b: a.sum(axis=0) * b)
    replayed.check(np.ones(3), np.ones(3))
    assert replayed.check(other, np.ones(3)) == 1


@Compiled
def require_positive(values):
    if values[0] < 0:
        raise ValueError("negative")


@pytest.mark.parametrize("signs", [(1, -1), (-1, 1)])
def test_an_error_in_compiled_code_reaches_the_caller(signs):
    def formula(a):
        require_positive(a)
        return [a + 1]

    key = next(KEYS)
    for sign in 2 * signs:
        with pytest.raises(ValueError, match="negative") if sign < 0 else nullcontext():
            assert replay.run(key, formula, [np.full(1, 1.0 * sign)], [False], [(1,)]) == [2.0]


def test_an_error_that_only_the_recording_meets_is_shown():
    def formula(a, b):
        return a + b if isinstance(a, np.ndarray) else 1 / 0

    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        Replayed(formula).check(np.ones(3), np.ones(3))


def test_recorded_ufuncs_agree_with_numpy_at_the_edges():
    edges = np.array([0, 1e-300, 1e-9, 0.5, 1, 2.5, 3, 26, 705, 720, 750, 1e300, np.inf, np.nan])
    a, b = (each.ravel() for each in np.meshgrid(*[np.r_[edges, -edges]] * 2))
    for ufunc in UFUNCS:
        own = [a, b][: ufunc.nin]
        for inputs in ([np.ones_like(a)] * ufunc.nin, own):
            [found] = replay.run(
                id(ufunc), lambda *x, f=ufunc: [f(*x)], inputs, [0] * len(own), [a.shape]
            )
        with np.errstate(all="ignore"):
            assert_allclose(found, ufunc(*own), rtol=1e-12, atol=1e-309, err_msg=ufunc.__name__)


def overwritten(x, index, value):
    own = x.copy()
    own[index] = value
    return own


def in_place(x, y):
    own = x * 1.0
    own[::-1] += own
    own *= y
    return own


# Each takes square matrices to one of the same size, of doubles or of booleans.
ON_NUMBERS = [
    *(np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.matmul, in_place),
    lambda x, y: x / (1 + y**2),
    lambda x, y: np.exp(-abs(x)) + np.log1p(y * y) - np.tanh(x),
    lambda x, y: x.T - y[::-1] * 0.5,
    lambda x, y: x.sum(axis=0) * y + y.sum(axis=1, keepdims=True) - x.mean(),
    lambda x, y: x * y.min() + y[0, -1] * x.max(),
    lambda x, y: np.einsum("ij,ij->j", x, y) + np.diagonal(x)[:, None] + np.vdot(x, y),
    lambda x, y: np.concatenate([x[1:], y[:1]]) + np.hstack([y[:, -1:], x[:, :-1]]),
    lambda x, y: x.ravel()[::-1].reshape(y.shape) + y.take(np.arange(len(y)) // 2, axis=1),
    lambda x, y: overwritten(x, (slice(None), [0]), y[:, -1:]) + overwritten(y, 0, x[-1]),
    lambda x, y: x + y if x[0, 0] > 0.1 else x - y,
]
COMPARISONS = [np.less, np.greater_equal, np.not_equal, lambda x, y: abs(x) < 0.7]
ON_BOOLEANS = [np.add, np.multiply, np.bitwise_and, np.bitwise_or, lambda p, q: ~p == q.T]
ON_BOTH = [
    np.multiply,
    np.add,
    lambda p, x: np.where(p, x, -2.0),
    lambda p, x: x * p.all() + p.any(),
]


def applied(functions, *operands):
    return st.tuples(st.sampled_from(functions), *operands)


def grown(numbers):
    tests = applied(COMPARISONS, numbers, numbers)
    booleans = tests | applied(ON_BOOLEANS, tests, tests)
    return applied(ON_NUMBERS, numbers, numbers) | applied(ON_BOTH, booleans, numbers)


def evaluate(tree, leaves):
    if isinstance(tree, int):
        return leaves[tree]
    return tree[0](*(evaluate(each, leaves) for each in tree[1:]))


@settings(max_examples=150)
@given(
    tree=grown(st.recursive(st.integers(0, 2), grown, max_leaves=6)),
    size=st.sampled_from([1, 2, 5, 9]),
    seed=st.integers(0, 99),
)
def test_random_formulas_replay_as_numpy_runs_them_far_from_the_recorded_point(tree, size, seed):
    rng, key, recordings = np.random.default_rng(seed), next(KEYS), []
    data = rng.normal(size=(size, size))

    def formula(*leaves):
        recordings.append(is_recording())
        return [evaluate(tree, (*leaves[:2], leaves[0] * leaves[2]))]

    for scale in (1e-3, 1.0, -30.0, 5.0):
        inputs = [*(scale * rng.normal(size=(2, size, size))), data]
        [found] = replay.run(key, formula, inputs, [False, False, True], [data.shape])
        expected = evaluate(tree, (*inputs[:2], inputs[0] * data))
        assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * abs(expected).max())
    assert all(recordings)
    replay.run(key, formula, inputs, [False, False, True], [data.shape])
    assert len(recordings) <= 4


def test_memory_is_bounded_while_threads_replay_and_drop_each_others_programs(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_BYTES", 300_000)
    key = next(KEYS)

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
