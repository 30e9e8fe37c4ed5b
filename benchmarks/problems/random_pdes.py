"""Random well-posed linear PDEs with known solutions, each fixed by a seed and an index."""

from math import pi

import numpy as np
import torch
from scipy.special import exp1

import pn_torch as pn
from pn_torch.operators import Directional, Identity, Laplacian, Partial

from .pdes import Problem, applied


class Draw:
    """The ingredients of one problem on a random box, as functions of its unit coordinates."""

    def __init__(self, random, dim):
        self.random, self.dim = random, dim
        lower = self.uniform(-1, 1, dim)
        self.widths = self.uniform(-0.4, 0.4, dim).exp()
        self.box = pn.Uniform(lower, lower + self.widths)
        self.unit = lambda X: (X - lower) / self.widths

    def uniform(self, lower, upper, *shape):
        return torch.tensor(self.random.uniform(lower, upper, shape), dtype=torch.float64)

    def smooth(self, frequency=4.0):
        """A few plane waves, on a trend."""
        waves, phases = self.uniform(-frequency, frequency, self.dim, 3), self.uniform(0, 6, 3)
        sizes, trend = self.uniform(0.3, 1, 3), self.uniform(-1, 1, self.dim)
        return lambda X: (
            (self.unit(X) @ waves + phases).sin() @ sizes + (self.unit(X) @ trend).exp()
        )

    def plane(self):
        """The signed distance from a random plane through the middle of the box."""
        normal, point = self.uniform(-1, 1, self.dim), self.uniform(0.25, 0.75, self.dim)
        return lambda X: (self.unit(X) - point) @ (normal / normal.norm())

    def squared_distance(self):
        centre = self.uniform(0.25, 0.75, self.dim)
        return lambda X: (self.unit(X) - centre).square().sum(-1)

    def diffusion(self, inputs=None):
        """-div(a grad u), for an a that varies up to twentyfold."""
        field, strength = self.smooth(), self.uniform(0, 0.5)

        def a(X):
            return (strength * (field(X) - 1)).exp()

        return -sum(Partial(i) @ (a * Partial(i)) for i in inputs or range(self.dim))

    def conditions(self, u):
        """Dirichlet, perhaps with one side that is Neumann or Robin."""
        i, kind = int(self.random.integers(self.dim)), self.random.integers(4)
        if kind > 1:
            return [pn.Dirichlet(u)]
        a = float(kind * self.uniform(0.5, 5))
        values = applied(a * Identity() + Partial(i), u)
        return [pn.Dirichlet(u), pn.Robin(a, 1, values, on=(i, "upper"))]

    def plus_smooth(self, u):
        other, share = self.smooth(), self.uniform(0, 0.3) * self.random.integers(2)
        return lambda X: u(X) + share * other(X)


def variable(draw):
    u = draw.smooth()
    return draw.diffusion(), u, draw.conditions(u)


def advection(draw):
    u, speed = draw.smooth(), draw.uniform(-1, 1, draw.dim) * 10 ** draw.uniform(0, 2)
    return draw.diffusion() + Directional(speed), u, [pn.Dirichlet(u)]


def reaction(draw):
    """Of either sign; half of the negative ones lie within 3% of the first resonance."""
    u, first = draw.smooth(), (pi / draw.widths).square().sum()
    near = 1 + draw.random.choice([-1, 1]) * 10 ** draw.uniform(-4, -1.5)
    rates = [10 ** draw.uniform(0, 3), -first * near, -first * draw.uniform(0, 4)]
    mode = draw.uniform(0, 30) * draw.random.integers(2)

    def solution(X):
        return u(X) + mode * (pi * draw.unit(X)).sin().prod(-1)

    operator = -Laplacian() + rates[draw.random.integers(3)] * Identity()
    return operator, solution, [pn.Dirichlet(solution)]


def layer(draw):
    """A boundary layer at the outflow."""
    rate, profile = 10 ** draw.uniform(1, 2), draw.smooth(2 * (draw.dim > 1))
    u = draw.plus_smooth(lambda X: (rate * (draw.unit(X)[:, 0] - 1)).exp() * profile(X))
    return -Laplacian() + rate / draw.widths[0] * Partial(0), u, [pn.Dirichlet(u)]


def rough_source(draw):
    """A jump or a kink along a plane."""
    plane, power = draw.plane(), draw.random.choice([2, 2, 2.5, 3])
    u = draw.plus_smooth(lambda X: plane(X).relu() ** power)
    return draw.diffusion(), u, draw.conditions(u)


def growth(draw):
    """An initial-value problem, whose last input is time."""
    rate, time, other = draw.uniform(-15, 10), draw.dim - 1, draw.smooth()
    share, space = draw.uniform(0, 1) * draw.random.integers(2), list(range(time))

    def u(X):
        Z = draw.unit(X)
        return (rate * Z[:, -1]).exp() * (pi * Z[:, :-1]).sin().prod(-1) + share * other(X)

    own = rate / draw.widths[-1] + 0.1 * (pi / draw.widths[:-1]).square().sum()
    operator, conditions = Partial(time) - own * Identity(), [pn.Initial(u, time=time)]
    if space:
        operator, conditions = operator - 0.1 * Laplacian(space), [*conditions, pn.Dirichlet(u)]
    return operator, u, conditions


def transport(draw):
    """A kink that is carried across the box; in 1-D, a source with a jump."""
    speed, plane = draw.uniform(0.3, 1, draw.dim), draw.plane()
    middle, inflow = draw.box.bounds.mean(0), [(i, "lower") for i in range(draw.dim)]

    def kink(X):
        back = X - (X - middle)[:, -1:] * speed / speed[-1]
        return plane(back if draw.dim > 1 else X).abs()

    u = draw.plus_smooth(kink)
    return Directional(speed), u, [pn.Dirichlet(u, on=inflow)]


def front(draw):
    plane, steepness = draw.plane(), draw.uniform(4, 30 / draw.dim)
    u = draw.plus_smooth(lambda X: (steepness * plane(X)).tanh())
    return -Laplacian() + draw.uniform(-3, 30) * Identity(), u, draw.conditions(u)


def inclusion(draw):
    """A source that jumps on a sphere, with advection."""
    squares, radius = draw.squared_distance(), draw.uniform(0.2, 0.4)
    u = draw.plus_smooth(lambda X: (1 - squares(X) / radius**2).relu() ** 2)
    return -Laplacian() + Directional(draw.uniform(-8, 8, draw.dim)), u, draw.conditions(u)


def variable_reaction(draw):
    """A rate that changes its sign in the box, under a local source."""
    field, size, squares = draw.smooth(), draw.uniform(3, 30), draw.squared_distance()
    sharpness = draw.uniform(10, 100 / draw.dim)
    u = draw.plus_smooth(lambda X: (-sharpness * squares(X)).exp())
    operator = draw.diffusion() + (lambda X: size * (field(X) - 1)) * Identity()
    return operator, u, draw.conditions(u)


def oscillation(draw):
    """Free waves, up to 50 of them across an interval: at rest or standing, or running in time."""
    k = draw.uniform(*np.log([[20, 300], [8, 40], [6, 14]][draw.dim - 1])).exp()
    phase, size, other = draw.uniform(0, 6), 10 ** draw.uniform(-2, 0), draw.smooth()
    direction, time = draw.uniform(0.2, 1, draw.dim), draw.dim - 1
    wave = k * direction / direction.norm() / draw.widths

    def u(X):
        return size * (X @ wave + phase).sin() + other(X)

    operator = Laplacian() + wave.square().sum() * Identity()
    if draw.random.integers(2):
        return operator, u, draw.conditions(u)
    conditions = [pn.Initial(u, time=time), pn.Initial(applied(Partial(time), u), time, order=1)]
    if time:
        squared_speed = wave[-1].square() / wave[:-1].square().sum()
        operator = Partial(time, time) - squared_speed * Laplacian(range(time))
        conditions.append(pn.Dirichlet(u))
    return operator, u, conditions


def stiffness(draw):
    """A decay, or a layer of reaction or advection, up to 10,000 times thinner than the box."""
    rate, other = 10 ** draw.uniform(1.5, 4.5 - draw.dim / 2 - (draw.dim > 1)), draw.smooth()
    last, kind = draw.dim - 1, draw.random.integers(3)

    def u(X):
        Z = draw.unit(X)
        return (-rate * Z[:, -1]).exp() * (pi * Z[:, :-1]).sin().prod(-1) + other(X)

    own, across = rate / draw.widths[-1], (pi / draw.widths[:-1]).square().sum()
    if kind == 0:
        return -Laplacian() + (own**2 - across) * Identity(), u, [pn.Dirichlet(u)]
    if kind == 1:
        return -Laplacian() - (own - across / own) * Partial(last), u, [pn.Dirichlet(u)]
    if not last:
        return Partial(0) + own * Identity(), u, [pn.Initial(u, time=0)]
    operator = Partial(last) - own / across * Laplacian(range(last))
    return operator, u, [pn.Initial(u, time=last), pn.Dirichlet(u)]


def narrow_source(draw):
    """A Gaussian of unit mass that the first nodes miss, on a smooth source or on none."""
    centre = draw.box.unstandardize(draw.uniform(0.15, 0.85, draw.dim))
    width = 10 ** draw.uniform(*[(-3.3, -1.8), (-2.2, -1.4), (-1.6, -1.2)][draw.dim - 1])
    other, share = draw.smooth(), draw.uniform(0, 0.3) * draw.random.integers(2)

    def u(X):
        r = (X - centre).norm(dim=-1)
        z = r / width / 2**0.5
        if draw.dim == 1:
            potential = -r * z.erf() / 2 - width * (-z * z).exp() / (2 * pi) ** 0.5
        elif draw.dim == 2:
            potential = -(2 * r.log() + torch.as_tensor(exp1(z.square().numpy()))) / (4 * pi)
        else:
            potential = z.erf() / (4 * pi * r)
        return potential + share * other(X)

    def source(X):
        bump = (-((X - centre) / width).square().sum(-1) / 2).exp()
        return bump / (2 * pi * width**2) ** (draw.dim / 2) - share * applied(Laplacian(), other)(X)

    return -Laplacian(), u, [pn.Dirichlet(u)], source


def periodic(draw):
    """Periodic in the first input or in all: with a reaction, or carried along in time."""
    count = draw.dim if draw.random.integers(2) else 1
    turns = draw.uniform(1, 1 + 5 / draw.dim**2, count).floor()
    phase, strength, other = draw.uniform(0, 6), draw.uniform(0.3, 1.5), draw.smooth()

    def u(X):
        Z = draw.unit(X)
        rest = other(torch.cat([0 * X[:, :count], X[:, count:]], -1))
        return (strength * (2 * pi * Z[:, :count] @ turns + phase + rest).sin()).exp() * rest

    conditions, time = [pn.Periodic(i) for i in range(count)], draw.dim - 1
    if count < draw.dim and draw.random.integers(2):
        operator = Partial(time) + draw.uniform(-3, 3) * Partial(0)
        operator = operator - 10 ** draw.uniform(-2, 0) * Laplacian(range(time))
        return operator, u, [*conditions, pn.Initial(u, time), *[pn.Dirichlet(u)] * (time > 1)]
    operator = -Laplacian() + draw.uniform(-5, 5) * Partial(0) + draw.uniform(-20, 30) * Identity()
    return operator, u, conditions + [pn.Dirichlet(u)] * (count < draw.dim)


#: The solver was developed with seed 0.
KINDS = [variable, advection, reaction, layer, rough_source, growth, transport]
KINDS += [front, inclusion, variable_reaction, oscillation, stiffness, narrow_source, periodic]


def generate(seed, index, kinds=KINDS):
    """A name, a problem, and the keywords that set its nodes: 24 to 200, or the default."""
    random = np.random.default_rng([seed, index])
    kind, dim = kinds[index % len(kinds)], int(random.choice([1, 2, 3], p=[0.35, 0.5, 0.15]))
    draw = Draw(random, dim)
    operator, u, conditions, *source = kind(draw)
    n = round(24 * (200 / 24) ** random.uniform(0.4 * (dim == 3), 1 - 0.3 * (dim == 1)))
    nodes = str(random.choice(["optimal", "sobol", "grid"], p=[0.5, 0.3, 0.2]))
    if random.uniform() < [0.6, 0.15, 0.0][dim - 1]:  # in more inputs, adding nodes is slow
        n = None
    problem = Problem(operator, *source or [applied(operator, u)], draw.box, conditions, u)
    name = f"{kind.__name__}, {dim}-D, {n or 'default'} {nodes}"
    return name, problem, {"n_interior": n, "nodes": nodes}
