"""Checks on X and y, which are the same when a model is built and when its data are set."""

from __future__ import annotations

import hashlib
from collections import deque

import numpy as np

from pmgp.data.columns import Encoding
from pmgp.errors import MissingDataWarning, warn

Array = np.ndarray


# Digests of the latest values of y that were given to a model, and the latest values that only a
# compiled log density was given, as by nutpie's `with_data`.
_GIVEN: deque[bytes] = deque(maxlen=1024)
_UNANNOUNCED: deque[Array] = deque(maxlen=4)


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
    """Digests of every value of y that one likelihood was given.

    `pm.observe` and `pm.set_data` do not notify the GP, so it records y each time that its log
    density is built.
    """

    def __init__(self, first: Array) -> None:
        self._missing, self._given = np.flatnonzero(np.isnan(first)), {_digest(first)}
        _GIVEN.extend(self._given)

    def check(self, y: Array) -> None:
        check_observed(y)
        if not np.array_equal(np.flatnonzero(np.isnan(y)), self._missing):
            warn_of_missing(y)

    def record(self, y: Array) -> None:
        self.check(y)
        self._given.add(digest := _digest(y))
        _GIVEN.append(digest)

    def was_given(self, y: Array) -> bool:
        return _digest(y) in self._given


def note_evaluated(y: Array) -> None:
    """Keep a y at which a log density was evaluated, if no model was given it."""
    if _digest(y) not in list(_GIVEN) and not any(
        np.array_equal(y, x, True) for x in list(_UNANNOUNCED)
    ):
        _UNANNOUNCED.append(y.copy())


def unannounced_values(like: Array) -> list[Array]:
    """Return the values that `note_evaluated` kept, which have this size but differ from these."""
    others = (each for each in list(_UNANNOUNCED) if each.size == like.size)
    return [each.reshape(like.shape) for each in others if _digest(each) != _digest(like)]


def _digest(y: Array) -> bytes:
    # In single precision, so that a trace which was stored in that is known too.
    with np.errstate(over="ignore"):
        return hashlib.sha256(np.nan_to_num(y.astype(np.float32)).tobytes()).digest()
