"""Finite-element solvers with two uncertain parameters. They need scikit-fem."""

import numpy as np
import skfem as fem
from scipy.sparse.linalg import eigsh, spsolve
from skfem.helpers import ddot, div, dot, grad, sym_grad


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
