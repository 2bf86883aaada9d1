"""The independence sampler: Metropolis-Hastings whose proposals ignore the present state.

So every proposal can be evaluated in batches before the chain is run. The proposal is fitted to
pilot batches and is then fixed. If the density is an unbiased estimate, the chain keeps the
present state's estimate, which leaves it exact (Andrieu and Roberts, 2009).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from pmgp.errors import Declined
from pmgp.inference import modes as mode_search
from pmgp.inference.modes import Peak, scales_of
from pmgp.inference.proposal import Mixture, Student, effective_share, fitted, tamed
from pmgp.inference.target import Evaluated, MarginalPosterior
from pmgp.posterior.arviz import array_stats

Array = np.ndarray

_FEWEST_PILOTS, _MOST_PILOTS, _MOST_TURNS = 2, 9, 8
# The bulk ESS that thinning aims at, and the least that passes, as shares of the draws.
_AIM, _LEAST = 0.4, 0.2
# With more steps for each draw, NUTS is quicker.
_MOST_THINNING = 12
# The checks need this many steps in all, however few draws are asked for.
_FEWEST_STEPS, _WARM_UP = 1500, 30
# The range of what fixing the sites may add to an estimate of the log density.
_MOST_CHANGE = 2.0
# A skewed draw costs twice as much, which this fall in the variance of a log estimate repays.
_LEAST_GAIN, _REPEATS = 0.4, 50
_MOST_PARETO_K, _MOST_R_HAT, _ATTEMPTS = 0.7, 1.01, 3


class Chains(NamedTuple):
    """Each array is (chains, draws, …). `seeds` and `signs` give the normals of each estimate."""

    points: Array
    log_density: Array
    seeds: Array
    signs: Array
    moved: Array  # whether the draw differs from the one before
    checks: dict[str, float]


@dataclass
class ProposalFit:
    """All the points so far, weighted as if drawn from the mixture of their proposals."""

    target: MarginalPosterior
    modes: list[Peak]
    spread: Array  # points that range as widely as the priors do
    rng: np.random.Generator

    def __post_init__(self) -> None:
        masses = special.softmax([each.log_mass / 2 for each in self.modes])
        self.at_modes = Mixture([Student(x.point, 1.2 * x.root, 5.0) for x in self.modes], masses)
        wide = Student(np.median(self.spread, axis=0), np.diag(scales_of(self.spread)), 3.0)
        self.wide, self.size = Mixture([wide]), self.spread.shape[1]
        self.proposal = Mixture.of((0.9, self.at_modes), (0.1, self.wide))
        self._forget()

    def _forget(self) -> None:
        self.points, self.values = np.empty((0, self.size)), np.empty(0)
        self.used: list[tuple[float, Mixture]] = []
        self.proposed = np.empty(0)  # the log of the sum of the proposals' densities, by count

    def add(self, points: Array, values: Array) -> Array:
        """Take in draws from the present proposal, and return their own log weights."""
        own = self.proposal.log_density(points)
        latest = math.log(len(points)) + self.proposal.log_density(self.points)
        before = [math.log(count) + each.log_density(points) for count, each in self.used]
        new = np.logaddexp.reduce([math.log(len(points)) + own, *before], axis=0)
        self.proposed = np.concatenate([np.logaddexp(self.proposed, latest), new])
        self.points, self.values = np.vstack([self.points, points]), np.append(self.values, values)
        self.used.append((len(points), self.proposal))
        return _log_weights(values, own)

    @property
    def weights(self) -> Array:
        return tamed(_log_weights(self.values, self.proposed), self.size + 2)

    def refit(self) -> None:
        if self.size:
            best = fitted(self.points, self.weights, self.at_modes, self.rng)
            parts = (0.89, best), (0.08, best.widened()), (0.02, self.at_modes), (0.01, self.wide)
            self.proposal = Mixture.of(*parts)

    def run(self) -> float:
        """Fit the proposal and any sites. Return the share of effective draws in the last batch."""
        target, count, shares = self.target, max(150, 50 * self.size), list[float]()
        while len(shares) < _MOST_PILOTS:
            points, moves_sites = self.proposal.draw(count, self.rng), len(shares) in (0, 2)
            found = target.evaluate(points, seeds := _seeds(count, self.rng), moves_sites, 0.03)
            if not np.isfinite(found.log_density).any():
                raise Declined("the log density is not finite at any proposal")
            log_weights = self.add(points, found.log_density)
            shares.append(effective_share(log_weights))
            if found.draws:
                self._move_sites(points, seeds, found, tamed(log_weights, count // 5))
            self.refit()
            # Another batch costs more than a better proposal could now save.
            if len(shares) >= _FEWEST_PILOTS and shares[-1] > 0.65 - 0.035 * len(shares):
                break
            if len(shares) == _FEWEST_PILOTS and target.laws:
                self._try_skewed_draws()
        return float(np.mean(shares[-2:] if len(shares) > _FEWEST_PILOTS else shares[-1]))

    def _move_sites(self, points: Array, seeds: Array, found: Evaluated, weights: Array) -> None:
        """Fit the sites to these draws, and fix them if that hardly changes the estimates."""
        target = self.target

        def fit() -> None:
            for place, draws in zip(target.laws, found.draws, strict=True):
                own, draws = weights[weights > 0], draws[weights > 0]
                variance = own @ (draws - own @ draws) ** 2 + 1e-200
                target.fit_sites(place, weights @ points, own @ draws, variance)

        is_first = len(self.used) == 1 and not target.has_skewed_draws
        # Fixed sites would fail first in the tails, so these points reach well into them.
        order, least = np.argsort(found.log_density), found.log_density.max() - 6 - self.size
        tried = order[found.log_density[order] > least][::3]
        if is_first and target.has_costly_sites and len(tried) > 10:
            target.has_fixed_sites = True
            fit()
            changes = target.evaluate(points[tried], seeds[tried])[0] - found.log_density[tried]
            with np.errstate(invalid="ignore"):
                target.has_fixed_sites = bool(np.ptp(changes) < _MOST_CHANGE)
            if target.has_fixed_sites:
                return
        fit()

    def _try_skewed_draws(self) -> None:
        """Skew the draws of η, if that makes the estimates steadier by more than it costs."""
        target, point = self.target, self.weights @ self.points

        def variance() -> float:
            found = target.evaluate(np.tile(point, (_REPEATS, 1)), _seeds(_REPEATS, self.rng))
            with np.errstate(invalid="ignore"):
                return float(found.log_density.var())

        if (plain := variance()) > _LEAST_GAIN:
            target.skew_draws(point, True)
            if variance() < plain - _LEAST_GAIN:
                self._forget()  # The luckiest of the noisy estimates would outweigh all later ones.
            else:
                target.skew_draws(point, False)

    def second_mode(self) -> float:
        """Return the share of the mass in the second mode, by the normal approximations."""
        return float(special.softmax([each.log_mass for each in self.modes])[1])

    def normal_fit(self) -> Peak | None:
        """Return the points' mean and covariance, if their weights are even enough to trust."""
        if not self.points.size or 1 / np.sum((weights := self.weights) ** 2) < 4 * self.size:
            return None
        covariance = np.atleast_2d(np.cov(self.points.T, aweights=weights))
        return Peak(weights @ self.points, np.linalg.cholesky(covariance))


def _log_weights(values: Array, proposed: Array) -> Array:
    return np.where(np.isfinite(values) & np.isfinite(proposed), values - proposed, -np.inf)


def _seeds(count: int, rng: np.random.Generator) -> Array:
    return rng.integers(2**63, size=count)


def find_modes(target: MarginalPosterior, rng: np.random.Generator) -> ProposalFit:
    """Return a pilot that starts from the modes, with any sites fitted at the best one."""
    reading, size = target.reading, len(target.initial)
    spread = reading.parameters.prior_draws(reading.sampled, 30 + 10 * size, rng)
    if spread is None or len(spread := spread[np.isfinite(spread).all(axis=1)]) < 20:
        spread = target.initial + 2 * rng.standard_normal((30 + 10 * size, size))
    modes = [Peak(target.initial, np.diag(np.minimum(0.3 * scales_of(spread), 1.0)))]
    for _ in range(_MOST_TURNS if target.laws and size else 0):
        # Sites are good only near the η that they were fitted at, so the two take turns.
        before, modes = modes[0].point, mode_search.climb(target.smooth_log_density, modes)
        if not modes:
            raise Declined("the log density is not finite at the initial point")
        target.fit_sites_at(modes[0].point)
        if modes[0].distance(before) < 2:
            break
    if size and not (modes := mode_search.search(target.smooth_log_density, modes[0], spread, 3)):
        raise Declined("the log density is not finite at any starting point")
    modes[0].value = modes[0].value if size else 0.0
    target.require_one_mode(modes[0].point)
    return ProposalFit(target, modes, spread, rng)


def _chain(log_weights: Array, rng: np.random.Generator) -> Array:
    """Return the proposal that is the state after each step."""
    state, held, states = 0, -math.inf, []
    thresholds = log_weights + rng.standard_exponential(len(log_weights))
    for step, (threshold, weight) in enumerate(
        zip(thresholds.tolist(), log_weights.tolist(), strict=True)
    ):
        if threshold > held:
            state, held = step, weight
        states.append(state)
    return np.array(states)


def _checks(log_weights: Array, by_step: Array) -> dict[str, float]:
    """Return the weights' Pareto k, and the worst R-hat and bulk ESS of (chains, steps, size)."""
    stats, finite = array_stats(), log_weights[np.isfinite(log_weights)]
    if np.ptp(finite) < 1e-9 and len(finite) == len(log_weights):
        return {"pareto_k": -math.inf, "r_hat": 1.0, "ess_bulk": float(len(finite))}
    # With one chain, its halves are compared.
    halves = (
        by_step
        if len(by_step) > 1
        else by_step[:, : by_step.shape[1] // 2 * 2].reshape(2, -1, by_step.shape[2])
    )
    with np.errstate(all="ignore"):
        return {
            "pareto_k": float(stats.psislw(finite.max() - finite)[1]),
            "r_hat": float(np.max(stats.rhat(halves, chain_axis=0, draw_axis=1))),
            "ess_bulk": float(np.min(stats.ess(halves, chain_axis=0, draw_axis=1))),
        }


def _faults(checks: dict[str, float], log_weights: Array, draws: int) -> Sequence[str]:
    # If no weight is a large share of the total, the shape of their tail is no matter.
    is_light = special.softmax(log_weights).max() < 10 / len(log_weights)
    failed = {
        "pareto_k": not (is_light or checks["pareto_k"] < _MOST_PARETO_K),
        "r_hat": not checks["r_hat"] < _MOST_R_HAT,
        "ess_bulk": not checks["ess_bulk"] > _LEAST * max(draws, _FEWEST_STEPS),
    }
    return [f"{name} was {checks[name]:.3g}" for name, fails in failed.items() if fails]


def sample(pilot: ProposalFit, chains: int, draws: int) -> Chains:
    """Return chains that passed their checks, or raise `Declined`."""
    target, rng, share, total = pilot.target, pilot.rng, pilot.run(), chains * draws
    reason = ""
    for _ in range(_ATTEMPTS):
        # An independence chain's autocorrelation time is about 2/share − 1.
        wanted = _AIM * max(total, _FEWEST_STEPS) * (2 / max(share, 1e-9) - 1)
        if wanted > _MOST_THINNING * max(total, _FEWEST_STEPS):
            raise Declined(reason or f"only {share:.1%} of its proposals counted")
        thinning = max(round(wanted / total), math.ceil(_FEWEST_STEPS / total))
        length = _WARM_UP + thinning * draws
        points, seeds = pilot.proposal.draw(chains * length, rng), _seeds(chains * length, rng)
        found = target.evaluate(points, seeds, share=0.6)
        log_weights = _log_weights(found.log_density, pilot.proposal.log_density(points))
        states = np.array([_chain(each, rng) for each in log_weights.reshape(chains, -1)])
        states = (states + length * np.arange(chains)[:, None])[:, _WARM_UP - 1 :]
        steps = np.dstack([points[states[:, 1:]], found.log_density[states[:, 1:]]])
        checks = _checks(log_weights, steps)
        if not (faults := _faults(checks, log_weights, total)):
            moved, kept = np.diff(states[:, ::thinning]) > 0, states[:, thinning::thinning]
            arrays = (x[kept] for x in (points, found.log_density, seeds, found.signs))
            return Chains(*arrays, moved, checks | {"thinning": thinning})  # type: ignore[call-arg]
        reason, share = (
            " and ".join(faults),
            min(0.8 * share, max(effective_share(log_weights), share / 2)),
        )
        pilot.add(points, found.log_density)
        pilot.refit()
    raise Declined(reason)
