from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from threadpoolctl import threadpool_info, threadpool_limits

from pmgp.graphs.host_op import HostOp


class BlasThreads(HostOp):
    def make_node(self, x):
        return Apply(self, [x], [pt.dvector()])

    def compute(self, x):
        return [
            np.array(
                [p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"], float
            )
        ]


def test_calls_from_worker_threads_get_one_blas_thread_and_give_the_rest_back():
    x = pt.dscalar()
    function = pytensor.function([x], BlasThreads()(x), mode="NUMBA")
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        assert set(pool.submit(function, 0).result()) == {1}
        assert set(function(0)) == {2}
