"""The checks on the data, which are the same whenever their values arrive."""

from __future__ import annotations

import hashlib
from collections import deque

import numpy as np

from pmgp.data.columns import Encoding
from pmgp.errors import MissingDataWarning, warn

Array = np.ndarray


# The digests of the latest values of y that likelihoods have met, and a few values that a compiled
# log density was given behind their backs, as by nutpie's `with_data`.
_MET: deque[bytes] = deque(maxlen=1024)
_SLIPPED_IN: deque[Array] = deque(maxlen=4)


def check_inputs(X: Array) -> None:
    Encoding.plain(X.shape[1]).encode("X", X)


def check_observed(y: Array) -> None:
    if np.isinf(y).any():
        row = np.argwhere(np.isinf(y))[0, -1]
        raise ValueError(f"y holds infinity in row {row}. Use NaN for a value that is missing.")
    if np.isnan(y).all(axis=-1).any():
        raise ValueError(
            "Every value of y, or of one of its replicates, is NaN. Pass an observation."
        )


def warn_of_missing(y: Array) -> None:
    if count := np.isnan(y).sum():
        warn(
            f"{count:,} of the {y.size:,} values of y are NaN. They count as missing "
            "observations: the fit leaves them out, and nothing is imputed.",
            MissingDataWarning,
        )


class ObservedValues:
    """Remembers the values of y that one likelihood has met.

    `pm.observe` and `pm.set_data` change them without a word to the GP. The first that it hears is
    that its log density is wanted at the new values.
    """

    def __init__(self, first: Array) -> None:
        self._missing, self._met = np.flatnonzero(np.isnan(first)), {_digest(first)}
        _MET.extend(self._met)

    def check(self, y: Array) -> None:
        check_observed(y)
        if not np.array_equal(np.flatnonzero(np.isnan(y)), self._missing):
            warn_of_missing(y)

    def meet(self, y: Array) -> None:
        self.check(y)
        self._met.add(digest := _digest(y))
        _MET.append(digest)

    def has_met(self, y: Array) -> bool:
        return _digest(y) in self._met


def note_evaluated(y: Array) -> None:
    if _digest(y) not in list(_MET) and not any(
        np.array_equal(y, x, True) for x in list(_SLIPPED_IN)
    ):
        _SLIPPED_IN.append(y.copy())


def slipped_in(like: Array) -> list[Array]:
    """Return such values that could have stood in the place of these."""
    others = (each for each in list(_SLIPPED_IN) if each.size == like.size)
    return [each.reshape(like.shape) for each in others if _digest(each) != _digest(like)]


def _digest(y: Array) -> bytes:
    # In single precision, so that a trace which was stored in that is known too.
    with np.errstate(over="ignore"):
        return hashlib.sha256(np.nan_to_num(y.astype(np.float32)).tobytes()).digest()
