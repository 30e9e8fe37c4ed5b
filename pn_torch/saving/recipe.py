"""What a result is made from. The names of the methods and their settings are a stored format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.measures.substitution import has_region
from pn_torch.methods.dense import Inference, Integration, TableFit, integral_of
from pn_torch.methods.evidence.strategy import Evidence
from pn_torch.methods.failures import estimate
from pn_torch.methods.fidelities import MultiFidelity, fit_levels, multilevel
from pn_torch.methods.functionals import functionals_of
from pn_torch.methods.lattice import WithLattices
from pn_torch.methods.propagation import Propagation
from pn_torch.methods.regions import Substituted, check_no_range, from_tables, on_region
from pn_torch.methods.related import Related


def _integral(tables: list[Table], measure: Measure, inference: Inference) -> Result:
    return integral_of(TableFit(inference, tables[0], measure))


def _fidelities(tables: list[Table], measure: Measure, **options: Any) -> Result:
    return fit_levels(tables, measure, **options).result()


def _lattices(measure: Measure, inference: Inference, seed: int, switch: int) -> Strategy:
    return WithLattices(Integration(measure, seed, inference=inference), switch)


def _evidence(measure: Measure, inference: Inference, **settings: Any) -> Strategy:
    return Evidence(measure, records=inference.records, **settings)


_OF_TABLES: dict[str, Callable[..., Result]] = {
    "integral": _integral,
    "fidelities": _fidelities,
    "levels": multilevel,
}

_OF_RUNS: dict[str, Callable[..., Strategy]] = {
    "dense run": Integration,
    "run with lattices": _lattices,
    "run with fidelities": MultiFidelity,
    "evidence run": _evidence,
}


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that a result's numbers depend on.

    Attributes:
        method: ``"functionals"``, or the name of a method for tables or for a run.
        target: The measure, or the functional.
        data: The tables, or the run's history.
        inference: The options of the fits.
        settings: The method's other arguments, as text and numbers.
    """

    method: str
    target: Any
    data: Any
    inference: Inference
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_run(cls, strategy: Any, history: History) -> Recipe | None:
        """That of a strategy's estimate before any quantity, unless the strategy is a user's."""
        if type(strategy) is Related:
            return cls("related", strategy.integrated, history, strategy.inference, strategy.form())
        own = strategy.inner if type(strategy) is Substituted else strategy
        dense: Any = own.dense if type(own) is WithLattices else own
        if type(own) is WithLattices and type(dense) is Integration:
            method, keys = "run with lattices", ["switch"]
        elif type(own) in (Integration, Propagation):
            method, keys = "dense run", []
        elif type(own) is MultiFidelity:
            method, keys = "run with fidelities", ["costs", "step_sizes"]
        elif type(own) is Evidence:
            method, keys = "evidence run", ["warp", "learn_noise", "Yvar", "start"]
        else:
            return None
        settings = {key: getattr(own, key) for key in ["seed", *keys]}
        inference = Inference() if type(own) is Evidence else dense.inference
        return cls(method, strategy.measure, history, inference, settings)

    def result(self) -> Result:
        if self.method == "functionals":
            names = self.settings["names"] and tuple(self.settings["names"])
            result = functionals_of(self.target, self.data[0], self.inference, names)
            return replace(result, inputs=names)
        if self.method == "related":
            return Related.from_form(self.target, self.inference, self.settings).estimate(self.data)
        if self.method in _OF_TABLES:
            check_no_range(has_region(self.target) and self.inference)
            settings = dict(self.settings)
            failed = settings.pop("failed", ())
            method = partial(_OF_TABLES[self.method], inference=self.inference, **settings)
            return from_tables(method, self.data, self.target, failed)
        strategy = _OF_RUNS[self.method](self.target, inference=self.inference, **self.settings)
        return estimate(on_region(strategy), self.data)
