import numpy as np
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

from pmgp.cov import Features, IntegratedBrownian
from tests.cov.cases import evaluate


def test_integrated_brownian_plus_a_line_is_the_smoothing_spline():
    x, y = np.sort(np.random.default_rng(0).uniform(0, 3, 30)), np.sin(np.arange(30.0))
    grid, penalty = np.linspace(x[0], x[-1], 50), 0.05
    kernel = IntegratedBrownian(1) + Features(1, lambda X: X ** np.arange(2), 1e6)
    K, cross = evaluate([kernel(x), kernel(grid, x)])
    mean = cross @ np.linalg.solve(K + penalty * np.eye(30), y)
    assert_allclose(mean, make_smoothing_spline(x, y, lam=penalty)(grid), atol=1e-5)
