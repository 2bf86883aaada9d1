"""Norms of ``f = Σ fⱼ ψⱼ``. Each sums over the spectrum's terms, so it bounds the norm below."""

import numpy as np

from pmgp.theory.arguments import number, smoothness
from pmgp.theory.spectrum import Function, Spectrum


def rkhs_norm(f: Function, spectrum: Spectrum) -> float:
    """Give ``‖f‖_H = (Σ fⱼ² / μⱼ)^(1/2)`` over the spectrum's terms.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> rkhs_norm([3, 0, 0, 1, 0], periodic_sobolev_spectrum(alpha=2, n_terms=2))
    5.0
    """
    return float(np.linalg.norm(spectrum.coefficients(f) / np.sqrt(spectrum.eigenvalues)))


def sobolev_norm(f: Function, spectrum: Spectrum, alpha: float) -> float:
    """Give ``(Σ j^(2α) fⱼ²)^(1/2)`` over the spectrum's terms, for α > 1/2.

    Examples
    --------
    >>> from pmgp.theory import brownian_spectrum
    >>> sobolev_norm([3, 2], brownian_spectrum(2), alpha=1)
    5.0
    """
    return float(np.linalg.norm(spectrum.orders ** smoothness(alpha) * spectrum.coefficients(f)))


def holder_norm(f: Function, spectrum: Spectrum, alpha: float) -> float:
    """Give the Hölder-type norm ``Σ j^α |fⱼ|`` over the spectrum's terms, for α > 0.

    Examples
    --------
    >>> from pmgp.theory import brownian_spectrum
    >>> holder_norm([3, -2], brownian_spectrum(2), alpha=1)
    7.0
    """
    return float(spectrum.orders ** number("alpha", alpha) @ np.abs(spectrum.coefficients(f)))
