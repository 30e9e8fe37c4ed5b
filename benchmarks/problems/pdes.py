"""Linear PDEs with known solutions: manufactured ones, series, and finite elements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import pi

import numpy as np
import skfem
import torch
from skfem.helpers import dot, grad

import pn_torch as pn
from pn_torch.methods.pde import Dirichlet, Initial, Neumann, Robin
from pn_torch.operators import Directional, Identity, Laplacian, Partial

dx, dy, POISSON = Partial(0), Partial(1), -Laplacian()
LINE, SQUARE, CUBE = (pn.Uniform([0] * d, [1] * d) for d in (1, 2, 3))


@dataclass
class Problem:
    operator: pn.operators.Operator
    rhs: object
    domain: pn.Measure
    conditions: list
    solution: Callable

    @property
    def arguments(self):
        return self.operator, self.rhs, self.domain, self.conditions


def of_points(function):
    """A function of the coordinates, as one of ``n x d`` points."""
    return lambda X: function(*X.unbind(-1))


def applied(operator, u):
    """The function ``operator u``, by autograd."""

    def result(X):
        total = 0.0
        for order, coefficient in operator.expand(X).items():
            with torch.enable_grad():
                points = X.detach().requires_grad_()
                value = u(points)
                for i in np.repeat(range(len(order)), order):
                    value = value + 0 * points.square().sum(-1)  # keeps a graph
                    value = torch.autograd.grad(value.sum(), points, create_graph=True)[0][:, i]
            total = total + coefficient[:, 0] * value.detach()
        return total

    return result


def manufactured(u, operator=POISSON, domain=SQUARE, conditions=lambda u: [Dirichlet(u)]):
    u = of_points(u)
    return Problem(operator, applied(operator, u), domain, conditions(u), u)


def finite_elements(f, fixed=lambda x: x[0] > -1):
    """-Δu = f on the unit square, with u = 0 where ``fixed`` and no flux elsewhere."""

    @cache
    def solve():
        mesh = skfem.MeshQuad.init_tensor(*[np.linspace(0, 1, 101)] * 2)
        basis = skfem.Basis(mesh, skfem.ElementQuad2())
        matrix = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(basis)
        load = skfem.LinearForm(lambda v, w: f(*torch.tensor(w.x)).numpy() * v).assemble(basis)
        dofs = basis.get_dofs(mesh.facets_satisfying(fixed, boundaries_only=True))
        return basis.interpolator(skfem.solve(*skfem.condense(matrix, load, D=dofs)))

    return lambda X: torch.tensor(solve()(X.numpy().T))


def source(f):
    return Problem(POISSON, of_points(f), SQUARE, [Dirichlet(0)], finite_elements(f))


def series(term):
    k = torch.arange(1, 4001, dtype=torch.float64)
    return lambda X: term(k * pi, X[:, :1], X[:, 1:]).sum(-1)


def cooling(start, coefficient):
    """u_t = 0.1 u_xx with cold ends, from a start with the given sine coefficients."""
    exact = series(lambda w, x, t: coefficient(w) * (w * x).sin() * (-0.1 * w * w * t).exp())
    conditions = [Dirichlet(0), Initial(lambda X: start(X[:, 0]), time=1)]
    return Problem(dy - 0.1 * dx @ dx, 0, SQUARE, conditions, exact)


def in_time(u):
    return [Dirichlet(u), Initial(u, time=-1)]


def inflow(u):
    return [Dirichlet(u, on=(0, "lower")), Initial(u, time=1)]


def conductivity(X):
    return 1 + X[:, 0] ** 2 + 0.5 * (3 * X[:, 1]).sin()


DIFFUSION = -dx @ (conductivity * dx) - dy @ (conductivity * dy)

SMOOTH = {
    "sine": manufactured(lambda x, y: (pi * x).sin() * (pi * y).sin()),
    "exponential": manufactured(lambda x, y: (x + 2 * y).exp() / 10),
    "bubble": manufactured(lambda x, y: 16 * x * (1 - x) * y * (1 - y) * (x * y).exp()),
    "oblique wave": manufactured(lambda x, y: (3 * x + 2 * y).cos() + x * y),
    "two modes": manufactured(lambda x, y: (2 * pi * x).sin() * (pi * y).sin() + x),
    "sine 2x2": manufactured(lambda x, y: (2 * pi * x).sin() * (2 * pi * y).sin()),
    "logarithm": manufactured(lambda x, y: (2 + x + y * y).log()),
    "heat": manufactured(
        lambda x, t: (pi * x).sin() * (-(pi**2) * t / 4).exp(), dy - dx @ dx / 4, SQUARE, in_time
    ),
    "fast heat": manufactured(
        lambda x, t: (pi * x).sin() * (-(pi**2) * t).exp(), dy - dx @ dx, SQUARE, in_time
    ),
    "variable, Neumann": manufactured(
        lambda x, y: (2 * x).sin() * y.exp() + x * y * y,
        DIFFUSION,
        conditions=lambda u: [Dirichlet(u), Neumann(applied(dx, u), on=(0, "upper"))],
    ),
    "Robin": manufactured(
        lambda x, y: (x - y * y).cos(),
        POISSON + 2 * Identity(),
        conditions=lambda u: [
            Dirichlet(u),
            Robin(3, 1, applied(3 * Identity() - dy, u), on=(1, "lower")),
        ],
    ),
    "Helmholtz": manufactured(lambda x, y: (6 * x + 4.5 * y).sin(), POISSON - 56.25 * Identity()),
    "wave": manufactured(
        lambda x, t: (2 * pi * x).sin() * (2 * pi * t).cos(),
        dy @ dy - dx @ dx,
        conditions=lambda u: [*in_time(u), Initial(0, time=1, order=1)],
    ),
    "plate": manufactured(
        lambda x, y: ((pi * x).sin() * (pi * y).sin()) ** 2,
        Laplacian() ** 2,
        conditions=lambda u: [Dirichlet(0), Neumann(0)],
    ),
    "1-D": manufactured(lambda x: (9 * x).sin() * x.exp(), domain=LINE),
    "3-D": manufactured(lambda x, y, z: (2 * x + y).sin() * (y * z).exp(), domain=CUBE),
}

HARD = {
    "Runge": manufactured(lambda x, y: 1 / (1 + 10 * ((x - 0.4) ** 2 + (y - 0.55) ** 2))),
    "bump": manufactured(lambda x, y: (-40 * ((x - 0.3) ** 2 + (y - 0.6) ** 2)).exp()),
    "fast waves": manufactured(lambda x, y: (17 * x + 5 * y).sin() * (11 * y).cos()),
    "front": manufactured(lambda x, y: (8 * (x + 0.6 * y - 0.7)).tanh()),
    "nearby pole": manufactured(lambda x, y: ((x + 0.05) ** 2 + (y - 0.3) ** 2).log()),
    "boundary layer": manufactured(
        lambda x, y: (1 - (30 * (x - 1)).exp()) * (pi * y).sin(), POISSON + 30 * dx
    ),
    "stiff heat": manufactured(
        lambda x, t: sum((k * pi * x).sin() * (-((k * pi) ** 2) * t).exp() for k in (1, 2)),
        dy - dx @ dx,
        conditions=in_time,
    ),
    "constant source": source(lambda x, y: 1 + 0 * x),
    "step source": source(lambda x, y: (x > 0.37).double()),
    "disc source": source(lambda x, y: (torch.hypot(x - 0.45, y - 0.55) < 0.25).double()),
    "square source": source(
        lambda x, y: (torch.maximum(abs(x - 0.5), abs(y - 0.5)) < 0.2).double()
    ),
    "kinked source": source(lambda x, y: abs(x - 0.5) + abs(y - 0.3)),
    "chequered source": source(lambda x, y: ((x - 0.5) * (y - 0.5)).sign()),
    "oblique source": source(lambda x, y: (x + 2 * y > 1.3) * (pi * x).sin()),
    "half-fixed": Problem(
        POISSON,
        of_points(lambda x, y: (x > y).double()),
        SQUARE,
        [Dirichlet(0, on=(0, "lower")), Neumann(0)],
        finite_elements(lambda x, y: (x > y).double(), lambda x: x[0] < 1e-9),
    ),
    "hot lid": Problem(
        POISSON,
        0,
        SQUARE,
        [Dirichlet(0), Dirichlet(1, on=(1, "upper"))],
        series(
            lambda w, x, y: (
                (2 - 2 * w.cos())
                / w
                * (w * x).sin()
                * (w * (y - 1)).exp()
                * (-2 * w * y).expm1()
                / (-2 * w).expm1()
            )
        ),
    ),
    "root corner": manufactured(lambda x, y: torch.complex(x, y).sqrt().real),
    "quenched rod": cooling(lambda x: 1 + 0 * x, lambda w: (2 - 2 * w.cos()) / w),
    "hat start": cooling(lambda x: 1 - abs(2 * x - 1), lambda w: 8 * (w / 2).sin() / w**2),
    "box start": cooling(
        lambda x: (abs(x - 0.45) < 0.15).double(),
        lambda w: 2 * ((0.3 * w).cos() - (0.6 * w).cos()) / w,
    ),
    "moving kink": manufactured(
        lambda x, t: abs(x - 0.5 * t - 0.3), Directional([0.5, 1]), conditions=inflow
    ),
    "1-D step": manufactured(lambda x: (x - 0.37).relu() ** 2, domain=LINE),
    "1-D layer": manufactured(lambda x: (80 * (x - 1)).exp(), POISSON + 80 * dx, LINE),
    "1-D root": manufactured(lambda x: x**1.5, domain=LINE),
    "3-D step": manufactured(lambda x, y, z: (x + y - z - 0.4).relu() ** 2, domain=CUBE),
}

PROBLEMS = SMOOTH | HARD


def peak(width, *centre):
    return lambda *x: (-sum((a - b) ** 2 for a, b in zip(x, centre)) / width**2).exp()


#: Layers and local sources, for added nodes.
LOCAL = {
    "1-D layer": manufactured(lambda x: (300 * (x - 1)).exp(), POISSON + 300 * dx, LINE),
    "1-D reaction layers": manufactured(
        lambda x: 1 - (-150 * x).exp() - (150 * (x - 1)).exp(), POISSON + 150**2 * Identity(), LINE
    ),
    "1-D front": manufactured(lambda x: (40 * (x - 0.6)).tanh(), domain=LINE),
    "1-D local source": manufactured(lambda x: (1e-3 + (x - 0.3) ** 2).sqrt(), domain=LINE),
    "1-D step": HARD["1-D step"],
    "layer": manufactured(
        lambda x, y: (1 - (60 * (x - 1)).exp()) * (pi * y).sin(), POISSON + 60 * dx
    ),
    "front": manufactured(lambda x, y: (20 * (x + 0.6 * y - 0.7)).tanh()),
    "peak": manufactured(peak(0.08, 0.35, 0.6)),
    "local source": source(peak(0.07, 0.7, 0.4)),
    "nearby pole": HARD["nearby pole"],
}
