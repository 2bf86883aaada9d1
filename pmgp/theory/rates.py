"""Rates and limits for eigenvalues that fall like j^(−2α)."""

from typing import Literal

import numpy as np
from scipy import stats

from pmgp.theory.arguments import normal_quantile, number, smoothness


def bandwidth(alpha: float, lam: float) -> float:
    """Give ``h = λ^(1/(2α))``, to which the width of the equivalent kernel is proportional.

    Examples
    --------
    >>> bandwidth(alpha=2, lam=1e-4)
    0.1
    """
    return number("lam", lam) ** (1 / (2 * smoothness(alpha)))


def optimal_lambda(
    alpha: float,
    n: int,
    sigma: float,
    loss: Literal["sup", "pointwise"] = "sup",
    constant: float = 1.0,
) -> float:
    """Give the λ that attains the minimax rate for a truth of smoothness α.

    It is ``constant · (σ² log n / n)^(2α/(2α+1))`` for the sup norm, and the same without
    ``log n`` for ``loss="pointwise"``. The theory fixes the rate and not the constant.

    Examples
    --------
    >>> round(optimal_lambda(alpha=1, n=1000, sigma=1.0, loss="pointwise"), 9)
    0.01
    """
    if loss not in ("sup", "pointwise"):
        raise ValueError(f'loss must be "sup" or "pointwise", not {loss!r}.')
    alpha, size = smoothness(alpha), number("n", n, above=1)
    variance = number("sigma", sigma) ** 2 / size * (np.log(size) if loss == "sup" else 1)
    return float(number("constant", constant) * variance ** (2 * alpha / (2 * alpha + 1)))


def minimax_rate(alpha: float, n: int) -> float:
    """Give ``(log n / n)^(α/(2α+1))``, the best order of sup-norm error at smoothness α.

    Examples
    --------
    >>> round(minimax_rate(alpha=2, n=1000), 4)
    0.1367
    """
    return float(np.sqrt(optimal_lambda(alpha, n, sigma=1.0)))


def limiting_coverage(alpha: float, prob: float = 0.95) -> float:
    """Give the large-n pointwise coverage of a band when the truth is smoother than the prior.

    It is ``2Φ(z √C) − 1`` with ``C = lim Σνⱼ / Σνⱼ² = 2α / (2α − 1)``: above ``prob``, below 1.

    Examples
    --------
    >>> round(limiting_coverage(alpha=2), 5)
    0.97637
    """
    variance_ratio = 1 / (1 - 0.5 / smoothness(alpha))
    return float(1 - 2 * stats.norm.sf(normal_quantile(prob) * np.sqrt(variance_ratio)))
