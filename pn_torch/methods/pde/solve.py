"""The one-call solver for linear PDEs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.embeddings import covariance
from pn_torch.functionals import Functional
from pn_torch.measures import Empirical, Measure, MeasureLike, Uniform
from pn_torch.measures.labels import Names, input_names
from pn_torch.methods.pde.check import checked
from pn_torch.methods.pde.collocation import Collocation, coefficients
from pn_torch.methods.pde.conditions import Condition, Periodic, sides_of
from pn_torch.methods.pde.inference import plain
from pn_torch.methods.pde.jumps import refuse_jumps
from pn_torch.methods.pde.nodes import METHODS, as_box, design_kernel, on_sides, place
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.solution import PDESolution
from pn_torch.methods.pde.stages import MAX_NODES, Tolerance, in_stages
from pn_torch.operators import SCALAR, Field, Operator, refuse_products
from pn_torch.tensors import ArrayLike, as_count, as_points, as_tensor, map_tensors


@any_grad_mode
def solve_pde(
    operator: Operator,
    rhs: Field,
    domain: MeasureLike | ArrayLike,
    conditions: Condition | Sequence[Condition],
    n_interior: int | None = None,
    n_boundary: int | None = None,
    *,
    nodes: str | ArrayLike = "optimal",
    covar_module: Kernel | None = None,
    mean_module: Mean | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_nodes: int | None = None,
    check_values: bool = True,
    seed: int = 0,
) -> PDESolution:
    """Solve ``operator u = rhs`` by conditioning a Gaussian process on it at a few nodes.

    The error solves the same problem with the residual between the nodes as its data. A check on
    polynomials estimates it so, chooses the kernel, and widens the band. Unless you set their
    number, nodes are added until that error is below 1% of the solution's standard deviation.
    The method is that of Oates et al.,
    *Optimality Criteria for Probabilistic Numerical Methods*, Section 4.2.

    Args:
        operator: A linear differential operator from ``pn.operators``. Time is one more input.
        rhs: A number, a function from ``n x d`` points to ``n`` numbers, or one number for each
            of your own points. A function is called once for each stage, and once for the check.
        domain: A box (``pn.Uniform``, ``pn.Lebesgue`` or ``2 x d`` bounds), or ``n x d`` points
            that fill any other shape, at which the equation is imposed.
        conditions: :class:`Dirichlet`, :class:`Neumann`, :class:`Robin`, :class:`Initial`,
            :class:`Periodic` or any :class:`Condition`: one, or a list.
        n_interior: The number of nodes in a box. The default starts from 32, 200 or 400 in one,
            two or more dimensions, and adds more as needed.
        n_boundary: The number on its sides; by default as dense as those inside.
        nodes: How to place them: ``"optimal"`` (least Bayes risk; Sobol points beyond 1,000),
            ``"grid"`` or ``"sobol"``; or your own ``n x d`` interior nodes.
        covar_module: A kernel to use exactly as given, without fitting, checking or widening.
        mean_module: A mean to go with it. The default is an unknown constant.
        rtol: Add nodes until the 95% half-width is nowhere above this share of the solution's
            largest value. The result's ``converged`` and ``reason`` tell.
        atol: Or until it is nowhere above this.
        max_nodes: The most nodes in all. The default is 600 in one dimension and 1,000 in more, or
            with a tolerance four times the first ones if that is more. With your own number of
            nodes it is that number, or with a tolerance four times it.
        check_values: Whether to call ``rhs`` and the conditions' functions between the nodes, at
            up to 50,000 points each. Turn it off if they are expensive: the check then
            interpolates them, and cannot see a feature that all the nodes miss.
        seed: Fixes the nodes.

    Raises:
        ValueError: If the equation looks nonlinear, the conditions leave the solution undetermined,
            or the operator differentiates a coefficient that jumps. None of the values has then
            been asked for.

    Example:
        >>> u = pn.solve_pde(-pn.operators.Laplacian(), 2, pn.Uniform(0, 1), pn.Dirichlet(0), 10)
        >>> round(u.posterior(torch.tensor([[0.5]])).mean.item(), 4)  # x (1 - x)
        0.25
    """
    equation = Condition(operator, rhs)
    tolerance = Tolerance.of(rtol, atol, max_nodes, covar_module is None)
    conditions = list(conditions) if isinstance(conditions, list | tuple) else [conditions]  # type: ignore[list-item]
    if not conditions or not all(isinstance(c, Condition) for c in conditions):
        raise TypeError("conditions must be one or more conditions, such as pn.Dirichlet(0).")
    if mean_module is not None and covar_module is None:
        raise ValueError("A mean_module needs a covar_module: the default fit chooses both.")
    names = domain.names if isinstance(domain, Measure) else input_names(domain)
    box, interior = _domain(domain, nodes, names)
    dim = box.dim if box else interior.shape[-1]  # type: ignore[union-attr]
    if interior is None:
        n = as_count(
            {1: 32, 2: 200}.get(dim, 400) if n_interior is None else n_interior, "n_interior", 3
        )
        _check_callable(rhs, "rhs")
    elif n_interior in (None, len(interior)):
        n = as_count(len(interior), "The number of interior points", 3)
    else:
        raise ValueError(f"n_interior is {n_interior}, but {len(interior)} points are given.")
    method = nodes if isinstance(nodes, str) else "optimal"
    # Stand-ins for the interior nodes will do to refuse a problem, which is then quick.
    inside = Part(equation, "rhs", box.sample(3, seed=0) if interior is None else interior, box)  # type: ignore[union-attr]
    for condition in (equation, *conditions):
        refuse_products(
            condition.operator, inside.X if condition.points is None else condition.points
        )
    boundary = _boundary(conditions, inside, n, n_boundary, method, seed, names)
    size = n + sum(len(part.X) for part in boundary)
    limit = tolerance.limit(size, dim, interior is not None or n_interior is not None)
    refuse_jumps(inside)
    terms = [term for part in (*boundary, inside) for term in part.functional.terms()]
    levels = (coefficients(part.functional, (0,) * dim) for part in (*boundary, inside))
    if mean_module is None and not any(level.any() for level in levels):
        raise ValueError(
            "The solution is determined only up to a constant. Fix its value at one point, as in "
            "pn.Dirichlet(0, on=[point])."
        )
    if box is None:
        bounds = torch.stack(torch.cat([part.X for part in (*boundary, inside)]).aminmax(dim=0))
        probes = inside.X[:: 1 + n // 512]
    else:
        bounds, probes = box.bounds, box.sample(256, seed, "sobol")
    if covar_module is None:
        check = checked([*boundary, inside], bounds, size)
    else:
        covariance(covar_module, Functional([(term,) for term in terms]))  # refuses a rough kernel
    if interior is None:
        assert box is not None
        order = max(sum(term.atom.order) for term in terms)
        kernel = design_kernel(order, box, n) if covar_module is None else covar_module
        known = map_tensors(Functional.stack(*(p.functional for p in boundary)), Tensor.detach)
        inside = replace(inside, X=place(method, box, n, seed, kernel, operator.at, known))

    # Every check has passed, so the user's values are asked for only now.
    parts = [part.evaluated() for part in (*boundary, inside)]
    data = partial(Collocation.of, bounds=bounds, probes=probes)
    if covar_module is None:
        check = check.evaluated(parts, check_values)
        solution, parts = in_stages(parts, data, check, tolerance, limit, seed)
    else:
        solution = plain(data(parts), covar_module, mean_module)
    solution.interior, solution.boundary = parts[-1].X, torch.cat([p.X for p in parts[:-1]])
    solution.input_names = names
    return solution


def _domain(
    domain: MeasureLike | ArrayLike, nodes: str | ArrayLike, names: Names
) -> tuple[Uniform | None, Tensor | None]:
    """The box and the user's interior nodes; either may be ``None``."""
    if isinstance(nodes, str) and nodes not in METHODS:
        raise ValueError(f"nodes must be one of {METHODS} or n x d points, but is {nodes!r}.")
    if isinstance(domain, Empirical):
        domain = domain.points
    elif isinstance(domain, Measure) or len(torch.atleast_1d(as_tensor(domain, "domain"))) <= 2:
        box = as_box(domain)
        if isinstance(nodes, str):
            return box, None
        return box, box.named(names).check_points(nodes, "nodes").detach().to(box.device)
    if not isinstance(nodes, str):
        raise ValueError("The domain is a set of points already; `nodes` is for a box.")
    return None, as_points(domain, "domain").detach()


def _boundary(
    conditions: Sequence[Condition],
    equation: Part,
    n_interior: int,
    n_boundary: int | None,
    method: str,
    seed: int,
    names: Names,
) -> list[Part]:
    """Each condition with its nodes."""
    box, dim = equation.box, equation.X.shape[-1]
    if box is None and any(isinstance(condition, Periodic) for condition in conditions):
        raise ValueError("Periodic needs a box as the domain. Give your own points as `nodes`.")
    if box is None and any(condition.points is None for condition in conditions):
        raise ValueError("The domain is a set of points, so each condition needs on=points.")
    sides = sides_of(conditions, dim)
    used = sorted(set().union(*sides))
    default = len(used) * round(n_interior ** (1 - 1 / dim))
    n = default if n_boundary is None or dim == 1 else as_count(n_boundary, "n_boundary")
    total = n_interior + n + sum(len(c.points) for c in conditions if c.points is not None)
    if total > MAX_NODES:
        raise ValueError(f"This problem has {total:,} nodes, and the limit is {MAX_NODES:,}.")
    placed = {} if box is None else on_sides(method, box, used, n, seed)
    parts = []
    for i, (condition, own) in enumerate(zip(conditions, sides)):
        name = f"The values of condition {i}"
        if isinstance(condition, Periodic):
            assert box is not None
            order = max(
                1, *(term.atom.order[condition.dim] for term in equation.functional.terms())
            )
            each = (condition.matching(k, box.upper) for k in range(order))
            parts += [Part(one, name, placed[own[0]], box, tuple(own)) for one in each]
        elif condition.points is None:
            if dim > 1:
                _check_callable(condition.values, name)
            parts.append(
                Part(condition, name, torch.cat([placed[s] for s in own]), box, tuple(own))
            )
        elif len(X := as_points(condition.points, f"`on` of condition {i}", dim)):
            if names and condition.labels not in (None, names):  # its normals count by position
                raise ValueError(f"Condition {i} has the columns {condition.labels}, not {names}.")
            parts.append(Part(condition, name, X))
        else:
            raise ValueError(f"Condition {i} has no points.")
    return parts


def _check_callable(field: Field, name: str) -> None:
    if not callable(field) and as_tensor(field, name).ndim:
        raise ValueError(
            f"{name} must be a number or a function, because solve_pde places the nodes. For "
            f"values at your own points, give those points too. {SCALAR}"
        )
