"""The likelihoods that `gam` knows by name, and the level and the scale that each gives f."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from pmgp.formulas.priors import Priors

Array = np.ndarray
NAMES = "normal", "student_t", "poisson", "negative_binomial", "bernoulli", "binomial", "gamma"
_SPELLINGS = {x.replace("_", ""): x for x in NAMES} | {"gaussian": "normal", "t": "student_t"}
_COUNTS = "poisson", "negative_binomial"


def family_name(family: object) -> str:
    """Return one of `NAMES`, or "" for a function."""
    if callable(family):
        return ""
    letters = "".join(filter(str.isalpha, str(family).lower()))
    if letters not in _SPELLINGS:
        raise ValueError(
            f"family is {family!r}. Pass one of {list(NAMES)}, or a function of f that returns a "
            "distribution, such as lambda f: pm.Geometric.dist(pm.math.sigmoid(f))."
        )
    return _SPELLINGS[letters]


@dataclass(frozen=True)
class Response:
    """The observed rows of y, with their trials and offsets."""

    name: str
    family: str
    y: Array
    trials: Array
    offset: Array

    def __post_init__(self) -> None:
        y, is_whole = self.y, self.y == np.round(self.y)
        rules = dict.fromkeys(_COUNTS, (is_whole & (y >= 0), "whole numbers of 0 or more")) | {
            "bernoulli": (np.isin(y, [0, 1]), "0 or 1"),
            "binomial": (is_whole & (y >= 0) & (y <= self.trials), "counts from 0 to trials"),
            "gamma": (y > 0, "positive numbers"),
        }
        holds, needed = rules.get(self.family, (np.True_, "finite numbers"))
        if not (holds := holds & np.isfinite(y)).all():
            raise ValueError(
                f"Column {self.name!r} of data holds {y[~holds][0]:g}, but the family takes "
                f"{needed}. Correct it, or choose another family."
            )
        if len(y) < 2 or self.scale == 0:
            raise ValueError(f"Column {self.name!r} of data is constant or empty. Pass another.")

    @property
    def rough_f(self) -> Array:
        """Each row's y on the scale of f, less the offset."""
        if self.family in ("bernoulli", "binomial"):
            return special.logit((self.y + 0.5) / (self.trials + 1)) - self.offset
        if self.family in (*_COUNTS, "gamma"):
            return np.log(self.y + 0.5 * (self.family in _COUNTS)) - self.offset
        return self.y - self.offset

    @property
    def level(self) -> float:
        """About the best constant f."""
        if self.family in ("bernoulli", "binomial"):
            share = (self.y.sum() + 0.5) / (self.trials.sum() + 1)
            return float(special.logit(share) - self.offset.mean())
        if self.family in _COUNTS:
            return float(np.log(self.y.sum() + 0.5) - special.logsumexp(self.offset))
        return float(self.rough_f.mean()) if self.family else 0.0

    @property
    def scale(self) -> float:
        """The size of a large effect: the sd of y, or 1 where f is a logarithm or a log odds."""
        return float(self.rough_f.std()) if self.family in ("normal", "student_t") else 1.0

    def likelihood(self, priors: Priors) -> Callable[..., Any]:
        """Return the distribution as a function of f, and add its parameters to the model."""
        if self.family == "student_t":
            sigma = priors.spread("sigma", self.scale)
            nu = priors.random("nu", pm.Gamma, alpha=2, beta=0.1)
            return lambda f: pm.StudentT.dist(nu, mu=f, sigma=sigma)
        if self.family in ("negative_binomial", "gamma"):
            alpha = priors.random("alpha", pm.LogNormal, mu=2, sigma=2.5)
            if self.family == "gamma":
                return lambda f: pm.Gamma.dist(alpha, alpha * pt.exp(-f))
            return lambda f: pm.NegativeBinomial.dist(mu=pt.exp(f), alpha=alpha)
        if self.family == "binomial":
            return lambda f, trials: pm.Binomial.dist(trials, logit_p=f)
        if self.family == "bernoulli":
            return lambda f: pm.Bernoulli.dist(logit_p=f)
        return lambda f: pm.Poisson.dist(pt.exp(f))
