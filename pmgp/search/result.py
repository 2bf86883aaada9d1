"""What a search returns: a table, words, a kernel and code."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from pymc.gp.cov import BaseCovariance

from pmgp.data.aliases import Duration
from pmgp.data.times import parse_time_unit
from pmgp.gp import ConjugateGP
from pmgp.search.candidate import Candidate, Fitted
from pmgp.search.factors import BaseKernel, PeriodicFactor, positive_prior
from pmgp.search.series import Series

_ROWS_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class KernelSearch:
    """The result of `search_kernel`.

    Attributes
    ----------
    table
        Every kernel tried, best first: its `penalised` evidence, how far that is `behind` the
        best, its `log_evidence` and its number of `parameters`.
    description
        The winner in words.
    code
        A PyMC model of the winner, which needs `X` and `y` and defines `model` and `gp`. Its priors
        are centred on the fitted values.
    point
        The fitted values, by their names in `code`.
    gp, sigma
        The winner at those values, for `gp.condition(X, y, sigma)`.
    terms
        The kernels that `gp` adds up, by name, for `Posterior.component`.
    finished
        False if the score was still rising after `max_steps`.

    Examples
    --------
    >>> x = np.arange(30.0)
    >>> y = 0.5 * x + 0.1 * np.random.default_rng(1).normal(size=30)
    >>> found = pmgp.search_kernel(x, y, bases=["linear"], progressbar=False)
    >>> print(found.description)
    Along x, y is the sum of:
    - a constant, ...
    - a linear trend (amplitude ...)
    - noise (sd ...)
    >>> found.gp.condition(x, y, found.sigma).predict([40])["mean"].values.round().tolist()
    [20.0]
    """

    table: pd.DataFrame
    description: str
    code: str
    point: dict[str, float]
    gp: ConjugateGP
    sigma: float
    terms: dict[str, Any]
    finished: bool

    def _text(self) -> str:
        note = "\nThe score was still rising at the last step: a larger max_steps may find more."
        return self.description + ("" if self.finished else note)

    def __repr__(self) -> str:
        return f"{self._text()}\n\n{self.table.head(_ROWS_SHOWN).round(1).to_string()}"

    def _repr_html_(self) -> str:
        # These classes keep MathJax from reading a label's dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><pre>{escape(self._text())}</pre>'
            f"{self.table.head(_ROWS_SHOWN).round(1).to_html()}</div>"
        )


class _Term(NamedTuple):
    """A fitted term in the user's units."""

    number: int
    name: str
    amplitude: float
    factors: list[tuple[BaseKernel, dict[str, float]]]

    def point(self) -> dict[str, float]:
        own = {name: value for _, values in self.factors for name, value in values.items()}
        return {
            f"{name}_{self.number}": value
            for name, value in ({"eta": self.amplitude} | own).items()
        }

    def kernel(self, series: Series) -> BaseCovariance:
        kernels = (factor.kernel(series, **values) for factor, values in self.factors)
        return reduce(operator.mul, kernels) * self.amplitude**2

    def words(self, series: Series) -> str:
        (first, values), *others = self.factors
        clauses = (factor.clause(series, **own) for factor, own in others)
        what = ", ".join([first.noun(series, **values), *clauses])
        return f"{what} (amplitude {self.amplitude:.3g})"

    def lines(self, series: Series) -> Iterator[str]:
        yield f"# {self.name}"
        yield _variable(f"eta_{self.number}", positive_prior(self.amplitude))
        product = [f"eta_{self.number}**2"]
        for factor, values in self.factors:
            names = {name: f"{name}_{self.number}" for name in values}
            for name, prior in factor.priors(series, **values).items():
                yield _variable(names[name], prior)
            product.append(factor.code(series, **names))
        yield f"k_{self.number} = {' * '.join(product)}"


def _variable(name: str, prior: str) -> str:
    family, arguments = prior.split(", ", 1)
    return f'{name} = pm.{family}("{name}", {arguments})'


def _terms(series: Series, winner: Candidate) -> list[_Term]:
    terms = []
    for number, part in enumerate(sorted(winner.parts, key=lambda part: -part.log_amplitude), 1):
        pairs = zip(part.factors, part.at, strict=True)
        factors = [(factor, factor.parameters(series, at)) for factor, at in pairs]
        terms.append(
            _Term(number, part.name, series.sd * float(np.exp(part.log_amplitude)), factors)
        )
    return terms


def _code(
    series: Series, terms: list[_Term], mean: float, sigma: float, time_unit: Duration | None
) -> str:
    factors = (factor for term in terms for factor, _ in term.factors)
    definitions = {factor.definition for factor in factors if isinstance(factor, PeriodicFactor)}
    arguments = ["mean_func=pm.gp.mean.Constant(level)"]
    if terms:
        arguments.append(f"cov_func={' + '.join(f'k_{term.number}' for term in terms)}")
    if series.unit is not None:
        unit = time_unit if isinstance(time_unit, str) else str(parse_time_unit(time_unit))
        arguments.append(f"time_unit={unit!r}")
    body = [
        *(line for term in terms for line in (*term.lines(series), "")),
        _variable("level", f"Normal, mu={mean!r}, sigma={series.sd:.3g}"),
        _variable("sigma", positive_prior(sigma)),
        f"gp = pmgp.ConjugateGP({', '.join(arguments)})",
        'gp.marginal_likelihood("y", X=X, y=y, sigma=sigma)',
    ]
    model = "\n".join(["with pm.Model() as model:", *(f"    {line}".rstrip() for line in body)])
    imports = "import numpy as np\nimport pymc as pm\n\nimport pmgp"
    return "\n\n\n".join([imports, *definitions, model]) + "\n"


def _description(series: Series, terms: list[_Term], mean: float, sigma: float) -> str:
    constant, noise = f"a constant, {mean:.6g}", f"noise (sd {sigma:.3g})"
    if not terms:
        return f"No structure was found along {series.name}: y is {constant}, plus {noise}."
    parts = constant, *(term.words(series) for term in terms), noise
    return "\n- ".join([f"Along {series.name}, y is the sum of:", *parts])


def summarise(
    series: Series, tried: list[Fitted], finished: bool, time_unit: Duration | None
) -> KernelSearch:
    ranked = sorted(tried, key=lambda each: -each.penalised)
    winner = ranked[0].candidate
    table = pd.DataFrame(
        {
            "penalised": [each.penalised for each in ranked],
            "behind": [ranked[0].penalised - each.penalised for each in ranked],
            "log_evidence": [each.log_evidence for each in ranked],
            "parameters": [len(each.candidate.flat()) for each in ranked],
        },
        index=pd.Index([each.candidate.name for each in ranked], name="kernel"),
    )
    terms = _terms(series, winner)
    mean = float(series.mean + series.sd * winner.mean)
    sigma = float(series.sd * np.exp(winner.log_sigma))
    point = {name: value for term in terms for name, value in term.point().items()}
    kernels = {f"{term.number}: {term.name}": term.kernel(series) for term in terms}
    total = reduce(operator.add, kernels.values()) if terms else pm.gp.cov.Constant(0.0)
    return KernelSearch(
        table=table,
        description=_description(series, terms, mean, sigma),
        code=_code(series, terms, mean, sigma, time_unit),
        point=point | {"level": mean, "sigma": sigma},
        gp=ConjugateGP(mean_func=pm.gp.mean.Constant(mean), cov_func=total, time_unit=time_unit),
        sigma=sigma,
        terms=kernels,
        finished=finished,
    )
