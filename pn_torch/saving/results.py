"""Saving a result, and making it again. The keys here are a stored format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pn_torch import __version__
from pn_torch.autograd import any_grad_mode
from pn_torch.functionals import Functional
from pn_torch.inference.record import Records, record_of
from pn_torch.inference.result import Result, rounded
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table, outcomes
from pn_torch.measures import MeasureLike
from pn_torch.methods.dense import Inference
from pn_torch.methods.failures import estimate, reported
from pn_torch.quantities import Quantity
from pn_torch.saving import parts
from pn_torch.saving.file import read, write
from pn_torch.saving.parts import Form, Passed
from pn_torch.saving.recipe import Recipe

# What a study adds to the diagnostics of its strategy's estimate.
_FAILURES = ("failed", "failed_fidelities", "failure_reasons")

# Two answers are the same within this share of the half-width, plus this share of their size.
_OF_WIDTH, _OF_SIZE = 0.1, 1e-8


def made(recipe: Recipe) -> Result:
    """The recipe's result, which can be saved."""
    return _savable(recipe.result(), recipe)


def of_tables(recipe: Recipe) -> Result:
    """The same for tables in which a row that is not finite is a run that failed."""
    tables, failed = map(list, zip(*map(outcomes, recipe.data)))
    if not len((lost := Nodes.by_level(failed)).X):
        return made(recipe)
    result = made(replace(recipe, data=tables, settings={**recipe.settings, "failed": failed}))
    return reported(result, lost, sum(len(table.X) for table in recipe.data))


def estimated(strategy: Strategy, history: History) -> Result:
    """The strategy's estimate, which can be saved if the strategy is one of ours."""
    return _savable(estimate(strategy, history), Recipe.of_run(strategy, history))


def _savable(result: Result, recipe: Recipe | None) -> Result:
    source = result.source and _savable(result.source, recipe)
    return replace(result, saver=partial(_save, recipe) if recipe else None, source=source)


@any_grad_mode
@torch.no_grad()
def _save(recipe: Recipe, result: Result, path: str | os.PathLike[str]) -> None:
    target, inference, data = recipe.target, recipe.inference, recipe.data
    options = {option.name: getattr(inference, option.name) for option in fields(inference)}
    del options["families"], options["records"]
    content = {
        "release": __version__,
        # That for the integral, and then that for any quantities.
        "answers": [_answer(each) for each in (result.source, result) if each],
        "method": recipe.method,
        "settings": recipe.settings,
        "options": options,
        "measures": parts.measure_forms(target),
        "functional": parts.functional_form(target) if isinstance(target, Functional) else None,
        "families": parts.family_forms(inference.families),
        "quantities": parts.quantity_forms(result.quantities),
        "fits": list(map(record_of, result.fits)),
        "data": _history_form(data) if isinstance(data, History) else [t._asdict() for t in data],
    }
    write(Path(path).expanduser(), content)


def _history_form(history: History) -> Form:
    nodes = {key: getattr(history, key)._asdict() for key in ("done", "pending", "failed")}
    return nodes | {key: getattr(history, key) for key in ("Y", "Yvar", "precision", "gradients")}


def _data(form: Any) -> History | list[Table]:
    if isinstance(form, list):
        return [Table(**table) for table in form]
    nodes = {k: Nodes(v["X"], v["fidelity"].long()) for k, v in form.items() if isinstance(v, dict)}
    return History(**form | nodes)


def _numbers(result: Result) -> dict[str, Tensor]:
    lower, upper = result.interval(0.95)
    return {"mean": result.mean, "stddev": result.stddev, "lower": lower, "upper": upper}


def _answer(result: Result) -> Form:
    """Its numbers, and what is known of it beyond its recipe."""
    keys = "name", "labels", "outputs", "converged", "reason", "flags"
    return {
        **{key: getattr(result, key) for key in keys},
        "numbers": _numbers(result),
        "inputs": result.names,
        "origin": [result.origin.get(i, {}) for i in range(len(result.origin))],
        "failures": {k: result.diagnostics[k] for k in _FAILURES if k in result.diagnostics},
    }


@any_grad_mode
def load(
    path: str | os.PathLike[str],
    *,
    measure: MeasureLike | Functional | Sequence[Any] | None = None,
    families: Sequence[Any] | None = None,
    quantity: Quantity | Sequence[Quantity] | None = None,
) -> Result:
    """The result that :meth:`Result.save` wrote, on the CPU. No code in the file is run.

    It predicts, estimates, designs and resumes as the first did, with no new search for its
    parameters. ``diagnostics["saved"]`` has the numbers as they were saved. If this release gets
    others from the same values, a caution says so.

    Args:
        path: The file.
        measure: The same measure or functionals again, if they hold code of yours: a subclass of
            :class:`Measure`, or a limit that is a function.
        families: The same again, if they hold a kernel or a family of your own.
        quantity: The same again, if it holds a quantity of your own or a ``transform``.

    Raises:
        ValueError: If one of those is missing or is not the same, or if the file is damaged, too
            new, or not a saved result.

    Example:
        >>> import tempfile
        >>> result = pn.integrate(torch.sin, pn.Uniform(0, 3), budget=12)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/sine.json")
        ...     loaded = pn.load(f"{folder}/sine.json")
        >>> round(loaded.predict([1.0]).mean.item(), 3)
        0.841
    """
    passed = Passed(Path(path).expanduser(), measure, families, quantity)
    content = read(passed.path)
    try:
        return _loaded(content, passed)
    except (KeyError, TypeError) as error:  # as from a measure or an option that is new
        if content["release"] == __version__:
            raise
        raise ValueError(
            f"{passed.path} was saved by pn_torch {content['release']}, and {__version__} cannot "
            f"make it again: {error!r}. If that release is newer, upgrade pn_torch."
        ) from error


def _loaded(content: Form, passed: Passed) -> Result:
    release, (first, *rest) = content["release"], content["answers"]
    passed.check_present(
        measure=content["measures"], families=content["families"], quantity=content["quantities"]
    )
    quantities = passed.quantities(content["quantities"])
    result = _as_saved(made(_recipe(content, passed)), first, release)
    if not quantities:
        return result
    found = result.estimate(quantities)
    # Within one release, only the user's code can give other numbers from the same fit.
    own = release == __version__ and parts.own_names(content["quantities"])
    if own and not _changed(result, first).any() and _changed(found, rest[0]).any():
        raise passed.differs("quantity", ", ".join(own), "one that gives other numbers")
    return _as_saved(found, rest[0], release)


def _recipe(content: Form, passed: Passed) -> Recipe:
    functional, settings = content["functional"], content["settings"]
    measures = passed.measures(content["measures"], bool(functional), settings.get("names"))
    refusal = None
    # Another release may read the same kernel's parameters otherwise, and must still open the file.
    if content["release"] == __version__ and parts.own_names(content["families"]):
        refusal = (
            "families= is not what the result was made with: {} is missing or has another "
            "covariance. Give each kernel the starting values, priors and constraints that it had."
        )
    families, records = passed.family_list(content["families"]), Records(content["fits"], refusal)
    return Recipe(
        content["method"],
        parts.functional_from(functional, measures) if functional else measures[0],
        _data(content["data"]),
        Inference(**content["options"], families=families, records=records),
        settings,
    )


def _as_saved(result: Result, answer: Form, release: str) -> Result:
    """``result``, with the names and the standing of the one that gave ``answer``."""
    inputs, outputs = (answer[key] and tuple(answer[key]) for key in ("inputs", "outputs"))
    flags = [*answer["flags"], *result.flags]
    if (changed := _changed(result, answer)).any():
        flags.append(_caution(answer, release, int(changed.flatten().int().argmax())))
    saved = {**answer["numbers"], "release": release}
    measure = result.measure
    return replace(
        result,
        measure=measure.named(inputs) if measure and not measure.names else measure,
        inputs=inputs,
        outputs=outputs,
        labels=answer["labels"] and tuple(answer["labels"]),
        converged=answer["converged"],
        reason=answer["reason"],
        flags=tuple(dict.fromkeys(flags)),
        origin=dict(enumerate(answer["origin"])),
        diagnostics={**result.diagnostics, **answer["failures"], "saved": saved},
    )


def _changed(result: Result, answer: Form) -> Tensor:
    """Flags for the numbers whose mean or interval is not as it was saved."""
    now, saved = (
        torch.stack([numbers[key] for key in ("mean", "lower", "upper")]).detach()
        for numbers in (_numbers(result), answer["numbers"])
    )
    if now.shape != saved.shape:
        return torch.ones_like(saved[0], dtype=torch.bool)
    slack = (_OF_WIDTH * (saved[2] - saved[1]) / 2).nan_to_num(0, 0)
    same = ((now - saved).abs() <= slack) | now.isclose(saved, _OF_SIZE, 0, equal_nan=True)
    return ~same.all(0)


def _caution(answer: Form, release: str, entry: int) -> str:
    saved = answer["numbers"]
    row = (saved[key].flatten()[entry].item() for key in ("mean", "lower", "upper"))
    mean, lower, upper = rounded(*row)
    which = f", entry {entry}" * (saved["mean"].numel() > 1)
    return (
        f"pn_torch {release} saved {mean}, 95% interval [{lower}, {upper}] ({answer['name']}"
        f"{which}). The numbers here are what this installation makes of the same values; "
        "diagnostics['saved'] has the earlier ones."
    )
