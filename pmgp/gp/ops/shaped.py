"""f as a random variable that the sampler sees in coordinates shaped by Gaussian sites.

With a prior draw f₀ = mean + colour(z₁), and ε = √S z₂,

    f = ỹ − ε − S (K + S)⁻¹ (ỹ − f₀ − ε)

For standard normal z, that is a draw given the sites. The density of z divides them out again, so
f has its prior whatever they are, and good sites leave the posterior of z near standard normal.

A trace holds f and not z. So what is done with it afterwards does not depend on the sites.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.transform_value import TransformedValue
from pymc.logprob.transforms import Transform
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.gp.ops.evidence import Evidence
from pmgp.gp.ops.marginal import MarginalLaw
from pmgp.gp.ops.variable import Law
from pmgp.graphs.evaluator import is_random
from pmgp.graphs.tensors import Tensors
from pmgp.likelihoods.colour import Colouring
from pmgp.likelihoods.jitter import SLACK
from pmgp.likelihoods.solve import Solve
from pmgp.solvers.observations import EvidenceInputs

_NO_PRIOR_DRAWS = CheckAndRaise(
    NotImplementedError,
    "LatentGP.observe samples f in coordinates that cannot be drawn from the prior, as SMC needs. "
    "Use f = LatentGP.prior(...) in an ordinary distribution, or LaplaceGP.",
)


class ShapedInputs(NamedTuple):
    values: TensorVariable  # ỹ
    variances: TensorVariable  # S
    readable: TensorVariable  # noise with which the covariance of f has an inverse
    colouring: Tensors  # the first parameters of a `Colouring`
    prior: EvidenceInputs[TensorVariable]  # whose noise is all that is white in f

    def flat(self) -> list[Any]:
        return [*self[:3], *self.colouring, *self.prior.flat()[1:]]


@dataclass(eq=False)
class ShapedLaw(Law):
    """The prior of f. Its parameters are the `ShapedInputs`."""

    colouring: Colouring
    replicated, label = False, "LatentGP"

    def inputs(self, parameters: Tensors) -> ShapedInputs:
        end = 4 + len(self.colouring.parts)
        prior: EvidenceInputs[TensorVariable] = EvidenceInputs.of([None, *parameters[end:]])
        return ShapedInputs(*parameters[:3], parameters[3:end], prior)  # type: ignore[call-arg]

    @property
    def _prior(self) -> MarginalLaw:
        return MarginalLaw(self.colouring.options, False, None)

    def shape(self, parameters: Tensors) -> tuple[TensorLike, TensorLike]:
        return self._prior.shape(self.inputs(parameters).prior.flat()[1:])

    def draws(
        self, parameters: Tensors, count: TensorVariable, seed: TensorVariable
    ) -> TensorVariable:
        return self._prior.draws(self.inputs(parameters).prior.flat()[1:], count, seed)

    def _given_sites(
        self, inputs: ShapedInputs, values: TensorVariable, less: TensorVariable
    ) -> TensorVariable:
        noise = inputs.variances + inputs.prior.noise
        solved = Solve(self.colouring.options)(values - less, noise, *inputs.prior.slots)
        return values - inputs.variances * solved

    def _read(self, inputs: ShapedInputs, values: TensorVariable) -> TensorVariable:
        """Return the inverse of the covariance of f times the values, to a few digits."""
        options = replace(self.colouring.options, slack=SLACK)
        return Solve(options)(values, inputs.readable, *inputs.prior.slots)

    def centre(self, parameters: Tensors) -> TensorVariable:
        """Return the f of z = 0."""
        inputs = self.inputs(parameters)
        return self._given_sites(inputs, inputs.values, inputs.prior.mean[0])[None]

    def prior_size(self, parameters: Tensors) -> TensorVariable | int:
        """Return how many standard normals `prior_draw` takes."""
        return self.colouring.size(self.inputs(parameters).prior.X)

    def prior_draw(self, parameters: Tensors, z: TensorVariable) -> TensorVariable:
        inputs = self.inputs(parameters)
        return inputs.prior.mean[0] + self.colouring(z, [*inputs.colouring, *inputs.prior.slots])

    def f_of(self, parameters: Tensors, z: TensorVariable) -> TensorVariable:
        inputs, count = self.inputs(parameters), self.prior_size(parameters)
        prior, drawn = inputs.prior, self.prior_draw(parameters, z[:count])
        values = inputs.values - pt.sqrt(inputs.variances) * z[count:]
        return pt.specify_shape(self._given_sites(inputs, values, drawn), prior.X.type.shape[:1])

    def z_of(self, parameters: Tensors, f: TensorVariable) -> TensorVariable:
        """Return one of the many z that give this f."""
        inputs = self.inputs(parameters)
        gap, S = f - self.centre(parameters)[0], inputs.variances
        solved = self._read(inputs, gap)
        first = pt.zeros((self.colouring.size(inputs.prior.X),))
        second = pt.specify_shape(-(gap + S * solved) / pt.sqrt(S), inputs.prior.X.type.shape[:1])
        return pt.concatenate([first, second])

    def log_density(self, parameters: Tensors, rows: TensorVariable) -> TensorVariable:
        inputs = self.inputs(parameters)
        prior = inputs.prior._replace(noise=inputs.readable)
        return self._prior.log_density(prior.flat()[1:], rows)

    def log_density_of(self, parameters: Tensors, value: TensorVariable) -> TensorVariable:
        if not (value.owner and isinstance(value.owner.op, TransformedValue)):
            return super().log_density_of(parameters, value)
        inputs, z = self.inputs(parameters), value.owner.inputs[1]
        if not (z.name or "").endswith(f"_{SitesTransform.name}__"):
            return super().log_density_of(parameters, value)
        S, prior = inputs.variances, inputs.prior
        sites = prior._replace(y=inputs.values[None], noise=S + prior.noise)
        evidence = Evidence.of(self.colouring.options, sites.flat())[0]
        given_f = -0.5 * pt.sum((inputs.values - value) ** 2 / S + pt.log(2 * np.pi * S))
        return -0.5 * (pt.sum(z**2) + z.size * np.log(2 * np.pi)) + evidence - given_f

    def log_density_range(
        self, parameters: Tensors, f: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable]:
        """Return the middle and the half-width of what the sampler can have recorded at this f.

        The part of z that leaves f alone is standard normal, so its squared length is χ².
        """
        inputs, options = self.inputs(parameters), self.colouring.options
        prior, S, own = inputs.prior, inputs.variances, self.colouring.size(inputs.prior.X)
        residuals, n = f - prior.mean[0], S.shape[0]
        quadratic = residuals @ self._read(inputs, residuals)
        at_mean = prior._replace(y=prior.mean + pt.zeros((1, n)), noise=S + prior.noise)
        width = Evidence.of(options, at_mean.flat())[0] + 0.5 * pt.log(2 * np.pi * S).sum()
        # Read with more jitter than it has, f leaves the smallest directions of z undetermined.
        is_one_to_one = self.colouring.goes_by_row and not self.colouring.parts[0].jitter.is_least
        fewest, most = pt.maximum(own, n), n if is_one_to_one else own + n
        fewest, most = fewest - 10 * pt.sqrt(fewest), most + 10 * pt.sqrt(most) + 40
        middle = width - 0.5 * (quadratic + (fewest + most) / 2 + (own + n) * np.log(2 * np.pi))
        return middle, (most - fewest) / 4 + 0.01 * quadratic


class SitesTransform(Transform):
    """From z to f. There are more of z, so `ShapedLaw` gives their density, with no Jacobian."""

    name, ndim_supp, loses_information = "sites", 1, True

    def __init__(self, law: ShapedLaw) -> None:
        self.law = law

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.law.f_of(inputs[2:], value)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        if is_random(value):
            # PyMC also builds this graph just for its type, so only running it may raise.
            value = _NO_PRIOR_DRAWS(value, pt.isnan(value).all())
        # PyMC jitters an initial point in its own precision.
        return pt.cast(self.law.z_of(inputs[2:], value), pytensor.config.floatX)

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.constant(np.float64(0))
