"""Refuses data that a likelihood cannot give, and likelihoods that a method cannot take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pmgp.cov.feature_map import OTHER_ROWS
from pmgp.likelihoods.rows import RowLikelihood

Array = np.ndarray
type Expansion = Callable[[Array], list[Array]]

_SAMPLE_IT = "Use pmgp.LatentGP, which samples f and takes the same arguments."
NOT_FOUND = (
    "The mode of f was not found. The likelihood must be smooth and log-concave in f, and finite "
    f"at the mean: give it a link such as exp. {_SAMPLE_IT}"
)
_MISMATCHES = ValueError, IndexError, AssertionError, TypeError
# The values of f to try a likelihood at, around a centre.
_STEPS = [sign * size for size in (0.3, 1.0, 3.0, 8.0) for sign in (1, -1)]


def check_rows(
    likelihood: RowLikelihood, y: Array, inputs: Sequence[Array], names: Sequence[str], mean: Array
) -> None:
    """Raise unless every observed row is possible, and depends on its own f alone."""
    seen = ~np.isnan(y)
    for name, values in zip(names, inputs, strict=False):
        if len(values) != len(y):
            raise ValueError(
                f"y has {len(y)} values but data[{name!r}] has {len(values)}. Pass one for each."
            )
        if (bad := seen & np.isnan(values).reshape(len(y), -1).any(axis=1)).any():
            raise ValueError(
                f"data[{name!r}] holds NaN in row {bad.argmax()}, where y is observed. "
                "Fill it in, or set y to NaN there."
            )
    # As in the fit, a row that is not observed copies the first that is.
    source, count = np.where(seen, np.arange(len(y)), seen.argmax()), len(names)
    filled, mean = y[source], np.broadcast_to(mean, y.shape)
    inputs = [*(each[source] for each in inputs[:count]), *inputs[count:]]
    tried = [mean, *(mean + step for step in _STEPS), filled]
    try:
        values = np.array([likelihood.unchecked(f, filled, inputs) + 0 * filled for f in tried])
    except _MISMATCHES as error:
        raise ValueError(
            f"likelihood cannot be evaluated on {len(y)} rows: {str(error).splitlines()[0]}. "
            "Give it one value of each parameter for all rows, or one for each."
        ) from None
    whole = filled == np.round(filled) if likelihood.is_discrete else True
    if (bad := seen & ~(np.isfinite(values).any(axis=0) & whole)).any():
        row = bad.argmax()
        given = ", ".join(f"{k}={v[row]}" for k, v in zip(names, inputs, strict=False))
        raise ValueError(
            f"y is {y[row]:g} in row {row}, which the likelihood cannot give"
            + (f" with {given}" if given else "")
            + (f", and so are {bad.sum() - 1:,} more" if bad.sum() > 1 else "")
            + ". Correct it, set it to NaN if it is missing, or change the likelihood."
        )
    best = np.isfinite(values).sum(axis=1).argmax()
    _require_separate_rows(likelihood, tried[best], filled, inputs, names)


def _require_separate_rows(
    likelihood: RowLikelihood, f: Array, y: Array, inputs: Sequence[Array], names: Sequence[str]
) -> None:
    """Raise if a row's value changes with another row's f or data, or with which rows there are."""
    n, count, rng = len(y), len(names), np.random.default_rng(0)
    before = np.broadcast_to(likelihood.unchecked(f, y, inputs), n)

    def changes(rows: Array, kept: Array | slice, f: Array, given: Sequence[Array]) -> bool:
        own = [*(each[rows] for each in given[:count]), *given[count:]]
        try:
            after = np.broadcast_to(likelihood.unchecked(f[rows], y[rows], own), len(rows))
        except _MISMATCHES:  # An index is out of range, or it closes over values by row.
            return False
        return not np.allclose(after[kept], before[rows][kept], 1e-12, 1e-12, equal_nan=True)

    every = np.arange(n)
    for moved in (every % 2 == 0, every % 2 == 1, rng.random(n) < 0.5):
        if changes(every, ~moved, f + 0.01 * moved * rng.random(n), inputs):
            raise ValueError(
                "likelihood mixes the values of f at different rows. For that, use "
                "f = LatentGP.prior(...) in an ordinary PyMC distribution."
            )
        for place, step in itertools.product(range(count), (1, -1)):
            shifted = (inputs[place].T + step * moved).T
            if changes(every, ~moved, f, [*inputs[:place], shifted, *inputs[place + 1 :]]):
                raise ValueError(OTHER_ROWS.format(name=f"likelihood, by data[{names[place]!r}],"))
    if n > 1 and changes(np.r_[every[::-2], every[::-1]], slice(None), f, inputs):
        raise ValueError(OTHER_ROWS.format(name="likelihood"))


def require_concave(expansion: Expansion, f: Array, sd: Array, rows: Array | None) -> None:
    """Raise if a weight is negative at f, and differences show that this is not rounding."""
    value, slope, weight = expansion(f)
    if not np.any(negative := weight < 0):
        return
    with np.errstate(all="ignore"):
        step = np.where(negative, 1e-3 * np.minimum(sd, (-weight) ** -0.5), 0.0)
        above, below = expansion(f + step), expansion(f - step)
        rise, bend = ((above[i] - below[i]) / (2 * step) for i in range(2))
        real = np.isclose(bend, -weight, 1e-3, 0) & np.isclose(rise, slope, 1e-3, 0)
    if np.any(real := real & negative & np.isfinite(value) & (-weight * step > 1e-12 * abs(slope))):
        row = real.argmax() if rows is None else rows[real.argmax()]
        raise ValueError(
            f"likelihood is not log-concave in f: in row {row} it curves upwards at "
            f"f = {f[real][0]:.3g}. Laplace's approximation could miss modes. {_SAMPLE_IT}"
        )


def require_suitable(
    expansion: Expansion, centres: Sequence[Array], sd: Array, rows: Array | None
) -> None:
    """Raise unless the likelihood curves downwards, and never upwards, around the centres."""
    tried = [x + size * step for x in centres for size in {1, float(sd)} for step in (0, *_STEPS)]
    for f in tried:
        require_concave(expansion, f, sd, rows)
    if not any(np.any(expansion(f)[2] > 0) for f in tried):
        raise ValueError(f"likelihood has no curvature in f, so it is not smooth. {_SAMPLE_IT}")
