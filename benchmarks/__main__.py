"""Prints pmgp beside its peers. Each benchmark runs in a process of its own."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import subprocess
import sys
import warnings

# Gradients are timed on one thread. Whole runs get two cores, as do their peers.
ONE_THREAD = {
    "state_space": ["against_pymc", "against_peers", "oscillators", "spacing"],
    "gallery": ["exp_quad", "exp_quad_million", "additive", "outputs", "hilbert_space"],
    "small": ["few_rows"],
    "answers": ["hsgp_with_groups", "whole_gallery", "empty_cache"],
    "agreement": ["gallery_agreement"],
    "ozone": ["ozone"],
    "sbc_sample": ["sample_calibration"],
    "formulas": [
        "gam_against_bambi",
        "gam_many_rows",
        "gam_chicago",
        "gam_on_noise",
        "gam_coverage",
    ],
    "choice": ["choice"],
    "dense": ["one_term_small", "one_term", "several_terms"],
    "structured": ["groups", "grid", "vectorised"],
    "lattices": ["mauna_loa", "grid_with_holes", "sharp_seasons"],
    "sampling": ["million_points", "importing"],
    "exact_coverage": ["exact_coverage"],
    "after_fit": ["update", "backtest", "centring"],
    "latent": ["latent_gradient", "laplace_gradient"],
    "scaling": ["scaling"],
    "emulators": ["expected_improvement", "calibration_coverage"],
    "sweep": ["sweep"],
    "maps": ["against_gpboost", "vecchia_million", "satellite_fixed"],
    "fields": [
        "field_error",
        "counts_against_gpboost",
        "presence_against_gpboost",
        "counts_million",
        "ozone_stations",
        "cod",
    ],
    "areas": ["scotland", "areas_against_icar"],
}
TWO_THREADS = {
    "sampling": ["band", "first_draw", "against_hsgp", "million_sampled"],
    "structured": ["seasons_sampled", "groups_sampled"],
    "small": ["two_chains"],
    "latent": ["latent_sampled", "laplace_sampled", "laplace_error"],
    "maps": ["satellite_map", "satellite_sampled"],
}
BENCHMARKS = {
    name: (module, threads)
    for threads, modules in ((1, ONE_THREAD), (2, TWO_THREADS))
    for module, names in modules.items()
    for name in names
}
LIMIT_SECONDS = {
    "latent_sampled": 2400,
    "laplace_sampled": 1200,
    "million_sampled": 1200,
    "groups_sampled": 1800,
    "choice": 1200,
    "areas_against_icar": 1800,
    "sweep": 3600,
    "whole_gallery": 7200,
    "sample_calibration": 3600,
    "gallery_agreement": 7200,
    "gam_coverage": 7200,
    "satellite_sampled": 1200,
}


def run_here(name: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for row in getattr(importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}"), name)():
        print(row, flush=True)


def run_apart(name: str) -> bool:
    threads, limit = str(BENCHMARKS[name][1]), LIMIT_SECONDS.get(name, 600)
    limits = {"OPENBLAS_NUM_THREADS": threads, "OMP_NUM_THREADS": threads, "NPROC": threads}
    try:
        command = [sys.executable, "-m", "benchmarks", "--here", name]
        return not subprocess.run(command, env=os.environ | limits, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        print(f"| {name} | stopped after {limit} s | | | | |")
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--here", choices=BENCHMARKS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    if arguments.here:
        run_here(arguments.here)
    else:
        print("| Work | pmgp | Peer | Ratio | Target | |\n" + "| --- " * 6 + "|", flush=True)
        sys.exit(not all([run_apart(name) for name in arguments.names or BENCHMARKS]))
