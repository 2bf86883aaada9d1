"""What ridge regression does to each eigenfunction. Operators return coefficients."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from pmgp.cov import Mercer
from pmgp.cov.arguments import fixed_inputs
from pmgp.theory.arguments import number, vector
from pmgp.theory.spectrum import Function, Spectrum

_TAIL_SHARE = 0.01


def shrinkage(spectrum: Spectrum, lam: float) -> np.ndarray:
    """Give ``νⱼ = μⱼ / (μⱼ + λ)``. Warn if the terms left out could add 1% to their sum.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> shrinkage(periodic_sobolev_spectrum(alpha=1), lam=1.0)[:5]
    array([0.5, 0.5, 0.5, 0.2, 0.2])
    """
    factors = spectrum.eigenvalues / (spectrum.eigenvalues + number("lam", lam))
    if spectrum.tail / lam > _TAIL_SHARE * factors.sum():
        warnings.warn(
            f"At lam={lam:g} the spectrum's terms give an effective dimension of "
            f"{factors.sum():.4g}, and those left out could add {spectrum.tail / lam:.3g}. "
            "Use a larger n_terms.",
            stacklevel=2,
        )
    return factors


def effective_dimension(spectrum: Spectrum, lam: float) -> float:
    """Give ``Σ νⱼ``. The terms left out add at most ``spectrum.tail / lam``.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> round(effective_dimension(periodic_sobolev_spectrum(alpha=2), lam=1e-3), 4)
    12.4911
    """
    return float(shrinkage(spectrum, lam).sum())


def lambda_inner_product(f: Function, g: Function, spectrum: Spectrum, lam: float) -> float:
    """Give ``⟨f, g⟩_λ = ⟨f, g⟩_L² + λ ⟨f, g⟩_H = Σ fⱼ gⱼ / νⱼ``.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> round(lambda_inner_product(np.ones_like, np.ones_like, periodic_sobolev_spectrum(2), 1), 9)
    2.0
    """
    factors = shrinkage(spectrum, lam)
    return float(np.sum(spectrum.coefficients(f) * spectrum.coefficients(g, "g") / factors))


def equivalent_kernel(spectrum: Spectrum, lam: float) -> Mercer:
    """Give ``K̃(s, t) = Σ νⱼ ψⱼ(s) ψⱼ(t)``, which reproduces under the λ inner product.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> kernel = equivalent_kernel(periodic_sobolev_spectrum(alpha=2), lam=1e-3)
    >>> kernel([0.3]).eval(mode="FAST_COMPILE").round(4)
    array([[12.4911]])
    """
    return spectrum.kernel(shrinkage(spectrum, lam))


def smoothing_operator(f: Function, spectrum: Spectrum, lam: float) -> np.ndarray:
    """Give the coefficients ``νⱼ fⱼ`` of ``F f = ∫ f(s) K̃(s, ·) ds``.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> smoothing_operator([4, 0, 0], periodic_sobolev_spectrum(9, n_terms=1), lam=3.0)
    array([1., 0., 0.])
    """
    return shrinkage(spectrum, lam) * spectrum.coefficients(f)


def bias_operator(f: Function, spectrum: Spectrum, lam: float) -> np.ndarray:
    """Give the coefficients ``(1 − νⱼ) fⱼ`` of ``P f = f − F f``.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> bias_operator([4, 0, 0], periodic_sobolev_spectrum(9, n_terms=1), lam=3.0)
    array([3., 0., 0.])
    """
    # 1 − νⱼ would cancel for a small λ.
    return number("lam", lam) / (spectrum.eigenvalues + lam) * spectrum.coefficients(f)


def sample_score(
    f: Function, X: ArrayLike, y: ArrayLike, spectrum: Spectrum, lam: float
) -> np.ndarray:
    """Give the coefficients of ``(1/n) Σ (yᵢ − f(Xᵢ)) K̃(Xᵢ, ·) − P f``: zero at the ridge fit.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> sample_score([1, 0, 0], [0.0], [1.0], periodic_sobolev_spectrum(9, n_terms=1), lam=1.0)
    array([-0.5,  0. ,  0. ])
    """
    factors, X = shrinkage(spectrum, lam), fixed_inputs(X, spectrum.input_dim)
    residuals = vector("y", y, len(X), "row") - spectrum.values(f, X)
    return factors * spectrum.weighted_sum(X, residuals / len(X)) - bias_operator(f, spectrum, lam)


def population_score(f: Function, truth: Function, spectrum: Spectrum, lam: float) -> np.ndarray:
    """Give the coefficients of ``F truth − f``, the mean of `sample_score` over data sets.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> population_score([1, 0, 0], [2, 0, 4], periodic_sobolev_spectrum(9, n_terms=1), lam=1.0)
    array([0., 0., 2.])
    """
    smoothed = smoothing_operator(spectrum.coefficients(truth, "truth"), spectrum, lam)
    return smoothed - spectrum.coefficients(f)
