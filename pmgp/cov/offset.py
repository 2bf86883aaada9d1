"""A mean that is one of the columns of X."""

from __future__ import annotations

from pymc.gp.cov import Constant
from pymc.gp.mean import Mean
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.term import Term, take_columns


class Offset(Mean):
    """A known part of f, such as the logarithm of an exposure, that a column of `X` holds.

    Parameters
    ----------
    column
        The column's name or place.

    Examples
    --------
    >>> curve = pmgp.cov.Term(pm.gp.cov.Matern32(1, ls=1.0), "day")
    >>> gp = pmgp.ConjugateGP(mean_func=Offset("known"), cov_func=curve)
    >>> post = gp.condition({"day": [0, 1], "known": [3, 5]}, [3, 5], 0.1)
    >>> post.predict({"day": [2], "known": [7]})["mean"].values.tolist()
    [7.0]
    """

    def __init__(self, column: int | str) -> None:
        super().__init__()
        # Its column is found as a kernel's is.
        self.term = Term(Constant(0.0), [column])

    def __call__(self, X: TensorLike) -> TensorVariable:
        return take_columns(X, self.term.columns or (), self.term.places)[:, 0]
