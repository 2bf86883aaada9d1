"""A compiled graph's way back into Python, for a formula that cannot be replayed."""

from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from pmgp.graphs.formula import Formula
from pmgp.jit.recording import stop_recording

HELD = []


@dataclass(frozen=True)
class Scaled(Formula):
    def shapes(self, shapes):
        return [shapes[0], ()]

    def values(self, table, factor):
        stop_recording("This is to run in Python.")
        if factor < 0:
            raise LookupError("a negative factor")
        HELD.append(table)
        return table * factor, table.sum()


def compiled(ndim):
    table, factor = pt.tensor(dtype="float64", shape=(None,) * ndim), pt.dscalar()
    return pytensor.function([table, factor], Scaled()(table[::-1], factor), mode="NUMBA")


@pytest.mark.parametrize("shape", [(5,), (3, 4), (0, 4), (2, 3, 4)])
def test_python_gets_each_input_in_any_layout_and_may_keep_it(shape):
    function = compiled(len(shape))
    table = np.arange(1.0 * np.prod(shape)).reshape(shape[::-1]).T
    for factor in (2.0, 3.0):
        scaled, total = function(table, factor)
        assert_array_equal(scaled, factor * table[::-1])
        assert total == table.sum()
    if len(shape) < 3:
        assert not np.shares_memory(HELD[-1], table)


def test_an_exception_reaches_the_caller_and_the_next_call_works():
    function = compiled(1)
    with pytest.raises(LookupError, match="a negative factor"):
        function(np.ones(2), -1.0)
    assert function(np.ones(2), 1.0)[1] == 2
