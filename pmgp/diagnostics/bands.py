"""Tests whether sampled and analytic bands differ by more than chance."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from pmgp.data.aliases import Numeric, TableLike
from pmgp.diagnostics import _edges
from pmgp.diagnostics._sampled import read_sampled
from pmgp.diagnostics.report import Report, percent, place, span
from pmgp.posterior import Posterior, access
from pmgp.posterior.access import MixtureComponents, Mixtures
from pmgp.posterior.execution import Execution
from pmgp.posterior.results import check_prob

Array = np.ndarray

LEVEL = 0.01
_MOST_R_HAT = 1.05
# The effective sample sizes that the verdicts "differ" and "agree" need.
_ESS_TO_DIFFER, _ESS_TO_AGREE, _DRAWS_IN_A_TAIL = 100, 400, 10
# A band this much narrower than the curve's scale is zero, to rounding.
_ROUNDING = 1e-6
_ENTRIES_AT_ONCE = 2**20
_REGIONS_SHOWN = 5


class Region(NamedTuple):
    """Neighbouring points at which the bands differ."""

    points: Array  # their places in Xnew
    kind: str  # "location", "width" or "location and width"
    shift: float  # of the sampled band's middle, in analytic half-widths, at the worst point
    width_ratio: float  # sampled over analytic, at the worst point


@dataclass(frozen=True, eq=False, repr=False)
class BandComparison(Report):
    """The result of `compare_bands`. It prints as a report, and as a table in Jupyter.

    Attributes
    ----------
    verdict
        "agree", "differ", or "undecided" if there are too few effective draws to tell.
    reason
        One sentence on why.
    table
        By point: `analytic_mean`, `analytic_lower`, `analytic_upper` and the same for `sampled_`;
        `lower_mcse` and `upper_mcse`, the Monte Carlo errors of the edges' differences; `lower_z`
        and `upper_z`, sampled less analytic in standard errors; `width_ratio`, sampled over
        analytic; `inside`, the share of draws in the analytic band; `r_hat`; `ess_tail`;
        `ess_both`, which also counts the error of the analytic side; and `differs`.
    threshold
        The ``|z|`` that chance passes anywhere on the curve at most 1% of the time.
    regions
        Each run of points that differ, the worst first.

    Examples
    --------
    >>> report = pmgp.compare_bands(post, post.draw([0.5], 2000, random_seed=1) + 1, [0.5])
    >>> report.verdict, report.regions[0].kind
    ('differ', 'location')
    """

    verdict: Literal["agree", "differ", "undecided"]
    reason: str
    table: xr.Dataset
    threshold: float
    regions: tuple[Region, ...]

    @property
    def agree(self) -> bool:
        """Whether the verdict is "agree"."""
        return self.verdict == "agree"

    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        table, attrs = self.table, self.table.attrs
        z = _largest_z(table)
        rows = [
            ("draws", f"{attrs['chains']} × {attrs['draws']:,} at {len(z):,} points"),
            ("width, sampled / analytic", span(table["width_ratio"], ".2f")),
            ("draws in the analytic band", span(table["inside"], ".1%")),
            ("R-hat", span(table["r_hat"], ".3f")),
            ("tail ESS", span(table["ess_tail"], ",.0f")),
        ]
        if not np.isnan(z).all():
            worst = np.nanargmax(z)
            found = f"{z[worst]:.1f} standard errors at {place(table, worst)}"
            rows.insert(1, ("largest difference", f"{found}; chance allows {self.threshold:.1f}"))
        for region in self.regions[:_REGIONS_SHOWN]:
            sizes = f"shifted {region.shift:+.2f} half-widths, {region.width_ratio:.2f} × as wide"
            rows.append((f"differ in {region.kind}", f"{place(table, region.points)}: {sizes}"))
        if len(self.regions) > _REGIONS_SHOWN:
            rows.append(("more regions", f"{len(self.regions) - _REGIONS_SHOWN}, in .regions"))
        bands = f"Sampled and analytic {percent(attrs['prob'])} bands"
        return f"{bands}: {self.verdict}. {self.reason}", rows


def compare_bands(
    post: Posterior,
    sampled: Any,
    Xnew: TableLike,
    prob: float = 0.95,
    *,
    var_name: str | None = None,
    noise: bool = False,
    sigma_new: Numeric | None = None,
    replicate: int | None = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> BandComparison:
    """Test whether draws of a curve have the analytic band, up to Monte Carlo error.

    There is one verdict for both edges at all points, at the 1% level. It allows for correlated
    points, autocorrelated chains, and the error of the hyperparameter draws behind `post`.

    Parameters
    ----------
    post
        The posterior, or that of a component, a derivative or a group.
    sampled
        Draws at `Xnew` from any program: an array over `(chain, draw, point)`, or `(draw, point)`
        for one chain; or a DataTree or Dataset, with `var_name`; or another `Posterior` to draw
        from, such as a `LatentGP`'s.
    Xnew, prob
        The inputs of the draws, and the probability inside the pointwise bands.
    noise, sigma_new
        Whether the draws are of new observations, as in `Posterior.predict`.
    replicate
        Which curve to compare, if `y` has several replicates.

    Examples
    --------
    >>> Xnew = np.linspace(0, 3, 10)
    >>> draws = post.draw(Xnew, draws=2000, random_seed=1)
    >>> pmgp.compare_bands(post, draws, Xnew).verdict
    'agree'
    >>> pmgp.compare_bands(post, draws + 0.2, Xnew).verdict
    'differ'
    """
    access.check_posterior(post)
    check_prob(prob)
    curve = Mixtures(post, Xnew, replicate, noise, sigma_new, Execution(progressbar, executor))
    options: dict[str, Any] = {"progressbar": progressbar, "executor": executor}
    if isinstance(sampled, Posterior):
        sampled = sampled.draw(Xnew, noise=noise, sigma_new=sigma_new, random_seed=0, **options)
    draws = read_sampled(sampled, var_name, curve)
    table = _measure(draws, curve, access.draw_shape(post)[0], prob)
    known, wrong = _settle_known_points(table, post)
    # Groups and other columns with few values sort first, so that neighbours are close.
    order = np.lexsort(sorted(curve.X.T, key=lambda column: -len(np.unique(column))))
    correlations = [
        _edges.neighbour_correlations(draws, table[edge].to_numpy(), order[~known[order]])
        for edge in ("sampled_lower", "sampled_upper")
    ]
    threshold = _edges.threshold(np.concatenate(correlations), LEVEL)
    beyond = _largest_z(table) > threshold
    trusted = (table["ess_both"] >= _ESS_TO_DIFFER) & ~(table["r_hat"] > _MOST_R_HAT)
    table["differs"] = (beyond & trusted) | wrong
    verdict, reason = _verdict(table, known, prob)
    return BandComparison(verdict, reason, table, threshold, _regions(table, order, threshold))


def _measure(draws: Array, curve: Mixtures, chains: int, prob: float) -> xr.Dataset:
    step = max(_ENTRIES_AT_ONCE // draws[..., 0].size, 1)
    blocks = []
    for rows, (means, scales, df) in curve:
        for start in range(0, means.shape[1], step):
            some = slice(start, start + step)
            parts = MixtureComponents(means[:, some], scales[:, some], df)
            blocks.append(_columns(draws[..., rows][..., some].astype(float), parts, chains, prob))
    sizes = {"chains": draws.shape[0], "draws": draws.shape[1]}
    return access.by_point(blocks, curve).assign_attrs(sizes, prob=float(prob))


def _columns(draws: Array, parts: MixtureComponents, chains: int, prob: float) -> dict[str, Array]:
    lower = _edges.compare_edge((1 - prob) / 2, draws, parts, chains)
    upper = _edges.compare_edge((1 + prob) / 2, draws, parts, chains)
    with np.errstate(divide="ignore", invalid="ignore"):
        width_ratio = (upper.sampled - lower.sampled) / (upper.analytic - lower.analytic)
    return {
        "analytic_mean": parts.means.mean(axis=0),
        "analytic_lower": lower.analytic,
        "analytic_upper": upper.analytic,
        "sampled_mean": draws.mean(axis=(0, 1)),
        "sampled_lower": lower.sampled,
        "sampled_upper": upper.sampled,
        "lower_mcse": lower.mcse,
        "upper_mcse": upper.mcse,
        "lower_z": lower.z,
        "upper_z": upper.z,
        "width_ratio": width_ratio,
        "inside": np.mean((lower.analytic <= draws) & (draws <= upper.analytic), axis=(0, 1)),
        "r_hat": _edges.r_hat(draws),
        "ess_tail": np.minimum(lower.ess, upper.ess),
        "ess_both": np.minimum(lower.effective, upper.effective),
    }


def _largest_z(table: xr.Dataset) -> Array:
    return np.fmax(np.abs(table["lower_z"].to_numpy()), np.abs(table["upper_z"].to_numpy()))


def _gaps(table: xr.Dataset) -> tuple[Array, Array]:
    """Return how far each sampled edge lies above the analytic one."""
    lower = table["sampled_lower"] - table["analytic_lower"]
    return lower.to_numpy(), (table["sampled_upper"] - table["analytic_upper"]).to_numpy()


def _widths(table: xr.Dataset) -> Array:
    return (table["analytic_upper"] - table["analytic_lower"]).to_numpy()


def known_points(table: xr.Dataset, post: Posterior) -> tuple[Array, Array]:
    """Return where the analytic band has no width but for rounding, and the size of that."""
    on_own_scale = access.is_derivative(post) or access.has_likelihood(post)
    spread = 0.0 if on_own_scale else np.nanstd(post.data)
    size = np.abs(table["analytic_mean"].to_numpy())
    rounding = _ROUNDING * max(_widths(table).max(), spread) + 1e-14 * size
    return _widths(table) <= rounding, rounding


def _settle_known_points(table: xr.Dataset, post: Posterior) -> tuple[Array, Array]:
    """Set the statistics to NaN where f has no variance. Return those points, and the missed."""
    known, rounding = known_points(table, post)
    for name in ("lower_z", "upper_z", "width_ratio", "inside", "r_hat", "ess_tail", "ess_both"):
        table[name] = table[name].where(~known)
    return known, known & (np.abs(_gaps(table)).max(axis=0) > 10 * rounding)


def _verdict(table: xr.Dataset, known: Array, prob: float) -> tuple[Any, str]:
    if count := int(table["differs"].sum()):
        return "differ", f"Chance does not explain the gap at {count:,} of {len(known):,} points."
    needed = max(_ESS_TO_AGREE, round(2 * _DRAWS_IN_A_TAIL / (1 - prob)))
    r_hat, own, both = (
        table[name].to_numpy()[~known] for name in ("r_hat", "ess_tail", "ess_both")
    )
    if np.any(r_hat > _MOST_R_HAT):
        return "undecided", (
            f"The chains have not mixed: R-hat reaches {np.nanmax(r_hat):.2f}. Sample for longer."
        )
    if not np.all(both >= needed):
        own, both = np.nan_to_num(own), np.nan_to_num(both)
        enough_own = min(own.min(), table.attrs["chains"] * table.attrs["draws"]) >= needed
        return "undecided", (
            f"There are too few effective draws to tell: {np.floor(both.min()):,.0f} of the "
            f"{needed:,} needed. Take more draws{' of the hyperparameters' * int(enough_own)}."
        )
    return "agree", f"No difference at the {percent(LEVEL)} level."


def _regions(table: xr.Dataset, order: Array, threshold: float) -> tuple[Region, ...]:
    flagged = np.flatnonzero(table["differs"].to_numpy()[order])
    if not len(flagged):
        return ()
    lower, upper = _gaps(table)
    shift, stretch, half_width = (upper + lower) / 2, (upper - lower) / 2, _widths(table) / 2
    error = np.hypot(table["lower_mcse"].to_numpy(), table["upper_mcse"].to_numpy()) / 2
    z, regions = np.nan_to_num(_largest_z(table), nan=np.inf), []
    for points in np.split(order[flagged], np.flatnonzero(np.diff(flagged) > 1) + 1):
        sizes = np.abs([shift[points], stretch[points]])
        # The larger part is a cause; the smaller is one too if chance cannot explain it.
        causes = np.any(sizes > threshold * error[points], axis=1)
        causes[sizes.sum(axis=1).argmax()] = True
        kind = " and ".join(np.array(["location", "width"])[causes])
        worst = points[z[points].argmax()]
        with np.errstate(divide="ignore", invalid="ignore"):
            moved, wider = np.array([shift[worst], stretch[worst]]) / half_width[worst]
        regions.append(Region(points, kind, float(moved), float(1 + wider)))
    return tuple(sorted(regions, key=lambda region: -z[region.points].max()))
