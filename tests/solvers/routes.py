"""One model for each route through the solvers. `t` holds its hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import pmgp
from tests.oracle import Kernels

THETA = np.array([0.9, 1.3, 0.6, 2.1, 0.8, 1.6])
RNG = np.random.default_rng(5)


def line(n=24):
    """Unsorted times with a tie; new ones at a data point, in a tie, and outside the range."""
    X = RNG.uniform(0, 6, (n, 1))
    X[7] = X[2]
    return X, np.array([[3.3], [-0.4], X[2], [7.0], [3.3], [1.1]])


def cloud(n=24):
    X = RNG.uniform(0, 3, (n, 3))
    X[7] = X[2]
    return X, np.vstack([RNG.uniform(0, 3, (4, 3)), X[2]])


def days():
    return RNG.permutation(40)[:, None] * 1.0, np.array([[3.0], [8.5], [44.25]])


def panel(common=True, n=36):
    """Time, six ragged groups (one of size one), their three sites, and a crossed factor."""
    group = RNG.permutation(np.r_[5, np.arange(n - 1) % 5])
    time = RNG.choice([0.0, 0.5, 1.5, 2.0, 3.5], n) if common else RNG.uniform(0, 4, n)
    X = np.column_stack([time, group, group // 2, RNG.permutation(np.arange(n) % 3)])
    return X, np.array(
        [[0.7, 0, 0, 1], [1.5, 0, 0, 2], [2.2, 5, 2, 0], [4.5, 3, 0, 1], [0.7, 1, 0, 1]]
    )


def visits():
    """Groups that keep to one of three schedules, one of which has a tie."""
    schedules = [[0, 1, 2.5, 4], [1, 1, 4], [2.5]]
    X = np.array(
        [[time, g] for g, kept in enumerate([0, 1, 0, 2, 1, 0, 2]) for time in schedules[kept]]
    )
    return np.random.default_rng(6).permutation(X), np.array([[0.7, 0], [1, 4], [5, 3], [0.7, 2]])


def grid(*axes):
    X = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes)).astype(float)
    Xnew = X[[1, 5, 5, 8]] + np.eye(len(axes))[0] * np.array([[0.3], [0], [-0.7], [2]])
    return RNG.permutation(X), Xnew


def stations():
    places = RNG.uniform(0, 3, (5, 2))
    X = np.array([[time, *place] for time in (0, 1, 2.5, 3) for place in places])
    return RNG.permutation(X), RNG.uniform(0, 3, (3, 3))


def long_line(n=64, columns=1, span=6):
    """Enough rows for bumps, with a tie and a wide gap; new ones in the gap and far outside."""
    rng = np.random.default_rng(7)
    X = rng.uniform(0, span, (n, columns))
    X[7], X[-5:, 0] = X[2], X[-5:, 0] + 4 * span * (columns == 1)
    first = np.array([0.55, -0.07, X[2, 0] / span, 1.5, 0.55, 3.2, -9])
    return X, np.column_stack([span * first, rng.uniform(0, span, (7, columns - 1))])


def outputs(n=30):
    """Three outputs, each at its own times."""
    X = np.column_stack([np.random.default_rng(8).uniform(0, 6, n), np.arange(n) % 7 % 3])
    X[7, 0] = X[2, 0]
    return X, np.array([[3.3, 0], [-0.4, 2], X[2], [7.0, 1], [3.3, 1]])


def tied(distinct, n=70):
    rng = np.random.default_rng(9)
    rows = rng.uniform(0, 3, (distinct, 2))
    return rows[rng.integers(distinct, size=n)], np.vstack([rng.uniform(0, 3, (3, 2)), rows[0]])


@dataclass(frozen=True)
class Route:
    solver: str
    data: tuple
    summands: Callable  # of (kernels, t); the first is the one whose component is checked
    derivatives: int = 0  # along column 0
    # Data this small are often quickest on the dense solver, so tests name the route's own.
    is_named: bool = True

    def gp(self, kernel=None, kind=pmgp.ConjugateGP, **options):
        """Return a GP on the route's solver, with its own kernel unless given another."""
        takes_it = kind is pmgp.ConjugateGP or self.solver not in ("kronecker", "toeplitz")
        options.setdefault("solver", self.solver if self.is_named and takes_it else "auto")
        return kind(cov_func=(kernel or self.kernel()).pymc, **options)

    @property
    def X(self):
        return self.data[0]

    @property
    def Xnew(self):
        return self.data[1]

    @property
    def y(self):
        return np.sin(self.X.sum(axis=1)) + np.cos(7.0 * np.arange(len(self.X))) / 3

    def parts(self, t=THETA):
        return self.summands(Kernels(self.X.shape[1]), t)

    def kernel(self, t=THETA):
        first, *rest = self.parts(t)
        return sum(rest, first)


def m32(k, ls):
    return k.radial("Matern32", ls)


def m52(k, ls):
    return k.radial("Matern52", ls)


LINE, CLOUD, PANEL, SCATTERED = line(), cloud(), panel(), panel(common=False)
AXES = [0, 0.7, 1.5, 3], [0, 1, 2]

ROUTES = {
    "matern12": Route("state_space", LINE, lambda k, t: [k.radial("Matern12", t[0]) * t[1]]),
    "matern32": Route("state_space", LINE, lambda k, t: [m32(k, t[0]) * t[1]], 1),
    "matern92": Route("state_space", LINE, lambda k, t: [k.radial("Matern", t[0], nu=4.5)], 3),
    "sum": Route(
        "state_space",
        LINE,
        lambda k, t: [
            m52(k, t[0]) * t[1],
            k.radial("Exponential", t[2]),
            k.constant(t[3]),
            k.white(t[4] / 3),
        ],
    ),
    "products": Route(
        "state_space",
        LINE,
        lambda k, t: [
            m52(k, t[0]) * k.radial("Cosine", t[1]) * t[2],
            (m32(k, t[3]) + t[4]) * m32(k, t[5]),
        ],
        1,
    ),
    "two cosines": Route(
        "state_space",
        LINE,
        lambda k, t: [k.radial("Cosine", t[0]) * k.radial("Cosine", t[3]), m32(k, t[1]) ** 2],
        1,
    ),
    "oscillators": Route(
        "state_space",
        LINE,
        lambda k, t: [
            k.oscillator(t[3], t[2]) * t[0],
            k.oscillator(t[1], t[5]),
            k.oscillator(3.0, t[4] + 0.2),
        ],
        1,
    ),
    "brownian": Route(
        "state_space",
        LINE,
        lambda k, t: [k.brownian(-t[0]) * t[1], k.brownian(-t[3], True) * t[2] * 0.1],
    ),
    "spline": Route(
        "state_space", LINE, lambda k, t: [k.brownian(-t[0], True) * m52(k, t[3]) * t[2]], 1
    ),
    "quasi-periodic": Route(
        "state_space", LINE, lambda k, t: [k.periodic(t[3], t[1]) * m32(k, 3 * t[5]) * t[0]], 1
    ),
    "scaled": Route(
        "state_space",
        LINE,
        lambda k, t: [k.scaled(m52(k, t[0]), t[2] / 5), k.linear(t[1]) * m52(k, t[3]) * 0.1],
        2,
    ),
    "warped": Route(
        "state_space", LINE, lambda k, t: [k.warped(m52(k, t[0]) + m52(k, t[3]), t[5])], 2
    ),
    "linear": Route(
        "low_rank", CLOUD, lambda k, t: [k.linear(t[0], (0, 1, 2)) * t[1], k.constant(t[2])], 2
    ),
    "polynomial": Route(
        "low_rank", CLOUD, lambda k, t: [k.linear(t[1], (0, 2), 3, t[2]) * t[0]], 2
    ),
    "matern + linear": Route(
        "low_rank", CLOUD, lambda k, t: [k.linear(t[0], (1, 2)) * t[1], m32(k, t[2]) * t[3]], 1
    ),
    "periodic": Route(
        "low_rank", LINE, lambda k, t: [k.periodic(t[3], t[2]) * t[0], m52(k, t[1])], 2
    ),
    "periodic × linear": Route(
        "low_rank", LINE, lambda k, t: [k.periodic(t[3], t[2]) * k.linear(t[0]) * 0.1], 2
    ),
    "weekly": Route(
        "low_rank",
        days(),
        lambda k, t: [k.periodic(7.0, t[2]) * t[0], m32(k, 5 * t[1]), k.constant(t[3])],
        1,
    ),
    "bell": Route("banded", long_line(), lambda k, t: [k.radial("ExpQuad", t[0]) * t[1]], 2),
    "narrow bell": Route("banded", long_line(), lambda k, t: [k.radial("ExpQuad", t[0] / 30)]),
    "bell + line": Route(
        "low_rank", long_line(), lambda k, t: [k.radial("ExpQuad", t[0]), k.linear(t[1]) * 0.1], 2
    ),
    "additive bells": Route(
        "low_rank",
        long_line(columns=2),
        lambda k, t: [k.radial("ExpQuad", 2 * t[0]) * t[1], k.radial("ExpQuad", t[3], (1,)) * t[2]],
        2,
    ),
    "bell × line + state": Route(
        "low_rank",
        long_line(columns=2),
        lambda k, t: [k.radial("ExpQuad", t[3]) * k.linear(t[0], (1,)) * t[2], m52(k, t[1])],
        2,
    ),
    "coregion": Route(
        "state_space", outputs(), lambda k, t: [m52(k, t[0]) * k.coregion(t[1], t[2], 1)], 2
    ),
    "coregion sum": Route(
        "state_space",
        outputs(),
        lambda k, t: [
            m32(k, t[0]) * k.coregion(t[1], t[2], 1),
            k.coregion(t[3], t[4], 1) * k.oscillator(t[5], 0.3),
            k.coregion(t[2], t[0], 1),
        ],
        1,
    ),
    "tied": Route("state_space", tied(20), lambda k, t: [m52(k, t[0]) * t[2]], 2, is_named=False),
    "few values + state": Route(
        "low_rank",
        (
            np.column_stack([LINE[0], np.arange(24) % 4]),
            np.column_stack([LINE[1], np.arange(6) / 2]),
        ),
        lambda k, t: [k.radial("RatQuad", t[0], (1,), alpha=t[1]) * t[2], m32(k, t[3])],
        1,
    ),
    "fixed features": Route(
        "low_rank",
        CLOUD,
        lambda k, t: [k.weighted(t[:3]) * t[3], k.periodic(2.5, t[5]) * t[4], k.constant(t[1])],
        2,
    ),
    "weighted × state": Route(
        "state_space", LINE, lambda k, t: [k.weighted(t[:3]) * m32(k, t[3])], 1
    ),
    "dense radial": Route(
        "dense",
        CLOUD,
        lambda k, t: [
            k.radial("Matern52", t[:3], (0, 1, 2)) * t[3],
            k.radial("RatQuad", t[4], (0, 2), alpha=t[5]),
        ],
        2,
    ),
    "dense products": Route(
        "dense",
        CLOUD,
        lambda k, t: [
            k.radial("ExpQuad", t[0], (0, 1)) * k.periodic(t[2:4], t[4], (0, 2)) * t[1],
            k.radial("Matern", t[5], (0, 1), nu=t[3]) * k.linear(t[0], (1, 2)),
        ],
        2,
    ),
    "own kernel": Route(
        "dense", LINE, lambda k, t: [k.own(t[0]) * t[1] * m32(k, t[3]), m32(k, t[2]) ** t[5]]
    ),
    "groups": Route(
        "grouped", SCATTERED, lambda k, t: [k.by_group(m32(k, t[0]) * t[1] + t[2], 1)], 1
    ),
    "own values": Route(
        "grouped",
        SCATTERED,
        lambda k, t: [
            k.by_group(m32(k, t[0]), 1, amplitude=t, ls=1 / t),
            k.by_group(k.white(0.2), 1, amplitude=t),
        ],
    ),
    "dense groups": Route(
        "grouped",
        SCATTERED,
        lambda k, t: [k.by_group(k.radial("ExpQuad", t[0]), 1, ls=t) * t[1]],
        2,
    ),
    "own in groups": Route("grouped", SCATTERED, lambda k, t: [k.by_group(k.own(t[0]), 1) * t[1]]),
    "shared + groups": Route(
        "grouped", PANEL, lambda k, t: [m32(k, t[0]) * t[1], k.by_group(m32(k, t[2]), 1) * t[3]], 1
    ),
    "equal groups": Route(
        "grouped",
        visits(),
        lambda k, t: [m52(k, t[0]) * t[1], k.by_group(m32(k, t[2]) * t[3] + t[4], 1)],
        1,
    ),
    "singular shared": Route(
        "grouped",
        PANEL,
        lambda k, t: [
            k.radial("Cosine", 5 * t[0]) * t[1],
            k.by_group(k.radial("ExpQuad", t[2]), 1),
        ],
        2,
    ),
    "nested": Route(
        "grouped",
        SCATTERED,
        lambda k, t: [k.by_group(m32(k, t[0]), 2) * t[1], k.by_group(m52(k, t[2]), 1) * t[3]],
        1,
    ),
    "crossed": Route(
        "grouped",
        SCATTERED,
        lambda k, t: [k.by_group(k.constant(t[0]), 3), k.by_group(m32(k, t[1]), 1) * t[2]],
        1,
    ),
    "mixed model": Route(
        "low_rank",
        SCATTERED,
        lambda k, t: [k.by_group(k.linear(t[0]) * t[1] + t[2], 1), k.linear(0.0), k.constant(t[3])],
        1,
    ),
    "all three": Route(
        "low_rank",
        PANEL,
        lambda k, t: [
            m52(k, t[0]),
            k.by_group(m32(k, t[1]), 1) * t[2],
            k.linear(t[3], (3,)) * t[4],
        ],
        1,
    ),
    "all times distinct": Route(
        "dense", SCATTERED, lambda k, t: [m32(k, t[0]), k.by_group(m32(k, t[1]), 1)], 1
    ),
    "grid": Route(
        "kronecker", grid(*AXES), lambda k, t: [k.radial("ExpQuad", t[:2], (0, 1)) * t[2]], 2
    ),
    "equal axes": Route(
        "kronecker",
        grid([0, 1, 2], [0, 1, 2], [0, 1]),
        lambda k, t: [k.radial("ExpQuad", t[0], (0, 1, 2)) * t[1]],
        1,
    ),
    "outputs": Route(
        "kronecker",
        grid(*AXES),
        lambda k, t: [k.radial("ExpQuad", t[0]) * k.coregion(t[1], t[2], 1)],
        2,
    ),
    "repeated eigenvalues": Route(
        "kronecker",
        grid(*AXES),
        lambda k, t: [m32(k, t[0]) * k.radial("ExpQuad", t[1] / 100, (1,)) * t[2]],
        1,
    ),
    "stations": Route(
        "kronecker", stations(), lambda k, t: [k.radial("ExpQuad", t[:3], (0, 1, 2)) * t[3]], 1
    ),
    "grid + constant": Route(
        "low_rank",
        grid(*AXES),
        lambda k, t: [m32(k, t[0]) * k.radial("Matern12", t[1], (1,)), k.constant(t[2])],
        1,
    ),
}


def steps(count, missing=()):
    """Shuffled even steps; new inputs between them, before, at one, in a hole and past them."""
    X = np.linspace(0.5, 9, count)[:, None]
    Xnew = np.array([[3.3], [-0.4], X[2], X[21], [10.0]])
    return np.random.default_rng(8).permutation(np.delete(X, missing, axis=0)), Xnew


def with_holes(data, count):
    return data[0][count:], np.vstack([data[1], data[0][0]])


def rational(k, ls, alpha):
    return k.radial("RatQuad", ls, alpha=alpha)


GAPS = [1, 20, 21, 22, 50]
ROUTES |= {
    "even steps": Route(
        "toeplitz",
        steps(67),
        lambda k, t: [
            rational(k, t[0], t[5]) * k.periodic(t[3], t[2]) * t[1],
            k.radial("Matern", t[4], nu=t[3] + 1),
        ],
        2,
    ),
    "steps with holes": Route(
        "toeplitz",
        steps(72, GAPS),
        lambda k, t: [rational(k, t[0], t[5]) * t[1], k.oscillator(t[3], t[2]) * t[4]],
        1,
    ),
    "line on steps": Route(
        "low_rank",
        steps(71, GAPS),
        lambda k, t: [rational(k, t[0], t[5]) * t[1], k.linear(t[2]) * t[3], k.constant(t[4])],
        2,
    ),
    "grid with holes": Route(
        "kronecker",
        with_holes(grid(np.linspace(0, 3, 9), np.linspace(0, 2, 8) ** 2), 5),
        lambda k, t: [m52(k, t[0]) * k.radial("Matern32", t[1], (1,)) * t[2]],
        2,
    ),
    "grid with holes + constant": Route(
        "low_rank",
        with_holes(grid(np.linspace(0, 3, 6), [0, 1, 2.5], [0, 0.4, 1, 2]), 4),
        lambda k, t: [m32(k, t[0]) * k.radial("ExpQuad", t[1:3], (1, 2)), k.constant(t[3])],
        1,
    ),
}
