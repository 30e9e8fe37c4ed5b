"""A user's function, as the loop calls it."""

from __future__ import annotations

import pickle
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.gradient_tables import as_gradients
from pn_torch.measures.alignment import aligned, as_row
from pn_torch.measures.labels import Names, output_names
from pn_torch.study.keywords import ByName
from pn_torch.study.ledger import Values
from pn_torch.study.tracing import depends_on_more, jacobians
from pn_torch.tensors import as_tensor, precision_of

#: What a function raises when it is given a shape or a type that it was not written for.
MISMATCHES = (ValueError, TypeError, IndexError, RuntimeError)

# How torch's errors name the floating-point types.
_DOUBLE = re.compile(r"\b(double|float64)(tensor)?\b", re.IGNORECASE)
_LOWER = {
    torch.bfloat16: re.compile(r"\bbfloat16", re.IGNORECASE),
    torch.float16: re.compile(r"\b(half|float16)(tensor)?\b", re.IGNORECASE),
    torch.float32: re.compile(r"\bfloat(32|tensor)?\b", re.IGNORECASE),
}
_TYPE = re.compile(r"\bd?type\b", re.IGNORECASE)

# How they refuse a tensor that requires a gradient.
_GRAPH = re.compile(r"requires?[ _]grad")


class IntegrandError(ValueError, TypeError, IndexError, RuntimeError):
    """The integrand does not take or return what was expected.

    It derives from each error that it may stand in for, so a handler for those still works.
    """


class Failure(Exception):
    """The function raised ``error``. Any other exception of a call says nothing about its nodes."""

    def __init__(self, error: Exception) -> None:
        super().__init__(repr(error))
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception that did not survive pickling would pass for a fault of the executor."""
        error, trace = self.error, "".join(traceback.format_exception(self.error))
        if _survives(error):
            return _arrived, (error, trace)
        args = [arg if _survives(arg) else repr(arg) for arg in error.args]
        state = {name: value for name, value in vars(error).items() if _survives(value)}
        return _rebuilt, (type(error), args, state, trace)


def _survives(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # an object may refuse in any way
        return False
    return True


def _arrived(error: Exception, trace: str) -> Failure:
    error.add_note(f"On the worker:\n{trace}")
    return Failure(error)


def _rebuilt(kind: type[Exception], args: list[Any], state: dict[str, Any], trace: str) -> Failure:
    error = kind.__new__(kind)  # its constructor may take other arguments than it keeps
    error.args = tuple(args)
    vars(error).update(state)
    return _arrived(error, trace)


class Answer(NamedTuple):
    """The values of one call, and how the function took its points."""

    values: Values
    dtype: torch.dtype
    traced: bool = True


@dataclass(frozen=True)
class Simulator:
    """Maps an ``n x d`` array to values. Only arrays travel to and from a worker.

    Attributes:
        function: The user's function.
        pointwise: Whether it takes one point at a time.
        numpy: Whether it takes NumPy arrays rather than tensors.
        device: Where its tensors go.
        dtype: Their type: float64, unless it has refused that.
        proven: The most points for which it has returned a right shape.
        graphs: Whether the caller wants the values' graphs.
        remote: Whether this is a copy, whose graphs do not lead to the caller's tensors.
        gradients: Whether they are wanted too.
        traced: Whether its points then require a gradient: they do, unless it has refused that.
        inputs: The names by which it may label them.
    """

    function: Callable[[Any], Any]
    pointwise: bool
    numpy: bool
    device: torch.device
    dtype: torch.dtype = torch.float64
    proven: int = 0
    graphs: bool = False
    remote: bool = False
    gradients: bool = False
    traced: bool = True
    inputs: Names = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "remote": True}

    def __call__(self, X: np.ndarray) -> Answer:
        """The values at ``X``. If the function raises, this raises :class:`Failure`."""
        try:
            return Answer(self._values(X), self.dtype, self.traced)
        except IntegrandError:
            raise
        except Exception as error:
            failure, wanted = Failure(error), self._wanted(error)
        # A function with its own adjoint may hand its points to NumPy, which takes no graph.
        if wanted is None and self._traces and _GRAPH.search(str(failure.error)):
            return replace(self, traced=False)(X)
        if wanted is None:
            raise failure  # with no context, which an executor would try to pickle too
        return replace(self, dtype=wanted)(X)

    @property
    def _traces(self) -> bool:
        return self.gradients and self.traced and not self.numpy

    def _wanted(self, error: Exception) -> torch.dtype | None:
        """The type that torch asks for in place of float64, as it does for a float32 network.

        The network may be anywhere within the function, so only the error can tell.
        """
        if self.numpy or self.dtype != torch.float64 or type(error) not in MISMATCHES:
            return None
        if (text := str(error)).startswith("mixed dtype"):  # the normalising layers name neither
            return torch.float32
        if not (_TYPE.search(text) and _DOUBLE.search(text)):
            return None
        return next((dtype for dtype, name in _LOWER.items() if name.search(text)), None)

    def _values(self, X: np.ndarray) -> Values:
        if self.pointwise:
            rows, names, slopes = [], None, []
            for x in X:
                row, names, own = self._call(x, names)
                rows.append(row)
                slopes.append(own)
            widest = max(rows, key=Tensor.numel)  # one NaN stands for all outputs of a failed run
            rows = [row * widest if row.ndim == 0 and not row.isfinite() else row for row in rows]
            for row in rows:
                if row.squeeze().ndim > 1 or row.numel() != rows[0].numel():
                    raise self.mismatch(X, f"returned shape {tuple(row.shape)}")
            precision = max(map(precision_of, rows))
            Y = torch.stack([row.double().reshape(-1) for row in rows])
        else:
            Y, names, *slopes = self._call(X)
            fits = Y.ndim in (1, 2) and len(Y) == len(X)
            if not fits and not (len(X) == 1 and Y.ndim < 2 and self._squeezes(X)):
                raise self.mismatch(X, f"returned shape {tuple(Y.shape)}")
            precision = precision_of(Y)
        Y, precision = Y.double().reshape(len(X), -1), max(precision, torch.finfo(self.dtype).eps)
        values = Values(Y.detach().numpy(), None, precision, "none" if self.graphs else "unknown")
        values = values._replace(names=names)
        if self.gradients:
            values = values._replace(gradients=np.concatenate(slopes))
        return values._replace(graph="cut" if self.remote else Y) if Y.requires_grad else values

    def _call(self, X: np.ndarray, names: Names = None) -> tuple[Tensor, Names, Any]:
        """The function's value, its outputs' names and its gradients, in the order of ``names``."""
        if self.gradients:
            value, names, gradients = self._differentiated(X, names)
        else:
            (value, names), gradients = self._read(self.function(self._points(X)), names), None
        # Copies, because the function may change its argument, and write to its value again.
        return (value if self.graphs else value.detach()).to("cpu", copy=True), names, gradients

    def _points(self, X: np.ndarray) -> Any:
        return X.copy() if self.numpy else torch.tensor(X, dtype=self.dtype, device=self.device)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _differentiated(self, X: np.ndarray, names: Names) -> tuple[Tensor, Names, Any]:
        leaf = points = self._points(X)
        if self._traces:
            (points := leaf.requires_grad_().clone()).retain_grad()
        given = self.function(points)
        is_pair = isinstance(given, tuple) and len(given) == 2
        given, gradients = given if is_pair else (given, None)
        (value, names), count = self._read(given, names), 1 if self.pointwise else len(X)
        if not count or value.numel() % count:  # its shape is refused
            return value, names, None
        shape = count, value.numel() // count, X.shape[-1]
        if not is_pair:
            if not self._traces or not (
                self.proven or value.requires_grad or torch.is_tensor(given)
            ):
                raise IntegrandError(
                    "With gradients=True, f must be written in torch so that autograd can follow "
                    "it, or else return a tuple of its values and their gradients. It did neither."
                )
            gradients = jacobians(value, leaf, count)
        elif gradients is None:
            gradients = np.full(shape, np.nan)
        try:
            labelled = as_row(given, names) if self.pointwise else given
            name = "The second entry of the tuple that f returns"
            found = as_gradients(
                gradients, shape, self.inputs, None, labelled if is_pair else None, names, name
            )
        except ValueError as error:
            raise IntegrandError(str(error)) from None
        keeps = self._traces and self.graphs and depends_on_more(value, leaf)
        return (
            value if keeps or not self._traces else value.detach(),
            names,
            found.cpu().numpy().copy(),
        )

    def _read(self, value: Any, names: Names) -> tuple[Tensor, Names]:
        value = np.nan if value is None and self.pointwise else value
        if not isinstance(value, Tensor | np.floating | float):  # which saves a cheap function time
            given = as_row(value, names) if self.pointwise else value
            value = aligned(None, None, given, outputs=names, finite=False)[1]
            names = names or output_names(given)
        return as_tensor(value, "The integrand's value", dtype=None), names

    def _squeezes(self, X: np.ndarray) -> bool:
        """Whether the function is batched, and only dropped the dimension of a batch of one.

        A batch of no points tells that apart from a pointwise function, and costs no evaluation.
        """
        try:
            return self.proven > 0 or self._call(X[:0])[0].shape[:1] == (0,)
        except MISMATCHES:
            return False

    def mismatch(self, X: np.ndarray, what: str) -> IntegrandError:
        """An error that says what the function did with ``X``, and what it should have done."""
        if isinstance(self.function, ByName):
            return IntegrandError(
                f"Given the keywords {self.function.point(X[0])}, f {what}. With keywords=True it "
                "must map them to a number, an array, or a dict of those."
            )
        n, d = X.shape
        expected = "It must map one point to a number, or to m numbers."
        if not self.pointwise:
            expected = (
                f"It must map n x d points to n or n x m values, here ({n},) or ({n}, m). If it "
                f"takes one point of shape ({d},) at a time, pass pointwise=True."
            )
        if not self.numpy:
            expected += " If it needs NumPy arrays, pass numpy=True."
        kind, shape = "an array" if self.numpy else "a tensor", (d,) if self.pointwise else (n, d)
        return IntegrandError(f"Given {kind} of shape {shape}, the integrand {what}. {expected}")
