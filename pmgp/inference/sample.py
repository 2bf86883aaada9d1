"""The public calls: `sample`, and `explain` for what it would do."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph.basic import Variable

from pmgp.data.aliases import Seed
from pmgp.errors import Declined
from pmgp.gp.base import trials_of
from pmgp.gp.in_model import gps_in
from pmgp.graphs.batches import shape_of, size_of
from pmgp.inference import independence, nuts, results
from pmgp.inference.modes import Peak
from pmgp.inference.parameters import Parameters
from pmgp.inference.reading import MOST_FOR_INDEPENDENCE, ModelReading, read
from pmgp.inference.target import MarginalPosterior, Recovery, Unsuitable
from pmgp.jit.cores import usable_cores
from pmgp.jit.threads import one_blas_thread
from pmgp.posterior.execution import Execution
from pmgp.posterior.predict.summaries import generator
from pmgp.posterior.results import check_count
from pmgp.solvers.memory import require_memory

Array = np.ndarray
_log = logging.getLogger("pymc")

# With these keywords the user has chosen how the model itself is stepped through, or stored.
_PYMCS_OWN: dict[str, object] = {"step": None, "trace": None, "callback": None, "init": "auto"}
_PYMCS_OWN |= {"return_inferencedata": True, "discard_tuned_samples": True}


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    model: pm.Model | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    var_names: Sequence[str] | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior, in the place of `pm.sample` and with the same result.

    Normal variables that reach a likelihood through one sum, such as a `LatentGP` or the weights
    of an `HSGP`, are integrated out and drawn afterwards. A few parameters get an independence
    sampler, which compiles nothing; many get NUTS. `pmgp.explain` says which, and why.

    Parameters
    ----------
    draws, chains, cores, model, random_seed, progressbar, var_names
        As in `pm.sample`.
    tune, **kwargs
        For NUTS, if it runs. With `step`, `init`, `trace` or `callback`, `pm.sample` does it all.

    Warns
    -----
    ConvergenceWarning
        If NUTS diverged or did not mix. The posterior's attribute `failed_checks` says the same.

    Examples
    --------
    >>> idata = pmgp.sample(500, chains=2, model=model, random_seed=1)
    >>> idata.posterior["sigma"].shape, idata.posterior.attrs["sampler"]
    ((2, 500), 'independence')
    """
    model = pm.modelcontext(model)
    cores = min(4, usable_cores()) if cores is None else check_count("cores", cores)
    chains = max(2, cores) if chains is None else check_count("chains", chains)
    named = {each.name: each for each in (*model.free_RVs, *model.deterministics)}
    names = [var_names] if isinstance(var_names, str) else var_names
    if unknown := sorted(set(names or ()) - set(named)):
        raise ValueError(f"var_names has {unknown}. Pass some of {list(named)}.")
    run = _Run(
        model,
        [each for name, each in named.items() if names is None or name in names],
        check_count("draws", draws),
        {"tune": tune, "chains": chains, "cores": cores, "progressbar": progressbar, **kwargs},
        generator(random_seed),
    )
    try:
        if chosen := [
            name for name, usual in _PYMCS_OWN.items() if kwargs.get(name, usual) != usual
        ]:
            raise Declined(f"{chosen[0]}= was given")
        if not isinstance(initvals := kwargs.get("initvals"), Mapping | None):
            raise Declined("each chain has its own initvals")
        return _until_suitable(Parameters(model, initvals), run.sample)
    except Declined as reason:
        return run.with_pymc(str(reason), names)


def _until_suitable[T](parameters: Parameters, job: Callable[[ModelReading], T]) -> T:
    """Return `job` of the model's reading, and leave out any variable that proves unsuitable."""
    left: dict[Variable, str] = {}
    while True:
        with one_blas_thread:
            reading = read(parameters, left)
        try:
            return job(reading)
        except Unsuitable as reason:
            left |= {x: str(reason) for x, z in reading.normals.items() if z in reason.normals}


@dataclass
class _Run:
    model: pm.Model
    variables: list[Variable]
    draws: int
    options: dict[str, Any]
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.start, self.is_quiet = time.perf_counter(), self.options.get("quiet", False)
        self.execution = Execution(bool(self.options["progressbar"]) and not self.is_quiet)
        self.faults: list[str] = []

    def _say(self, message: str) -> None:
        if not self.is_quiet:
            _log.info(message)

    def _checked(self, trace: xr.DataTree, names: list[str]) -> xr.DataTree:
        if self.options.get("compute_convergence_checks", True):
            self.faults += results.faults_of(trace, names)
        results.report(trace, self.faults)
        return trace

    def with_pymc(self, reason: str, names: Sequence[str] | None) -> Any:
        self._say(f"pmgp leaves the model to pm.sample: {reason}.")
        options = self.options | {"model": self.model, "random_seed": self.rng, "var_names": names}
        if self.model.data_vars and not {"step", "initvals", "trace"} & set(options):
            # Compiled code is far quicker when it knows the data. The copy is used only here.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected variables likely created by GP")
                options["model"] = freeze_dims_and_data(self.model)
        trace = pm.sample(self.draws, **options)
        if not isinstance(trace, xr.DataTree):
            return trace
        trace.posterior.attrs["sampler"] = "pm.sample"
        return self._checked(trace, [each.name for each in self.model.free_RVs])

    def sample(self, reading: ModelReading) -> xr.DataTree:
        if not reading.normals and reading.size > MOST_FOR_INDEPENDENCE:
            raise Declined(f"nothing integrates out of its {reading.size:,} parameters")
        if not self.model.free_RVs:
            raise Declined("it has no free variable")
        graphs, total = reading.folder(self.variables), self.options["chains"] * self.draws
        require_memory(
            8.0 * total * sum(map(size_of, graphs)),
            f"Holding {total:,} draws",
            "Pass fewer draws, or leave large deterministics out of var_names.",
        )
        self._say(_summary(reading))
        pilot, reason = None, f"there are {reading.size:,} parameters"
        with one_blas_thread, self.execution.showing("Sampling ...") as execution:
            target = MarginalPosterior(reading, self.options["cores"], execution)
            try:
                if reading.size <= MOST_FOR_INDEPENDENCE:
                    pilot = independence.find_modes(target, self.rng)
                    chains = independence.sample(pilot, self.options["chains"], self.draws)
                    return self._from_independence(target, chains)
                target.require_one_mode(target.initial)
            except Unsuitable:
                raise
            except Declined as declined:
                reason = f"the independence sampler failed its checks: {declined}"
        if pilot is not None and len(pilot.modes) > 1 and (share := pilot.second_mode()) > 0.01:
            self.faults.append(
                f"a second mode holds about {share:.0%}, and NUTS may not cross to it"
            )
        fit = None if pilot is None else pilot.normal_fit()
        if not reading.normals and fit is None:
            raise Declined(reason)
        self._say(f"NUTS runs, since {reason}.")
        return self._from_nuts(target, fit)

    def _from_independence(
        self, target: MarginalPosterior, chains: independence.Chains
    ) -> xr.DataTree:
        seeds, signs = chains.seeds.ravel(), chains.signs.reshape(chains.seeds.size, -1)
        dims = "chain", "draw"
        stats = {"lp": chains.log_density, "accepted": chains.moved}
        stats["diverging"] = np.zeros_like(chains.moved)
        trace = self._trace(
            target,
            chains.points,
            lambda rows, fresh: target.kept_normals(seeds[rows], signs[rows], fresh),
            xr.Dataset(
                {name: (dims, values) for name, values in stats.items()},
                dict(zip(dims, map(np.arange, chains.moved.shape), strict=True)),
            ),
            {"sampler": "independence", "evaluations": target.evaluations, **chains.checks},
            of_estimates=True,
        )
        results.report(trace, [])
        return trace

    def _from_nuts(self, target: MarginalPosterior, fit: Peak | None) -> xr.DataTree:
        unread = "initvals", "idata_kwargs", "compute_convergence_checks"
        options = {name: value for name, value in self.options.items() if name not in unread}
        points, normals, stats = nuts.sample(
            target, fit, self.draws, random_seed=self.rng, **options
        )
        sizes = list(map(size_of, target.normals))
        is_sampled = np.repeat([each in target.joint_normals for each in target.normals], sizes)
        normals = normals.reshape(points.shape[0] * points.shape[1], -1)

        def with_sampled(rows: slice, fresh: Array) -> Array:
            fresh[:, is_sampled.astype(bool)] = normals[rows]
            return fresh

        with one_blas_thread, self.execution.showing("Drawing the rest ...") as target.execution:
            trace = self._trace(target, points, with_sampled, stats, {"sampler": "NUTS"})
        return self._checked(trace, [each.name for each in self.model.free_RVs])

    def _trace(
        self,
        target: MarginalPosterior,
        points: Array,
        normals: Callable[[slice, Array], Array],
        stats: xr.Dataset,
        attrs: dict[str, Any],
        of_estimates: bool = False,
    ) -> xr.DataTree:
        """Recover every variable. `normals` fills in any that were sampled, among fresh ones."""
        recovery = Recovery(target, self.variables, of_estimates)
        front = points.shape[:2]
        flat, root = points.reshape(front[0] * front[1], -1), self.rng.integers(2**63)
        size = sum(map(size_of, target.normals))
        found = [np.empty((len(flat), *shape_of(x)), x.dtype) for x in recovery.outputs]

        def work(rows: slice) -> None:
            fresh = np.random.default_rng([root, rows.start]).standard_normal(
                (len(flat[rows]), size)
            )
            for held, values in zip(found, recovery(flat[rows], normals(rows, fresh)), strict=True):
                held[rows] = values
            target.execution.advance(0.25 * len(fresh) / len(flat))

        for _ in target.pieces(work, len(flat), recovery.width):
            pass
        if target.reading.normals:
            # Under the usual names it would be taken for the whole model's.
            stats = stats.rename({x: f"marginal_{x}" for x in ("lp", "logp") if x in stats})
        attrs = attrs | {"sampling_time": time.perf_counter() - self.start}
        attrs["integrated_out"] = ", ".join(each.name for each in target.reading.normals)
        posterior = {
            x.name: v.reshape(*front, *v.shape[1:])
            for x, v in zip(self.variables, found, strict=True)
        }
        trace = results.as_trace(self.model, posterior, stats, attrs)
        if wanted := (self.options.get("idata_kwargs") or {}).get("log_likelihood"):
            names = None if wanted is True else wanted
            pm.compute_log_likelihood(trace, var_names=names, model=self.model, progressbar=False)
        return trace


def _listed(variables: Sequence[Variable]) -> str:
    return ", ".join(each.name for each in variables) or "nothing"


def _summary(reading: ModelReading) -> str:
    return f"Integrating out {_listed(list(reading.normals))}; sampling {_listed(reading.sampled)}."


def _account(reading: ModelReading) -> str:
    with one_blas_thread:
        target = MarginalPosterior(reading, 1, Execution())
        target.require_one_mode(target.initial)
    lines = []
    for place, block in enumerate(reading.blocks):
        names = _listed([each for each, z in reading.normals.items() if z in block.normals])
        how = "by importance weights" if block.sd is None else "in closed form"
        lines.append(
            f"Integrated out of {block.variable.name}, {how}: {names} ({block.size:,} values), on "
            f"the {target.stand_ins[place].covariance.plan().name} solver."
        )
    used = {z for block in reading.blocks for z in block.normals}
    if idle := [each for each, z in reading.normals.items() if z not in used]:
        lines.append(f"Drawn afterwards, since no data depend on them: {_listed(idle)}.")
    lines += [
        f"Left to the sampler: {x.name}, since {reason}." for x, reason in reading.left.items()
    ]
    sampler = "NUTS"
    if reading.size <= MOST_FOR_INDEPENDENCE:
        sampler = "the independence sampler, or by NUTS if its checks fail"
    return "\n".join(
        [*lines, f"Sampled: {_listed(reading.sampled)} ({reading.size:,} values), by {sampler}."]
    )


def explain(model: pm.Model | None = None) -> str:
    """Say what `pmgp.sample` would integrate out, what it would leave and why, and each solver.

    Examples
    --------
    >>> with pm.Model():
    ...     slope, sd = pm.Normal("slope"), pm.HalfNormal("sd")
    ...     y = pm.Normal("y", slope * np.arange(3), sd, observed=[0.1, 0.8, 2.3])
    ...     print(pmgp.explain())
    Integrated out of y, in closed form: slope (1 values), on the ... solver.
    Sampled: sd (1 values), by the independence sampler, or by NUTS if its checks fail.
    """
    model = pm.modelcontext(model)
    try:
        lines = [_until_suitable(Parameters(model), _account)]
    except Declined as reason:
        lines = [f"The model is left to pm.sample, since {reason}."]
    for variable, regression in gps_in(model).items():
        if regression.observation.f is None:
            solver = regression.observation.explain(regression, trials_of(regression).explain())
            lines.append(f"{variable.name}: {solver}")
    return "\n".join(lines)
