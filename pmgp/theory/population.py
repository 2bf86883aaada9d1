"""The two GPs that describe a posterior at large n, and the coverage that they imply."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from pmgp.cov import Mercer
from pmgp.cov.arguments import count, fixed_inputs
from pmgp.theory.arguments import check_rows, normal_quantile, number
from pmgp.theory.smoothing import shrinkage, smoothing_operator
from pmgp.theory.spectrum import Function, Spectrum

_GRID_POINTS = 512
_BLOCK_DRAWS = 1000
_MAX_ENTRIES = 10**8


def _noise_variance(sigma: float, n: int) -> float:
    return number("sigma", sigma) ** 2 / number("n", n)


def population_posterior(spectrum: Spectrum, lam: float, sigma: float, n: int) -> Mercer:
    """Give ``(σ²/n) Σ νⱼ ψⱼ ψⱼ``, the covariance of the posterior around its mean.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> kernel = population_posterior(periodic_sobolev_spectrum(2), lam=1e-3, sigma=0.1, n=200)
    >>> np.sqrt(kernel([0.5], diag=True).eval(mode="FAST_COMPILE")).round(6)
    array([0.024991])
    """
    return spectrum.kernel(_noise_variance(sigma, n) * shrinkage(spectrum, lam))


def population_sampling(spectrum: Spectrum, lam: float, sigma: float, n: int) -> Mercer:
    """Give ``(σ²/n) Σ νⱼ² ψⱼ ψⱼ``, the covariance of the posterior mean over repeated data.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> kernel = population_sampling(periodic_sobolev_spectrum(2), lam=1e-3, sigma=0.1, n=200)
    >>> np.sqrt(kernel([0.5], diag=True).eval(mode="FAST_COMPILE")).round(6)
    array([0.021641])
    """
    return spectrum.kernel(_noise_variance(sigma, n) * shrinkage(spectrum, lam) ** 2)


def _population_factors(
    spectrum: Spectrum, lam: float, sigma: float, n: int, Xnew: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give F with covariance F Fᵀ at ``Xnew``, for the posterior and for the sampling GP."""
    factors = shrinkage(spectrum, lam)
    if len(Xnew) * len(factors) > _MAX_ENTRIES:
        raise ValueError(
            f"{len(Xnew):,} points by {len(factors):,} eigenfunctions is over {_MAX_ENTRIES:,} "
            "values. Pass fewer rows in Xnew, or use a smaller n_terms."
        )
    scaled = np.sqrt(_noise_variance(sigma, n)) * spectrum.eigenfunctions(Xnew)
    return scaled * np.sqrt(factors), scaled * factors


def _bias(truth: Function | None, spectrum: Spectrum, lam: float, Xnew: np.ndarray) -> np.ndarray:
    """Give F truth − truth. Only the smoothed part is a series, since it converges quickly."""
    if truth is None:
        return np.zeros(len(Xnew))
    smoothed = smoothing_operator(spectrum.coefficients(truth, "truth"), spectrum, lam)
    return spectrum.values(smoothed, Xnew) - spectrum.values(truth, Xnew, "truth")


def pointwise_coverage(
    spectrum: Spectrum,
    lam: float,
    sigma: float,
    n: int,
    Xnew: ArrayLike,
    truth: Function | None = None,
    prob: float = 0.95,
) -> np.ndarray:
    """Give the population-level coverage of a pointwise band, at each row of ``Xnew``.

    It is ``Φ((z√v − b)/s) − Φ((−z√v − b)/s)``, with v from `population_posterior`, s² from
    `population_sampling`, and the bias ``b = −P truth``, or zero if no truth is given.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> spectrum, kink = periodic_sobolev_spectrum(2), lambda x: np.abs(x - 0.5)
    >>> pointwise_coverage(spectrum, 1e-3, 0.1, 200, [0.3, 0.5], truth=kink).round(3)
    array([0.976, 0.911])
    """
    z, Xnew = normal_quantile(prob), fixed_inputs(Xnew, spectrum.input_dim, "Xnew")
    posterior, sampling = _population_factors(spectrum, lam, sigma, n, Xnew)
    half_width, spread = z * np.linalg.norm(posterior, axis=1), np.linalg.norm(sampling, axis=1)
    bias = np.abs(_bias(truth, spectrum, lam, Xnew))
    # Where the prior pins f, as Brownian motion does at zero, the band is a single value.
    pinned = spread == 0
    spread[pinned] = 1
    upper, lower = (stats.norm.cdf((edge - bias) / spread) for edge in (half_width, -half_width))
    return np.where(pinned, bias == 0, upper - lower)


class SimultaneousCoverage(NamedTuple):
    """The result of `simultaneous_coverage`, with the Monte Carlo error of ``coverage``.

    Examples
    --------
    >>> SimultaneousCoverage._fields
    ('coverage', 'standard_error', 'half_width')
    """

    coverage: float
    standard_error: float
    half_width: float


def _suprema(
    factor: np.ndarray, mean: np.ndarray | float, draws: int, rng: np.random.Generator
) -> np.ndarray:
    root = np.linalg.qr(factor.T, mode="r")  # no more normals than points
    sizes = np.diff([*range(0, draws, _BLOCK_DRAWS), draws])
    paths = (mean + rng.standard_normal((size, len(root))) @ root for size in sizes)
    return np.concatenate([np.abs(block).max(axis=1) for block in paths])


def simultaneous_coverage(
    spectrum: Spectrum,
    lam: float,
    sigma: float = 1.0,
    n: int = 1,
    Xnew: ArrayLike | None = None,
    truth: Function | None = None,
    prob: float = 0.95,
    draws: int = 20_000,
    random_seed: int | np.random.Generator | None = None,
) -> SimultaneousCoverage:
    """Simulate the population-level coverage of a simultaneous band of constant width.

    The half-width is the ``prob`` quantile of the supremum of ``|population_posterior|``. The
    coverage is the chance that `population_sampling`, plus the bias, stays inside it.

    Parameters
    ----------
    spectrum : Spectrum
        Eigenvalues and eigenfunctions of the kernel.
    lam : float
        The penalty λ.
    sigma, n : float and int
        Noise sd and sample size. With no ``truth`` they only scale the half-width.
    Xnew : array, optional
        Where the band must hold. The default is 512 of the spectrum's quadrature nodes, spread
        evenly through them.
    truth : callable or array, optional
        The true function. Without it, the bias is taken as zero.
    prob : float
        The band's nominal level.
    draws : int
        Number of draws of each GP.
    random_seed : int or Generator, optional
        Seed for the draws.

    Examples
    --------
    >>> from pmgp.theory import periodic_sobolev_spectrum
    >>> spectrum = periodic_sobolev_spectrum(alpha=2, n_terms=50)
    >>> 0.98 < simultaneous_coverage(spectrum, lam=1e-3, random_seed=1).coverage < 1
    True
    """
    prob, draws = number("prob", prob, below=1), count("draws", draws, most=10**8)
    if draws * min(prob, 1 - prob) < 10:
        raise ValueError(f"{draws} draws cannot locate the {prob} quantile. Pass more draws.")
    if Xnew is None:
        rows = np.linspace(0, len(spectrum.nodes) - 1, _GRID_POINTS).round().astype(int)
        Xnew = spectrum.nodes[np.unique(rows)]
    Xnew = check_rows("Xnew", fixed_inputs(Xnew, spectrum.input_dim, "Xnew"))
    posterior, sampling = _population_factors(spectrum, lam, sigma, n, Xnew)
    bias, rng = _bias(truth, spectrum, lam, Xnew), np.random.default_rng(random_seed)

    # The half-width is itself simulated: carry its error through to the coverage.
    levels = prob + np.sqrt(prob * (1 - prob) / draws) * np.array([-1, 0, 1])
    half_widths = np.quantile(_suprema(posterior, 0.0, draws, rng), levels)
    errors = _suprema(sampling, bias, draws, rng)
    low, coverage, high = (np.mean(errors <= half_width) for half_width in half_widths)
    variance = max(coverage * (1 - coverage), 1 / draws) / draws + ((high - low) / 2) ** 2
    return SimultaneousCoverage(float(coverage), float(np.sqrt(variance)), float(half_widths[1]))
