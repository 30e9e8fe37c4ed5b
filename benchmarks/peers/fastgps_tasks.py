"""fastgps's side of the benchmarks. Integrals are over the unit cube; budgets are powers of two."""

import fastgps
import numpy as np
import qmcpy
import torch

torch.set_default_dtype(torch.float64)


def fitted(gp, f, budget):
    gp.add_y_next(torch.as_tensor(f(gp.get_x_next(budget).numpy())))
    gp.fit(verbose=0)
    mean, _, _, lower, upper = gp.post_cubature_ci(confidence=0.95)
    return {"mean": mean, "lower": lower, "upper": upper}


def integrate(f, dim, budget, seed):
    """A fitted GP on a digital net."""
    kernel = qmcpy.KernelDigShiftInvar(dim, torchify=True)
    return fitted(fastgps.FastGPDigitalNetB2(kernel, qmcpy.DigitalNetB2(dim, seed=seed)), f, budget)


def integrate_lattice(f, dim, budget, seed):
    """A fitted GP on a lattice, with the tent transform."""
    kernel = qmcpy.KernelShiftInvar(dim, torchify=True)
    gp = fastgps.FastGPLattice(kernel, qmcpy.Lattice(dim, seed=seed))
    return fitted(gp, lambda U: f(1 - abs(2 * U - 1)), budget)


def lattice(n, generator, shift):
    """Nodes, values, and the integral's posterior under a fixed kernel of order 2."""

    def work():
        vector = np.array(generator, dtype=np.uint64)
        nodes = qmcpy.Lattice(len(shift), seed=0, generating_vector=vector, m_max=20)
        nodes.shift = np.array([shift])
        kernel = qmcpy.KernelShiftInvar(len(shift), alpha=2, lengthscales=0.5, torchify=True)
        gp = fastgps.FastGPLattice(kernel, nodes)
        gp.add_y_next(gp.get_x_next(n).sum(-1).exp())
        return {"mean": gp.post_cubature_mean(), "variance": gp.post_cubature_var()}

    return work
