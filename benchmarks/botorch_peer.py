"""Times BoTorch's expected improvement on the problem that `emulators.py` sends as JSON."""

import json
import sys
import timeit
import warnings

import botorch
import gpytorch
import torch

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
given = {name: torch.tensor(values) for name, values in json.load(sys.stdin).items()}
kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=6))
kernel.outputscale, kernel.base_kernel.lengthscale = given["variance"], given["ls"]
y = given["y"][:, None]
model = botorch.models.SingleTaskGP(
    given["X"],
    y,
    torch.full_like(y, given["noise"]),
    covar_module=kernel,
    mean_module=gpytorch.means.ZeroMean(),
    outcome_transform=None,
)
gain = botorch.acquisition.ExpectedImprovement(model.eval().requires_grad_(False), y.max())


def value_and_gradient() -> tuple[float, list[float]]:
    x = given["at"][None, None].requires_grad_()
    value = gain(x).sum()
    return value.item(), torch.autograd.grad(value, x)[0].ravel().tolist()


value, gradient = value_and_gradient()
seconds = min(timeit.repeat(value_and_gradient, number=1, repeat=500))
found = {"value": value, "gradient": gradient, "seconds": seconds}
print(json.dumps(found | {"version": botorch.__version__}))
