"""Convergence rates: the slope of the log worst-case error against log n, beside the theory's.

python benchmarks/rates.py
"""

from functools import partial

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.means import ZeroMean

import pn_torch as pn

B = [[1.0, 0.8, -0.5], [0.8, 1.0, -0.4], [-0.5, -0.4, 1.0]]


def with_lengthscale(kernel, lengthscale=0.3):
    kernel.double().lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return kernel


def grid(n, p, shift=0.5):
    axis = (torch.arange(round(n ** (1 / p))).double() + shift) / round(n ** (1 / p))
    return torch.cartesian_prod(*[axis] * p).view(-1, p)


def cube(p):
    return pn.Uniform([0] * p, [1] * p)


def one_output(kernel, X, measure):
    model = pn.FunctionalGP(X, 0 * X[:, 0], covar_module=kernel, mean_module=ZeroMean())
    return pn.integrate_model(model, measure)


def single(kernel, p, n):
    return one_output(kernel, grid(n, p), cube(p)).worst_case_error[0]


def shared(kernel, p, n):
    model = pn.KroneckerGP(grid(n, p), torch.zeros(n, 3), None, B, kernel, ZeroMean())
    return pn.integrate_model(model, cube(p)).worst_case_error[0]


def own_nodes(kernel, p, n):
    grids = [grid(n, p, shift) for shift in (0.5, 0.2, 0.8)]
    X = torch.cat([torch.nn.functional.pad(x, (0, 1), value=i) for i, x in enumerate(grids)])
    model = pn.MultiOutputGP(X, 0 * X[:, 0], -1, None, B, kernel, ZeroMean())
    return pn.integrate_model(model, cube(p)).worst_case_error[0]


def too_smooth(kernel, truth, p, n):
    """The worst-case error of ``kernel``'s rule over the rougher space of ``truth``."""
    X, measure = grid(n, p), cube(p)
    w = one_output(kernel, X, measure).weights[0]
    z, K = pn.kernel_mean(truth, measure, X), truth(X).to_dense()
    return (pn.kernel_variance(truth, measure) - 2 * w @ z + w @ K @ w).sqrt()


def on_sphere(method, n):
    sphere = pn.UniformSphere(3)
    X = sphere.sample(n, seed=0, method=method)
    return one_output(pn.kernels.SphereSobolevKernel(), X, sphere).worst_case_error[0]


def report(name, error, sizes, theory):
    slope = np.polyfit(np.log(sizes), [error(n).log().item() for n in sizes], 1)[0]
    print(f"{name:56} slope {slope:6.2f}   theory {theory:6.2f}", flush=True)


def main():
    for method in ("fibonacci", "random"):
        report(f"Sphere, {method} nodes", partial(on_sphere, method), [32, 128, 512, 1024], -0.75)
    for p, sizes in ((1, [16, 32, 64]), (2, [144, 324, 729])):
        kernels = {nu: with_lengthscale(MaternKernel(nu)) for nu in (0.5, 1.5, 2.5)}
        for nu, kernel in kernels.items():
            for case in (single, shared, own_nodes):
                name = f"Matérn {nu}, p = {p}, {case.__name__}"
                report(name, partial(case, kernel, p), sizes, -(nu + p / 2) / p)
        for nu in (0.5, 1.5):
            error = partial(too_smooth, kernels[2.5], kernels[nu], p)
            report(
                f"Matérn 2.5 on Matérn {nu} integrands, p = {p}", error, sizes, -(nu + p / 2) / p
            )
    rbf = with_lengthscale(RBFKernel(), 0.15)
    for case in (single, own_nodes):
        for sizes in ([4, 6], [6, 9], [9, 13], [13, 18]):
            name = f"RBF, p = 1, {case.__name__}, n = {sizes[0]} to {sizes[1]}"
            report(name, partial(case, rbf, 1), sizes, -np.inf)


if __name__ == "__main__":
    with torch.no_grad():
        main()
