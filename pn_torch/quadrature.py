"""Three ways to an integral: from a function, from data, and from a model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from botorch.utils.transforms import is_ensemble

from pn_torch.autograd import any_grad_mode
from pn_torch.functionals import Functional, Term, as_functional
from pn_torch.inference.result import Result
from pn_torch.inference.table import as_table, named_by, outcomes
from pn_torch.measures import Gaussian, MeasureLike, as_measure, cautions_of, draws_in
from pn_torch.measures.labels import output_names
from pn_torch.methods.dense import Inference
from pn_torch.models.names import inputs_of, outputs_of
from pn_torch.models.view import known_noise, posterior_of, training_data
from pn_torch.saving import Recipe, made, of_tables
from pn_torch.study import Study
from pn_torch.study.gradients import guarded
from pn_torch.study.identity import Version, origin
from pn_torch.study.loop import Exceptions
from pn_torch.tensors import EPS, ArrayLike, tensors_in

__all__ = ["integrate", "integrate_data", "integrate_model"]


def integrate(
    f: Callable[..., Any],
    measure: MeasureLike,
    budget: int = 64,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    resume: Result | None = None,
    version: Version = None,
    recheck: int | None = None,
    gradients: bool = False,
    keywords: bool = False,
    pointwise: bool = False,
    numpy: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    asynchronous: bool | None = None,
    catch: Exceptions = (),
    progress: bool = True,
    adaptive: bool = True,
    acquisition: type | None = None,
    learn_noise: bool = False,
    calibration: str = "average",
    degree: int = 0,
    families: Sequence[Any] | None = None,
    output_range: Any = None,
) -> Result:
    r"""The integral :math:`\int f \, d\mu` from few evaluations, with its uncertainty.

    If ``f`` raises or returns NaN, or the run is interrupted, the exception's ``study`` attribute
    is a :class:`Study` that holds the values so far, and its ``run(f)`` goes on from there.

    If the values have a graph, the mean is differentiable through them, with its weights fixed.

    Args:
        f: Maps an ``n x d`` float64 tensor to ``n`` values, or ``n x m`` for ``m`` integrals.
        measure: A measure or a distribution.
        budget: The most evaluations to make, counting those of a run that is resumed.
        rtol: Stop once each 95% interval's half-width is at most this share of its estimate.
        atol: Or once it is at most this. ``result.converged`` and ``result.reason`` tell.
        seed: Fixes the nodes, and so the result.
        executor: A ``concurrent.futures.Executor`` that runs the evaluations in parallel.
        path: A journal that saves each value as it comes. The same call resumes from it.
        resume: The result of an earlier call with the same ``f``, whose values are used again.
        version: Your name for ``f`` as it now is. Values that were stored under the same name are
            used without computing any again, so change it whenever ``f`` or its inputs change.
        recheck: How many stored values to compute again, to see that they are those of ``f``. By
            default a few, or none if ``version`` is theirs.
        gradients: Whether to observe the gradient of ``f`` at each node too. It comes from
            autograd, unless ``f`` returns a tuple of its values and their ``n x d`` or
            ``n x m x d`` gradients.
        keywords: Whether to call ``f(**point)``, at one point at a time, with the inputs' names.
            It gets floats, an ``int`` for a count, labels as they are, and a NumPy array for a
            vector. It returns a number, an array, or a dict of them that names the outputs.
        pointwise: Whether ``f`` takes one point of length ``d``.
        numpy: Whether ``f`` takes NumPy arrays rather than tensors.
        batch_size: The number of points in a call of ``f``; see :meth:`Study.run`.
        workers: The most calls to give the executor at once.
        asynchronous: Whether free workers go on without waiting for a stage to end. The result
            can then depend on their timing. By default they do only if the nodes ignore the values.
        catch: Exceptions from ``f`` that fail a node, as NaN then does, rather than end the run.
            Later nodes keep out of any region where they fail, and the interval allows for it.
        progress: Whether a run that lasts shows a bar.
        adaptive: Whether later nodes follow the values, in about five stages. ``False`` plans all
            nodes at once, so that they can all run in parallel.
        acquisition: A class such as :class:`~pn_torch.qBPN`, to choose the adaptive nodes.
        learn_noise: Whether the values are known to be noisy. Otherwise a run whose values look
            rough repeats a node to find out, unless ``adaptive`` is off.
        calibration: As in :func:`integrate_data`.
        degree: As in :func:`integrate_data`.
        families: As in :func:`integrate_data`.
        output_range: As in :func:`integrate_data`.

    Example:
        >>> result = pn.integrate(lambda X: X.sin() + 1, pn.Gaussian(0, 1), budget=32)
        >>> round(result.mean.item(), 3)
        1.0
    """
    study = Study(
        measure,
        budget,
        path,
        seed,
        rtol=rtol,
        atol=atol,
        adaptive=adaptive,
        acquisition=acquisition,
        learn_noise=learn_noise,
        calibration=calibration,
        degree=degree,
        families=families,
        output_range=output_range,
    )
    return study.run(
        f,
        executor,
        gradients=gradients,
        keywords=keywords,
        pointwise=pointwise,
        numpy=numpy,
        batch_size=batch_size,
        workers=workers,
        asynchronous=asynchronous,
        catch=catch,
        progress=progress,
        resume=resume,
        version=version,
        recheck=recheck,
    )


@any_grad_mode
def integrate_data(
    X: ArrayLike,
    Y: ArrayLike,
    measure: MeasureLike | Functional | Sequence[MeasureLike | Functional],
    Yvar: ArrayLike = None,
    *,
    gradients: ArrayLike = None,
    nan_is_failure: bool = False,
    learn_noise: bool = False,
    calibration: str = "average",
    degree: int = 0,
    families: Sequence[Any] | None = None,
    output_range: Any = None,
) -> Result:
    """The integral of a function that is known at some points, by the default model.

    Args:
        X: ``n x d`` nodes, or ``n`` in one dimension. They need not come from the measure.
        Y: ``n`` values, or ``n x m`` for ``m`` integrals.
        measure: A measure or a distribution. Or any functional, or a list of them and of measures,
            for their joint distribution from one fit, which has no gradient.
        Yvar: The variances of the values' noise: one in all, one per row or one per value.
        gradients: The ``n x d`` or ``n x m x d`` derivatives of the values in the inputs, with NaN
            for any that is not known. A table's columns are matched to the inputs by name.
        nan_is_failure: Whether a row with a value that is not finite is a run that failed. The
            result then learns where runs fail, as with ``catch`` in :func:`integrate`.
        learn_noise: Whether to fit a noise variance, on top of ``Yvar``. Rows with the same node
            and different values need one or the other.
        calibration: How the hyperparameters are inferred.
        degree: The degree of the polynomial mean, which is integrated exactly.
        families: What the data choose among: GPyTorch kernels, and subclasses of
            :class:`~pn_torch.families.Family`. The default is :func:`pn_torch.families.default`.
        output_range: ``(lower, upper)``, the limits that the values are known to keep. Each is a
            number, ``None``, or a list with one for each output. Intervals, bands and draws stay
            within them, and a value outside them is an error.

    Example:
        >>> X = torch.linspace(0, 1, 12, dtype=torch.float64)
        >>> round(pn.integrate_data(X, 3 * X**2, pn.Uniform(0, 1)).mean.item(), 3)
        1.0
    """
    inference = Inference(learn_noise, calibration, degree, families, output_range=output_range)
    if isinstance(measure, Functional | list | tuple):
        if nan_is_failure:
            raise ValueError("nan_is_failure needs one measure, not a functional or a list.")
        functional = as_functional(measure)
        if any(own.categories for own in functional.measures()):
            raise ValueError(
                "A Categorical input cannot be part of a functional or a list of measures here. "
                "Pass one measure, and then the others to integrate_model(result.model, ...)."
            )
        # A measure that names all the inputs picks the columns, as it does by itself.
        names = functional.map(_without_labels).names
        inputs = named_by(Gaussian([0.0] * functional.dim, 1.0).named(names), X)
        functional = functional.in_order(inputs.names)
        table = as_table(inputs, X, Y, Yvar, gradients=gradients)
        result = made(
            Recipe("functionals", functional, [table], inference, {"names": inputs.names})
        )
        result = replace(
            result, origin={0: origin({}, table.Yvar, table.precision, table.gradients)}
        )
        return guarded(result, inputs, tensors_in([functional, table.X, table.Y, gradients]))
    measure = named_by(as_measure(measure), X)
    table = as_table(measure, X, Y, Yvar, gradients=gradients, nan_is_failure=nan_is_failure)
    measure = measure if measure.device == table.X.device else measure.to(table.X.device)
    missed = [] if gradients is None else tensors_in([table.Y, gradients])
    result = guarded(of_tables(Recipe("integral", measure, [table], inference)), measure, missed)
    table = outcomes(table)[0]
    origins = {0: origin({}, table.Yvar, table.precision, table.gradients)}
    return replace(result, outputs=output_names(Y, X), origin=origins)


def _without_labels(term: Term) -> Term:
    return replace(term, atom=replace(term.atom, labels=None))


@any_grad_mode
def integrate_model(
    model: Any, measure: MeasureLike | Functional | Sequence[MeasureLike | Functional]
) -> Result:
    """The integral of an exact GP's own posterior. The model is neither fitted nor changed.

    There is no allowance for a wrong model. An ensemble gives the mixture of its members.

    Args:
        model: One of this library's models, an exact BoTorch model or a GPyTorch ``ExactGP``.
        measure: A measure or a distribution, any functional, or a list of them for their joint
            posterior. If both it and the model name their inputs, they are matched by name.

    Example:
        >>> X = torch.linspace(0, 1, 12, dtype=torch.float64)
        >>> halves = [pn.Lebesgue(0, 0.5), pn.Lebesgue(0.5, 1)]
        >>> pn.integrate_model(pn.FunctionalGP(X, 2 * X), halves).mean.round(decimals=2).tolist()
        [0.25, 0.75]
    """
    functional = as_functional(measure)
    marginal = posterior_of(model, functional)
    X, Y = training_data(model)
    name = "Log integral" if getattr(model, "log_values", False) else "Integral"
    result = Result.of(marginal, model, mixture=is_ensemble(model), X=X, Y=Y, name=name)
    result = _with_chains(result, functional)
    outputs = None if isinstance(measure, Functional | list | tuple) else outputs_of(model)
    inputs, Yvar = inputs_of(model) or functional.names, None if Y is None else known_noise(model)
    return replace(result, inputs=inputs, outputs=outputs, origin={0: origin({}, Yvar, EPS)})


def _with_chains(result: Result, functional: Functional) -> Result:
    """``result`` with the cautions of any chains in the functional, which may bound nothing."""
    measures = functional.measures()
    own, flags = result.distribution, [text for m in measures for text in cautions_of(m)]
    if not all(part.converged for measure in measures for part in draws_in(measure)):
        own = replace(own, spread=own.spread + math.inf, matrix=None)
    return replace(result, distribution=own, flags=(*result.flags, *dict.fromkeys(flags)))
