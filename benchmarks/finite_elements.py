"""The limit of step size 0 on finite-element solvers with two uncertain parameters.

python benchmarks/finite_elements.py [--levels 2 3 4] [--seeds 0 1 2] [--problems NAME ...]

It needs scikit-fem. Each solver has linear triangles on meshes that halve their width. Its
reference has quadratic ones on the finest mesh, refined towards each singular point, and a Gauss
rule in the parameters. Errors and half-widths are shares of the finest mesh's own error.
"""

import argparse
from functools import partial

import numpy as np
import skfem as fem
import torch
from scipy.sparse.linalg import eigsh, spsolve
from skfem.helpers import ddot, div, dot, grad, sym_grad

import pn_torch as pn

SQUARE = pn.Uniform([0, 0], 1)


def matrix(basis, free, form):
    return fem.BilinearForm(form).assemble(basis)[free][:, free].tocsc()


def vector(basis, free, form):
    return fem.LinearForm(form).assemble(basis)[free]


def stiffness(basis, free, where=lambda x: 1.0):
    return matrix(basis, free, lambda u, v, w: where(w.x) * dot(grad(u), grad(v)))


def mass(basis, free, where=lambda x: 1.0):
    return matrix(basis, free, lambda u, v, w: where(w.x) * u * v)


def space(mesh, element, fixed=None):
    basis = fem.Basis(mesh, element)
    return basis, basis.complement_dofs(basis.get_dofs(fixed))


def membrane(mesh, element):
    """The first eigenvalue of an L-shaped membrane with an uneven density."""
    on = space(mesh, element)
    K, M, left, low = (
        stiffness(*on),
        mass(*on),
        *(mass(*on, lambda x, i=i: x[i] ** 2) for i in (0, 1)),
    )
    return lambda a, b: eigsh(K, 1, M + 2 * a * left + b * low, sigma=0, v0=M.diagonal())[0][0]


def corner(mesh, element):
    """The concentration beside the re-entrant corner of an L, with decay and a drift."""
    on = space(mesh, element)
    K, M, drift = stiffness(*on), mass(*on), matrix(*on, lambda u, v, w: grad(u)[0] * v)
    source = vector(*on, lambda v, w: np.exp(w.x[1]) * v)
    sensor = on[0].probes(np.array([[-0.25], [-0.25]])).toarray()[0, on[1]]
    return lambda a, b: sensor @ spsolve(K + 6 * a * M + (4 * b - 2) * drift, source)


def crack(mesh, element):
    """The mean temperature of a plate that is cooled along half of an edge, which is as a crack."""
    on = space(mesh, element, lambda x: (x[1] == 0) & (x[0] < 0.5))
    along, across = (matrix(*on, lambda u, v, w, i=i: grad(u)[i] * grad(v)[i]) for i in (0, 1))
    M, ones = mass(*on), vector(*on, lambda v, w: v)
    return lambda a, b: ones @ spsolve(3**a * along + across + 2 * b * M, ones)


def checkerboard(mesh, element):
    """The flow through four blocks, whose contrast is uncertain, and with it the order."""
    on = space(mesh, element, lambda x: x[0] == 0)
    K, odd = stiffness(*on), stiffness(*on, lambda x: (x[0] < 0.5) ^ (x[1] < 0.5))
    even, tilted = vector(*on, lambda v, w: v), vector(*on, lambda v, w: w.x[0] * v)
    return lambda a, b: even @ spsolve(K + (1 + 4 * a) * odd, even + b * tilted)


def cantilever(mesh, element):
    """The mean deflection of a clamped beam with a graded modulus, in plane strain."""
    mesh = mesh.scaled([3, 1])
    on = space(mesh, fem.ElementVector(element), lambda x: x[0] == 0)
    shear, bulk = (
        [matrix(*on, lambda u, v, w, i=i, f=form: (w.x[0] / 3) ** i * f(u, v)) for i in (0, 1)]
        for form in (lambda u, v: 2 * ddot(sym_grad(u), sym_grad(v)), lambda u, v: div(u) * div(v))
    )
    weight = vector(*on, lambda v, w: v[1])

    def solve(a, b):
        uniform, graded = (s + (0.7 + 2 * a) * k for s, k in zip(shear, bulk))
        return weight @ spsolve(uniform + (b - 0.5) * graded, weight)

    return solve


def vortex(mesh, element):
    """The mean of a pollutant that diffuses in a vortex."""
    on = space(mesh, element)
    K, ones = stiffness(*on), vector(*on, lambda v, w: v)
    turn = matrix(
        *on, lambda u, v, w: ((0.5 - w.x[1]) * grad(u)[0] + (w.x[0] - 0.5) * grad(u)[1]) * v
    )
    source = vector(*on, lambda v, w: np.exp(-12 * ((w.x[0] - 0.3) ** 2 + (w.x[1] - 0.6) ** 2)) * v)
    return lambda a, b: ones @ spsolve(0.05 * 3**a * K + (1 + 2 * b) * turn, source)


def cavity(mesh, element):
    """The damped response of a square cavity between its first two resonances."""
    on = space(mesh, element)
    K, M, source = stiffness(*on), mass(*on), vector(*on, lambda v, w: w.x[0] ** 2 * v)
    return lambda a, b: abs(source @ spsolve(K - (27 + 12 * a) * (1 + 0.1j + 0.2j * b) * M, source))


#: Each solver's coarsest mesh, the refinements to its finest, and its singular points.
PROBLEMS = {
    membrane: (fem.MeshTri.init_lshaped, 4, [(0, 0)]),
    corner: (fem.MeshTri.init_lshaped, 4, [(0, 0)]),
    crack: (fem.MeshTri, 5, [(0.5, 0)]),
    checkerboard: (fem.MeshTri, 5, [(0.5, 0.5)]),
    cantilever: (fem.MeshTri, 5, [(0, 0), (0, 1)]),
    vortex: (fem.MeshTri, 5, []),
    cavity: (fem.MeshTri, 5, []),
}


def gauss_rule(n=5):
    x, w = np.polynomial.legendre.leggauss(n)
    return np.stack(np.meshgrid(x, x), -1).reshape(-1, 2) / 2 + 0.5, np.outer(w, w).ravel() / 4


def on_rows(solve, X):
    return np.array([solve(*x) for x in X])


def references(problem):
    """The exact and the finest mesh's values at the Gauss rule's points."""
    start, finest, singular = PROBLEMS[problem]
    mesh = graded = start().refined(finest)
    for step in range(16 if singular else 0):
        centres = graded.p[:, graded.t].mean(1).T
        distance = np.linalg.norm(centres[:, None] - np.array(singular), axis=-1).min(1)
        graded = graded.refined(np.flatnonzero(distance < 2.0 ** (1.5 - finest - step)))
    solvers = problem(graded, fem.ElementTriP2()), problem(mesh, fem.ElementTriP1())
    return [on_rows(solve, gauss_rule()[0]) for solve in solvers]


def moments(values):
    weights = gauss_rule()[1]
    mean = weights @ values
    return np.array([mean, np.sqrt(weights @ (values - mean) ** 2)])


def scores(problem, levels, seed, exact, finest):
    """For the mean, the standard deviation and the values: error, half-width and coverage."""
    start, top, _ = PROBLEMS[problem]
    refinements = np.arange(top - levels + 1, top + 1)
    fs = [
        partial(on_rows, problem(start().refined(k), fem.ElementTriP1()))
        for k in refinements.tolist()
    ]
    costs = 4.0 ** (refinements - top)
    result = pn.integrate_multi_fidelity(
        fs, SQUARE, costs, 16, seed=seed, step_sizes=0.5**refinements, numpy=True, progress=False
    )
    answers = result, result.estimate(pn.quantities.StdDev()), result.predict(gauss_rule()[0])
    rows = []
    for answer, truth, own in zip(answers, [*moments(exact), exact], [*moments(finest), finest]):
        mean, lower, upper = (t.flatten().numpy() for t in (answer.mean, *answer.interval()))
        sizes = [
            np.abs(e).mean() / np.abs(own - truth).mean() for e in (mean - truth, upper - mean)
        ]
        rows.append([*sizes, np.mean((lower <= truth) & (truth <= upper))])
    return rows, result.diagnostics["order"].item()


def line(name, rows):
    """Geometric means of the errors and the half-widths, and the shares that are covered."""
    sizes, covered = np.exp(np.log(np.array(rows)[..., :2]).mean(0)), np.mean(rows, 0)[:, 2]
    cells = [f"{e:6.2g} ± {w:<5.2g} {c:4.0%}" for (e, w), c in zip(sizes, covered)]
    return f"{name:14}" + " | ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--problems", nargs="+", default=[p.__name__ for p in PROBLEMS])
    options = parser.parse_args()
    known = {p: references(p) for p in PROBLEMS if p.__name__ in options.problems}
    for levels in options.levels:
        print(f"{levels} meshes: the mean, the standard deviation, the values, and the order")
        every = []
        for problem, both in known.items():
            rows, orders = zip(*(scores(problem, levels, seed, *both) for seed in options.seeds))
            print(line(problem.__name__, rows), f"| {np.median(orders):.2f}", flush=True)
            every += rows
        print(line("all", every))


if __name__ == "__main__":
    with torch.no_grad():
        main()
