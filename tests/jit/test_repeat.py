"""A loop that is recorded once, and its share of the cores."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pmgp.jit import cores
from pmgp.jit.control_flow import repeat
from pmgp.solvers.vecchia.loops import store_row


def test_only_a_turn_that_takes_another_path_comes_back_to_python():
    calls, out = [], np.zeros((100, 1))

    def body(turn, out):
        calls.append(1)
        store_row(turn, -turn if turn == 57 else 2 * turn, out)

    repeat(100, 0.01, body, out)
    assert len(calls) == 2
    assert_array_equal(out[:, 0], [-57 if i == 57 else 2 * i for i in range(100)])


def test_an_error_on_a_helper_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(cores, "free_cores", lambda: 2)

    def work(pieces):
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        cores.share_out(100, 1.0, work)


def test_chains_share_the_cores_and_the_users_limit_holds(monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cores, "_CALLERS", {})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    inside, done = threading.Event(), threading.Event()

    def work(pieces):
        inside.set()
        done.wait()

    assert cores.free_cores() == 8
    (chain := threading.Thread(target=cores.share_out, args=(1, 1e-3, work))).start()
    inside.wait()
    beside = cores.free_cores()
    done.set()
    chain.join()
    assert beside == 4
    monkeypatch.setattr(cores, "_RECENT_SECONDS", -1.0)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert cores.free_cores() == 3
