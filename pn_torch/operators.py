"""Linear differential operators, stored as coefficients on multi-indices.

An operator is sum_alpha c_alpha(x) d^alpha. It learns the number of inputs from the points that
it is given, and :meth:`Operator.at` turns it into a functional.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from operator import index
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Atom, Functional, Term, as_outputs
from pn_torch.measures.labels import input_names
from pn_torch.measures.reading import read_table
from pn_torch.tensors import ArrayLike, as_count, as_points, as_tensor, check_finite

__all__ = ["Directional", "Gradient", "Identity", "Laplacian", "Operator", "Partial"]

#: A number, one number per point, or a function from ``n x d`` points to ``n`` numbers.
Field: TypeAlias = Any

Order: TypeAlias = tuple[int, ...]

#: The operator at ``n x d`` points: for each multi-index, what broadcasts to ``n x k``
#: coefficients, where ``k`` is the number of components per point.
Expansion: TypeAlias = dict[Order, Tensor]

_NO_GRAPH = (
    "Composition must differentiate a coefficient that varies, but autograd cannot: write it as a "
    "function of torch operations, or apply the product rule yourself."
)


LINEAR = "The equation must be linear in u: nonlinear equations are not supported."
SCALAR = "The equation must be scalar: systems of equations are not supported."


def as_field(field: Field, name: str) -> Field:
    """``field``, unless it looks as if it depended on the solution, or had several outputs."""
    if isinstance(field, Operator):
        raise TypeError(f"{name} cannot be an operator: move a linear term to the left. {LINEAR}")
    if isinstance(field, list | tuple) and any(map(callable, field)):
        raise TypeError(f"{name} must be one function, but is several. {SCALAR}")
    try:
        parameters = inspect.signature(field).parameters.values()
    except (TypeError, ValueError):  # a number, an array or a built-in function
        return field
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    needed = [p.name for p in named if p.default is p.empty]
    if len(needed) > 1 or needed == ["u"]:
        raise ValueError(
            f"{name} is a function of ({', '.join(needed)}), but it gets only the n x d points, "
            f"as in lambda X: X[:, 0], and never the solution. {LINEAR}"
        )
    return field


def field_at(field: Field, X: Tensor, name: str) -> Tensor:
    """The ``n`` finite values of ``field`` at ``n x d`` points, or one that holds at them all."""
    values = field(X) if callable(field) else field
    if isinstance(values, complex) or "complex" in str(getattr(values, "dtype", "")):
        raise ValueError(
            f"{name} is complex, but must be real. If the operators are real, solve for the real "
            "and the imaginary part in turn."
        )
    values = as_tensor(values, name).to(X.device)
    if values.shape not in ((), (len(X),), (len(X), 1)):
        raise ValueError(
            f"{name} must give one number, or one for each of the {len(X)} points, but has shape "
            f"{tuple(values.shape)}. A function gets all points at once, as n x {X.shape[-1]}."
            + f" {SCALAR}"
            * (values.ndim == 2 and len(X) in values.shape)
        )
    return check_finite(values.flatten() if values.ndim else values, name)


def _refuse_function(*_: Any) -> NoReturn:
    raise TypeError(f"A function of an operator, such as sin(u) or 1 / u, is not linear. {LINEAR}")


class Operator:
    """A linear differential operator.

    Operators add, subtract and compose (``A @ B`` or ``A(B)`` applies ``B`` first, and ``A ** 2``
    is ``A @ A``). ``c * A`` multiplies by a number, by one number per point, or by a function
    from ``n x d`` points to ``n`` numbers. Composition differentiates such a function by autograd.
    A power is never pointwise, and a function of an operator is refused, since it is not linear.

    Args:
        expand: Maps ``n x d`` points to the coefficient of each multi-index there.
        compositions: Each pair of an outer and an inner operator that went into this one.
        is_multiple: Whether it is made of :class:`Identity` and coefficients alone.

    Example:
        >>> dx = pn.operators.Partial(0)
        >>> diffusion = -dx @ ((lambda x: 1 + x[:, 0] ** 2) * dx)  # -(a u')'
        >>> diffusion.at([0.25, 0.5]).size()
        2
    """

    def __init__(
        self,
        expand: Callable[[Tensor], Expansion],
        compositions: tuple[tuple[Operator, Operator], ...] = (),
        is_multiple: bool = False,
    ) -> None:
        self.expand, self.compositions, self.is_multiple = expand, compositions, is_multiple

    def slopes(self, X: Tensor, order: Order) -> list[Tensor]:
        """The derivative ``order`` of each coefficient at ``n x d`` points, without a graph."""
        with torch.enable_grad():
            points = X.detach().requires_grad_(any(order))
            pairs = [(c, _differentiated(c, points, order)) for c in self.expand(points).values()]
        return [(0 * c if slope is None else slope).detach() for c, slope in pairs]

    def at(self, X: ArrayLike, output: ArrayLike = None) -> Functional:
        """The operator's result at each of ``[batch] x n x d`` points, as a functional.

        ``output`` is as in :class:`~pn_torch.Evaluation`.
        """
        X, labels = as_points(read_table(X, "X")), input_names(X)
        outputs, expansion = as_outputs(output, X), self.expand(X.flatten(end_dim=-2))
        k = _width(expansion)
        each = 1 if outputs is None or k == 1 else outputs.shape[-1]
        if outputs is not None and k > 1:
            outputs = outputs.tile(k)

        def term(order: Order, c: Tensor) -> Term:
            c = c.expand(-1, k).repeat_interleave(each, -1)
            return Term(
                Atom(X, order, labels=labels),
                outputs,
                c if len(c) == 1 else c.view(*X.shape[:-1], k * each),
            )

        return Functional([tuple(term(order, c) for order, c in expansion.items())])

    def __add__(self, other: Operator) -> Operator:
        if not isinstance(other, Operator):
            raise TypeError(
                "Only operators add to operators. For u -> c u, use c * Identity(), and move a "
                f"source to the right-hand side. {LINEAR}"
            )
        compositions = self.compositions + other.compositions
        return Operator(
            partial(_sum, self, other), compositions, self.is_multiple and other.is_multiple
        )

    def __radd__(self, other: Any) -> Operator:
        return self if isinstance(other, int) and other == 0 else self + other  # for sum()

    def __mul__(self, coefficient: Field) -> Operator:
        if isinstance(coefficient, Operator):
            raise TypeError(
                f"Two operators cannot be multiplied pointwise. {LINEAR} To apply A to the result "
                "of B, write A @ B."
            )
        expand = partial(_scaled, as_field(coefficient, "A coefficient"), self)
        return Operator(expand, self.compositions, self.is_multiple)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Operator:
        if isinstance(divisor, Operator):
            _refuse_function()
        return self * (1 / as_tensor(divisor, "The divisor"))

    def __neg__(self) -> Operator:
        return self * -1.0

    def __sub__(self, other: Operator) -> Operator:
        return self + -other

    def __rsub__(self, other: Any) -> Operator:
        return -self + other

    def __matmul__(self, inner: Operator) -> Operator:
        if not isinstance(inner, Operator):
            raise TypeError("An operator composes with another. For points, use operator.at(X).")
        compositions = (*inner.compositions, *self.compositions, (self, inner))
        return Operator(partial(_composed, self, inner), compositions)

    __call__ = __matmul__

    def __pow__(self, power: int) -> Operator:
        if isinstance(power, Operator) or (
            isinstance(power, int | float) and (power % 1 or power < 0)
        ):
            _refuse_function()
        if not as_count(power, "The power"):
            return Operator(partial(_derivative, ()))
        return self if power == 1 else self @ self ** (power - 1)

    __abs__ = __float__ = __rpow__ = __rtruediv__ = _refuse_function

    def __getattr__(self, name: str) -> NoReturn:
        is_function = not name.startswith("_") and hasattr(torch, name)  # as in u.sin()
        raise AttributeError(f"An operator has no attribute {name!r}." + f" {LINEAR}" * is_function)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Operator:
        if ufunc is np.multiply:
            return self * inputs[inputs[0] is self]
        _refuse_function()

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        _refuse_function()  # a tensor times an operator then goes on to __rmul__


def refuse_products(operator: Operator, X: Tensor) -> None:
    """Refuse a composition that makes sense only as a pointwise product, such as u^3 or u u'.

    Those are the compositions of two multiples of u, and of a constant one with anything.
    """
    for outer, inner in operator.compositions:
        if outer.is_multiple and (inner.is_multiple or len(*outer.expand(X).values()) < len(X)):
            raise ValueError(
                f"{LINEAR} In Identity() ** 3 or Identity() @ A, the operators are applied one "
                "after the other, which is not the product u^3 or u (A u). If that is what you "
                "mean, leave the Identity() out."
            )


class Partial(Operator):
    """The derivative in each of ``inputs`` in turn: ``Partial(0, 0, 1)`` is d^3 / dx_0^2 dx_1.

    Args:
        *inputs: Indices of inputs. Negative ones count from the end.
        order: How often to repeat them all: ``Partial(0, order=2)`` is ``Partial(0, 0)``.
    """

    def __init__(self, *inputs: int, order: int = 1) -> None:
        if not inputs:
            raise ValueError("Partial needs the index of an input, as in Partial(0).")
        super().__init__(partial(_derivative, inputs * as_count(order, "order")))


class Identity(Operator):
    """u -> u."""

    def __init__(self) -> None:
        super().__init__(partial(_derivative, ()), is_multiple=True)


class Laplacian(Operator):
    """The sum of the second derivatives in the inputs ``dims``; by default in all.

    Example:
        >>> heat = pn.operators.Partial(1) - 0.1 * pn.operators.Laplacian(dims=[0])  # u(x, t)
        >>> heat.at([[0.5, 0.1], [0.5, 0.2]]).size()
        2
    """

    def __init__(self, dims: Sequence[int] | None = None) -> None:
        super().__init__(partial(_laplacian, dims))


class Gradient(Operator):
    """The first derivatives in the inputs ``dims``; by default in all.

    It has one component per input, so its values at ``n`` points are ``n x len(dims)``.

    Example:
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)
        >>> model = pn.FunctionalGP([0.0], [0.0]).condition(pn.operators.Gradient().at(X), X.cos())
        >>> round(model.posterior(X[-1:]).mean.item(), 1)  # sin 3
        0.1
    """

    def __init__(self, dims: Sequence[int] | None = None) -> None:
        super().__init__(partial(_gradient, dims))


class Directional(Operator):
    """v . grad u. The vector is not normalised.

    Args:
        direction: ``d`` numbers, ``n x d`` for ``n`` points, or a function from ``n x d`` points
            to ``n x d`` vectors.
    """

    def __init__(self, direction: Field) -> None:
        super().__init__(partial(_directional, as_field(direction, "direction")))


def _order(inputs: Sequence[int], dim: int) -> Order:
    """The multi-index of the derivative in each of ``inputs``."""
    for i in inputs:
        if not -dim <= index(i) < dim:
            raise ValueError(f"The operator differentiates input {i}, but the points have {dim}.")
    return tuple(sum(int(i) % dim == j for i in inputs) for j in range(dim))


def _each_input(dims: Sequence[int] | None, dim: int, order: int) -> list[Order]:
    orders = [_order([i] * order, dim) for i in (range(dim) if dims is None else dims)]
    if not orders or len(set(orders)) < len(orders):
        raise ValueError(f"dims must name one or more different inputs, but is {dims}.")
    return orders


def _derivative(inputs: Sequence[int], X: Tensor) -> Expansion:
    return {_order(inputs, X.shape[-1]): X.new_ones(1, 1)}


def _laplacian(dims: Sequence[int] | None, X: Tensor) -> Expansion:
    return dict.fromkeys(_each_input(dims, X.shape[-1], 2), X.new_ones(1, 1))


def _gradient(dims: Sequence[int] | None, X: Tensor) -> Expansion:
    orders = _each_input(dims, X.shape[-1], 1)
    return dict(zip(orders, torch.eye(len(orders)).to(X).split(1)))


def _directional(direction: Field, X: Tensor) -> Expansion:
    vectors = as_tensor(direction(X) if callable(direction) else direction, "direction").to(X)
    vectors = vectors.reshape(-1, 1) if X.shape[-1] == 1 else torch.atleast_2d(vectors)
    if vectors.shape not in (X.shape, (1, X.shape[-1])):
        raise ValueError(
            f"direction must have {X.shape[-1]} entries, or that many for each of the {len(X)} "
            f"points, but has shape {tuple(vectors.shape)}."
        )
    parts = zip(_each_input(None, X.shape[-1], 1), check_finite(vectors, "direction").split(1, -1))
    # An input in which nothing is differentiated asks no smoothness of the kernel.
    constant = not (callable(direction) or vectors.requires_grad) and vectors.any()
    return {order: v for order, v in parts if not constant or v.any()}


def _width(expansion: Expansion) -> int:
    return max(c.shape[-1] for c in expansion.values())


def _sum(first: Operator, second: Operator, X: Tensor) -> Expansion:
    a, b = first.expand(X), second.expand(X)
    if _width(a) != _width(b):
        raise ValueError(f"Cannot add operators with {_width(a)} and {_width(b)} components.")
    return {order: a.get(order, 0) + b.get(order, 0) for order in a | b}  # type: ignore[misc]


def _scaled(coefficient: Field, operator: Operator, X: Tensor) -> Expansion:
    factor = field_at(coefficient, X, "The coefficient").reshape(-1, 1)
    return {order: factor * c for order, c in operator.expand(X).items()}


def _composed(outer: Operator, inner: Operator, X: Tensor) -> Expansion:
    """Leibniz's rule: d^a (c d^b) is the sum over g <= a of (a choose g) (d^g c) d^(a - g + b)."""
    result: Expansion = {}
    with torch.enable_grad():
        points = X if X.requires_grad else X.detach().requires_grad_()
        first, plain = outer.expand(X), inner.expand(X)
        try:
            second = inner.expand(points)
        except RuntimeError as error:  # NumPy has refused a tensor with a graph
            raise ValueError(_NO_GRAPH) from error
        if min(_width(first), _width(second)) > 1:
            raise ValueError(
                "Only one of two composed operators can have several components. Gradient() ** 2 "
                f"is not the squared gradient. {LINEAR}"
            )
        for (a, left), (b, right) in product(first.items(), second.items()):
            for g in product(*(range(p + 1) for p in a)):
                if (slope := _differentiated(right, points, g)) is not None:
                    order = tuple(p - q + r for p, q, r in zip(a, g, b))
                    term = math.prod(map(math.comb, a, g)) * left * slope
                    result[order] = result.get(order, 0) + term
    # Keep the graph only if it leads somewhere other than our own copy of the points.
    graph = any(c.requires_grad for c in (X, *first.values(), *plain.values()))
    return {order: c if graph else c.detach() for order, c in result.items()}


def _differentiated(c: Tensor, X: Tensor, order: Order) -> Tensor | None:
    """The derivative of ``n x k`` coefficients in their own points; ``None`` if it vanishes."""
    for step, i in enumerate(i for i, p in enumerate(order) for _ in range(p)):
        slopes = [
            torch.autograd.grad(column.sum(), X, create_graph=True, allow_unused=True)[0]
            for column in (c.unbind(-1) if c.requires_grad else ())
        ]
        if not slopes or slopes[0] is None:
            if not step and (c != c[:1]).any():
                raise ValueError(_NO_GRAPH)
            return None
        c = torch.stack([slope[:, i] for slope in slopes], dim=-1)
    return c
