"""Mercer eigenvalues and eigenfunctions: ``K(s, t) = Σ μⱼ ψⱼ(s) ψⱼ(t)``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import Covariance
from pytensor.tensor import TensorVariable
from scipy import linalg, special

from pmgp.cov import Mercer, TruncatedPeriodicSobolev
from pmgp.cov.arguments import as_inputs, count, fixed_inputs
from pmgp.cov.stationary import centred
from pmgp.graphs.interpreter import Point, at_point, interpret
from pmgp.theory.arguments import call, check_rows, smoothness, vector
from pmgp.theory.ridge import kernel_matrix

type Function = Callable[[np.ndarray], ArrayLike] | ArrayLike

_BLOCK_ENTRIES = 2**21
_MAX_PROJECTION_ENTRIES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The leading eigenvalues and eigenfunctions of a kernel, under a distribution of inputs.

    Wherever this module takes a function f, pass its coefficients fⱼ in ``f = Σ fⱼ ψⱼ``, or a
    callable that maps an n × d array to n values.

    Attributes
    ----------
    eigenvalues : array
        The m values μⱼ, largest first.
    tail : float
        The sum of the eigenvalues left out.
    orders : array
        The j of the Sobolev and Hölder norms: the frequency on the Fourier basis (1 for the
        constant), and otherwise the rank.
    basis : callable
        Maps a tensor of inputs to the n × m eigenfunctions.
    nodes, weights : array
        A quadrature rule for the distribution of inputs.

    Examples
    --------
    >>> spectrum = periodic_sobolev_spectrum(alpha=2, n_terms=1)
    >>> spectrum.coefficients(lambda x: 3 + np.sqrt(2) * np.sin(2 * np.pi * x)).round(9) + 0
    array([3., 0., 1.])
    """

    eigenvalues: np.ndarray
    tail: float
    orders: np.ndarray = field(repr=False)
    basis: Callable[[TensorVariable], TensorVariable] = field(repr=False)
    nodes: np.ndarray = field(repr=False)
    weights: np.ndarray = field(repr=False)

    @property
    def input_dim(self) -> int:
        """The number of columns of the inputs."""
        return self.nodes.shape[1]

    def _blocks(self, X: ArrayLike) -> Iterator[tuple[slice, np.ndarray]]:
        X = fixed_inputs(X, self.input_dim)
        symbol = pt.tensor(dtype="float64", shape=(None, X.shape[1]))
        basis = interpret([symbol], self.basis(symbol))
        size = max(1, _BLOCK_ENTRIES // max(len(self.eigenvalues), min(len(self.nodes), 10_000)))
        for start in range(0, len(X), size):
            block = basis(X[start : start + size])
            if not np.isfinite(block).all():
                raise ValueError("X has rows outside the kernel's domain. Remove them.")
            yield slice(start, start + size), block

    def eigenfunctions(self, X: ArrayLike) -> np.ndarray:
        """Give the n × m values ψⱼ(Xᵢ).

        Examples
        --------
        >>> spectrum = pmgp.theory.periodic_sobolev_spectrum(alpha=2, n_terms=1)
        >>> spectrum.eigenfunctions([0.0]).round(3).tolist()
        [[1.0, 1.414, 0.0]]
        """
        return np.concatenate([block for _, block in self._blocks(X)])

    def weighted_sum(self, X: ArrayLike, weights: np.ndarray) -> np.ndarray:
        """Give ``Σᵢ weightsᵢ ψⱼ(Xᵢ)`` for each j, with no n × m matrix.

        Examples
        --------
        >>> spectrum = pmgp.theory.periodic_sobolev_spectrum(alpha=2, n_terms=1)
        >>> spectrum.weighted_sum([0.0], np.array([2.0])).round(3).tolist()
        [2.0, 2.828, 0.0]
        """
        total = np.zeros(len(self.eigenvalues))
        for rows, block in self._blocks(X):
            total += weights[rows] @ block
        return total

    def coefficients(self, f: Function, name: str = "f") -> np.ndarray:
        """Give ``fⱼ = ⟨f, ψⱼ⟩_L²``, by quadrature if f is a callable. Errors call it ``name``.

        Examples
        --------
        >>> spectrum = pmgp.theory.periodic_sobolev_spectrum(alpha=2, n_terms=1)
        >>> float(spectrum.coefficients(lambda x: 3 + 0 * x)[0].round(6))
        3.0
        """
        if not callable(f):
            return vector(name, f, len(self.eigenvalues), "eigenfunction")
        if len(self.nodes) * len(self.eigenvalues) > _MAX_PROJECTION_ENTRIES:
            raise ValueError(
                f"Integrating {name} against {len(self.eigenvalues):,} eigenfunctions is too "
                "costly. Pass its coefficients, or use n_terms of at most 5,000."
            )
        return self.weighted_sum(self.nodes, self.weights * call(name, f, self.nodes))

    def values(self, f: Function, X: ArrayLike, name: str = "f") -> np.ndarray:
        """Give f at ``X``: ``Σ fⱼ ψⱼ(X)`` if it is given by coefficients.

        Examples
        --------
        >>> spectrum = pmgp.theory.periodic_sobolev_spectrum(alpha=2, n_terms=1)
        >>> spectrum.values([0, 1, 0], [0.0, 0.5]).round(3).tolist()
        [1.414, -1.414]
        """
        if callable(f):
            return call(name, f, fixed_inputs(X, self.input_dim))
        coefficients = self.coefficients(f, name)
        return np.concatenate([block @ coefficients for _, block in self._blocks(X)])

    def kernel(self, eigenvalues: ArrayLike | None = None) -> Mercer:
        """Give the covariance function with these eigenfunctions and, optionally, other μⱼ.

        Examples
        --------
        >>> spectrum = pmgp.theory.periodic_sobolev_spectrum(alpha=2, n_terms=1)
        >>> spectrum.kernel()(np.zeros((1, 1))).eval().round(6).tolist()
        [[3.0]]
        """
        eigenvalues = self.eigenvalues if eigenvalues is None else eigenvalues
        return Mercer(self.input_dim, eigenvalues, self.basis)


def _unit_interval(n_terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Give a composite Gauss rule on [0, 1] with two panels or more for each wavelength."""
    panels = 2 ** int(np.ceil(np.log2(max(256, 2 * n_terms))))
    nodes, weights = special.roots_legendre(8)
    nodes = (np.arange(panels)[:, None] + (nodes + 1) / 2) / panels
    return nodes.reshape(-1, 1), np.tile(weights, panels) / (2 * panels)


def periodic_sobolev_spectrum(alpha: float, n_terms: int = 500) -> Spectrum:
    """Give the spectrum of `pmgp.cov.PeriodicSobolev` for inputs uniform on [0, 1].

    The eigenfunctions are 1, then √2 cos(2πjs) and √2 sin(2πjs) for each frequency j up to
    ``n_terms``. The eigenvalues are 1, then j^(−2α) twice.

    Examples
    --------
    >>> periodic_sobolev_spectrum(alpha=1, n_terms=2).eigenvalues
    array([1.  , 1.  , 1.  , 0.25, 0.25])
    """
    kernel = TruncatedPeriodicSobolev(1, smoothness(alpha), n_terms)
    eigenvalues = kernel.frequencies ** (-2 * alpha)
    return Spectrum(
        eigenvalues, kernel.tail, kernel.frequencies, kernel.basis, *_unit_interval(n_terms)
    )


def brownian_spectrum(n_terms: int = 1000) -> Spectrum:
    """Give the spectrum of `pmgp.cov.Brownian` for inputs uniform on [0, 1].

    With ``ωⱼ = (j − 1/2) π``, the eigenfunctions are √2 sin(ωⱼ s) and the eigenvalues 1/ωⱼ².

    Examples
    --------
    >>> brownian_spectrum(2).eigenvalues.round(4)
    array([0.4053, 0.045 ])
    """
    orders = np.arange(1.0, count("n_terms", n_terms) + 1)
    omega = (orders - 0.5) * np.pi
    tail = float(special.zeta(2, n_terms + 0.5) / np.pi**2)

    def basis(X: TensorVariable) -> TensorVariable:
        return np.sqrt(2) * pt.sin(X[:, :1] * omega)

    return Spectrum(omega**-2, tail, orders, basis, *_unit_interval(n_terms))


def numerical_spectrum(
    cov_func: Covariance,
    X: ArrayLike | None = None,
    n_terms: int | None = None,
    point: Point = None,
) -> Spectrum:
    """Give the spectrum of any kernel under the empirical distribution of ``X`` (Nyström).

    Parameters
    ----------
    cov_func : Covariance
        The kernel.
    X : array, optional
        The design. The default, 1,000 evenly spaced midpoints, stands for the uniform
        distribution on [0, 1]; only eigenvalues of rank far below 1,000 approach that limit.
    n_terms : int, optional
        Keep at most this many eigenvalues. Those at rounding level are never kept.
    point : dict, optional
        Values of the random hyperparameters, by name.

    Examples
    --------
    >>> from pmgp.cov import Brownian
    >>> numerical_spectrum(Brownian(1), n_terms=2).eigenvalues.round(4)
    array([0.4053, 0.045 ])
    """
    input_dim = getattr(cov_func, "input_dim", 1)
    if X is None and input_dim != 1:
        raise ValueError(f"cov_func has input_dim={input_dim}. Pass the design as X.")
    nodes = (np.arange(1000) + 0.5) / 1000 if X is None else X
    nodes = check_rows("X", fixed_inputs(nodes, input_dim))
    n = len(nodes)
    most = n if n_terms is None else count("n_terms", n_terms)
    eigenvalues, vectors = linalg.eigh(kernel_matrix(cov_func, nodes, None, point) / n)
    eigenvalues, vectors = eigenvalues[::-1], vectors[:, ::-1]
    if eigenvalues[0] <= 0 or eigenvalues[-1] < -1e-8 * eigenvalues[0]:
        raise ValueError("cov_func is zero or not positive semi-definite. See pmgp.cov.check.")
    kept = min(most, int(np.sum(eigenvalues > n * np.finfo(float).eps * eigenvalues[0])))
    tail = max(float(eigenvalues[kept:].sum()), 0.0)
    # ψⱼ(x) = Σᵢ K(x, Xᵢ) ψⱼ(Xᵢ) / (n μⱼ), and ψⱼ(Xᵢ) is √n times the unit eigenvector.
    extension = vectors[:, :kept] / (np.sqrt(n) * eigenvalues[:kept])
    point = dict(point or {})

    def basis(X: TensorVariable) -> TensorVariable:
        cross = centred(cov_func, as_inputs(X, input_dim), pt.constant(nodes))
        return at_point([cross], point)[0][0] @ extension

    orders = np.arange(1.0, kept + 1)
    return Spectrum(eigenvalues[:kept], tail, orders, basis, nodes, np.full(n, 1 / n))
