"""Check that a covariance function is valid on given inputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorLike

from pmgp.cov.arguments import fixed_inputs
from pmgp.cov.columns import locate, named_columns
from pmgp.data.copies import Copies
from pmgp.graphs.interpreter import Point, at_point, evaluate, interpret

_MAX_ROWS = 5000
_DIAG_TOLERANCE = 1e-5  # the constant under PyMC's square root moves Matern12's diagonal by 1e-6


@dataclass(frozen=True, repr=False, eq=False)
class KernelCheck:
    """The result of `check`. It is true when no check failed.

    Attributes
    ----------
    problems : dict
        A message for each failed check: ``"finite"``, ``"symmetric"``,
        ``"positive_semidefinite"``, ``"diag"`` or ``"gradients"``.
    skipped : dict
        The reason for each check that could not run.
    min_eigenvalue : float
        The smallest eigenvalue of ``K``.
    witness : array or None
        A unit vector v with ``vᵀKv < 0``, if ``K`` is not positive semi-definite.

    Examples
    --------
    >>> import pymc as pm
    >>> check(pm.gp.cov.ExpQuad(1, ls=1.0), [0.0, 1.0, 2.0]).problems
    {}
    """

    problems: dict[str, str]
    skipped: dict[str, str]
    min_eigenvalue: float
    witness: np.ndarray | None

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["No problem found on these inputs." if self.ok else "The kernel has problems."]
        lines += [f"{name} failed: {message}" for name, message in self.problems.items()]
        lines += [f"{name} not checked: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def check(
    cov_func: BaseCovariance, X: TensorLike, point: Point = None, tolerance: float = 1e-9
) -> KernelCheck:
    """Test a kernel for symmetry, positive semi-definiteness, its diagonal and finite gradients.

    A failure proves that the kernel is unusable on ``X``; a pass says nothing of other inputs.

    Parameters
    ----------
    cov_func : Covariance
        The kernel.
    X : array
        Up to 5,000 rows of inputs. Include ties and close pairs if the data has them.
    point : dict, optional
        Values of the random hyperparameters, by name. Gradients are taken in these and in ``X``.
    tolerance : float
        Asymmetry and negative eigenvalues below this share of the largest entry or eigenvalue
        count as rounding.

    Examples
    --------
    >>> from pmgp.cov import from_function
    >>> box = from_function(lambda x, y: pt.abs(x - y) < 1.5, input_dim=1)
    >>> list(check(box, [0.0, 1.0, 2.0]).problems)
    ['positive_semidefinite']
    """
    if not isinstance(cov_func, BaseCovariance):
        raise TypeError("cov_func must be a covariance function. See from_function to make one.")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}.")
    if isinstance(X, pd.DataFrame) and (names := named_columns([cov_func], ())):
        cov_func = Copies().of(cov_func)
        X = X[[name for name in X if name in names]].apply(_as_numbers)
        locate([cov_func], (), list(X))
    X = fixed_inputs(X, getattr(cov_func, "input_dim", 1))
    if len(X) > _MAX_ROWS:
        raise ValueError(f"X has {len(X):,} rows; check takes {_MAX_ROWS:,}. Pass a subset.")

    K = evaluate(pt.as_tensor_variable(cov_func(X)), point)
    if K.shape != (len(X), len(X)):
        raise ValueError(f"cov_func returned shape {K.shape}. It must be {(len(X), len(X))}.")
    if not np.isfinite(K).all():
        i, j = np.argwhere(~np.isfinite(K))[0]
        others = ("symmetric", "positive_semidefinite", "diag", "gradients")
        unchecked = dict.fromkeys(others, "K is not finite.")
        return KernelCheck({"finite": f"K[{i}, {j}] is {K[i, j]}."}, unchecked, np.nan, None)

    problems, skipped, witness = {}, {}, None
    asymmetry = np.abs(K - K.T)
    if asymmetry.max() > tolerance * np.abs(K).max():
        i, j = np.unravel_index(asymmetry.argmax(), K.shape)
        problems["symmetric"] = f"K[{i}, {j}] is {K[i, j]:.10g} but K[{j}, {i}] is {K[j, i]:.10g}."

    eigenvalues, vectors = np.linalg.eigh((K + K.T) / 2)
    if eigenvalues[0] < -tolerance * np.abs(eigenvalues).max():
        witness = vectors[:, 0].copy()
        problems["positive_semidefinite"] = (
            f"the sum of f(X) weighted by .witness would have variance {eigenvalues[0]:.3g}."
        )

    if message := _diag_problem(cov_func, X, point, K):
        problems["diag"] = message

    try:
        bad = _nonfinite_gradients(cov_func, X, point)
    except Exception as error:  # a user's kernel can refuse symbolic inputs in any way
        skipped["gradients"] = f"PyTensor cannot differentiate the kernel ({error})."
    else:
        if bad:
            problems["gradients"] = (
                f"the gradient in {', '.join(bad)} is not finite. The usual cause is the square "
                "root of a zero distance: use pt.abs, or switch the zeros out before the root."
            )
    return KernelCheck(problems, skipped, float(eigenvalues[0]), witness)


def _as_numbers(column: pd.Series) -> pd.Series:
    """Return labels as their places. Dates stay, to be refused: they have no unit here."""
    if column.dtype.kind in "biufmM":
        return column
    return pd.Series(pd.factorize(column, sort=True)[0], column.index)


def _diag_problem(cov_func: BaseCovariance, X: np.ndarray, point: Point, K: np.ndarray) -> str:
    try:
        diag = evaluate(pt.as_tensor_variable(cov_func(X, diag=True)), point)
    except NotImplementedError:
        return "the kernel has no diag method. Predictions need one."
    if diag.shape != (len(X),):
        return f"diag returned shape {diag.shape}. It must be {(len(X),)}."
    rounding = 1e-12 * np.abs(K).max()
    wrong = np.flatnonzero(~np.isclose(diag, np.diag(K), rtol=_DIAG_TOLERANCE, atol=rounding))
    if not wrong.size:
        return ""
    row = wrong[0]
    return f"diag gives {diag[row]:.10g} for row {row}, but full gives {K[row, row]:.10g}."


def _nonfinite_gradients(cov_func: BaseCovariance, X: np.ndarray, point: Point) -> list[str]:
    inputs = pytensor.shared(X, shape=X.shape)
    [K], parameters = at_point([pt.as_tensor_variable(cov_func(inputs))], point)
    variables = {"X": inputs} | {
        name: value for name, value in parameters.items() if value.dtype.startswith("float")
    }
    gradients = pytensor.grad(K.sum(), list(variables.values()), disconnected_inputs="ignore")
    values = interpret([], gradients)()
    return [name for name, v in zip(variables, values, strict=True) if not np.isfinite(v).all()]
