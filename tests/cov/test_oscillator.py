import mpmath
import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from pmgp.cov import DampedOscillator
from tests.cov.cases import evaluate

LAGS = np.array([0.0, 1e-9, 0.05, 0.11, 1.0, 7.0, 30.0, 2000.0])


def exact(damping, x):
    phase = mpmath.sqrt(1 - mpmath.mpf(damping) ** 2) * x
    decay = mpmath.mpf(damping) * x
    return (mpmath.exp(-decay) * (mpmath.cos(phase) + decay * mpmath.sinc(phase))).real


@pytest.mark.parametrize("damping", [1e-3, 0.5, 1 - 1e-4, 1 - 1e-13, 1, 1 + 1e-13, 1.0001, 2, 1e6])
def test_value_and_gradient_match_mpmath_through_critical_damping(damping):
    symbol = pytensor.shared(np.array(float(damping)))
    values = DampedOscillator(1, 2 * np.pi, symbol)(LAGS, [0.0])[:, 0]
    values, slope = evaluate([values, pytensor.grad(values.sum(), symbol)])
    with mpmath.workdps(50):
        assert_allclose(values, [float(exact(damping, x)) for x in LAGS], rtol=1e-11)
        expected = mpmath.diff(lambda z: sum(exact(z, x) for x in LAGS), damping)
    assert_allclose(slope, float(expected), rtol=1e-10, atol=1e-14)


def test_curvature_at_a_tie_is_the_squared_frequency():
    s = pytensor.shared(np.array(0.0))
    value = DampedOscillator(1, np.pi, 0.3)(s[None], [0.0])[0, 0]
    assert_allclose(evaluate(pytensor.grad(pytensor.grad(value, s), s)), -4)
