"""Ask and tell."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import Strategy
from pn_torch.measures import MeasureLike, as_measure
from pn_torch.methods.dense import Inference
from pn_torch.methods.lattice import SWITCH
from pn_torch.quantities.base import Quantity
from pn_torch.study.header import seed_of
from pn_torch.study.identity import Identity, Version, checksum, stored_in, versions
from pn_torch.study.intake import add_table, tell
from pn_torch.study.journal import JournalError
from pn_torch.study.keywords import ByName, arguments_of
from pn_torch.study.ledger import DONE, FAILED, PENDING
from pn_torch.study.loop import Exceptions, Loop
from pn_torch.study.pool import pool_of
from pn_torch.study.schedule import Schedule, Tolerance
from pn_torch.study.simulator import Simulator
from pn_torch.study.strategies import strategy_for
from pn_torch.tensors import ArrayLike, as_count


@dataclass(frozen=True, eq=False)
class Trial:
    """One evaluation to make.

    Attributes:
        id: Names the trial in :meth:`Study.tell`, in any process. Ids count up from 0.
        x: The node, of length ``d``.
        fidelity: The index of the simulator to use.
        inputs: The node by the inputs' names, if the measure has any, with labels as they are.
    """

    id: int
    x: Tensor
    fidelity: int = 0
    inputs: dict[str, Any] | None = None


class Study:
    """An integral whose evaluations run elsewhere, and may take hours.

    With ``path``, every change is on disk before its call returns, and any number of processes
    may open the same study.

    Args:
        measure: What to integrate against, or a whole ``Strategy``, which has its own seed and
            options.
        budget: The number of evaluations, or their total cost, with failed and added ones. The
            nodes are optimised for it. ``None`` keeps the journal's budget, or sets no limit.
        path: A journal to create or resume.
        seed: Fixes the nodes. The default is the journal's own, or 0.
        rtol: Stop when each 95% interval's half-width is at most this share of its estimate.
        atol: Or when it is at most this.
        adaptive: Whether later nodes follow the values that have been told.
        acquisition: A class such as :class:`~pn_torch.qBPN`, to choose the adaptive nodes.
        costs: The costs of several simulators, from the cheapest to the best, as in
            :func:`~pn_torch.integrate_multi_fidelity`. Each trial then names its ``fidelity``.
        step_sizes: Their step sizes, if the limit of step size 0 is wanted.
        quantity: What to aim at and report in place of the integral, as in
            :func:`~pn_torch.propagate`.
        **inference: ``learn_noise``, ``output_range`` and the other keywords of
            :func:`~pn_torch.integrate_data`.

    Raises:
        JournalError: If the journal is damaged, too new, or from another measure or seed.

    Example:
        >>> study = pn.Study(pn.Uniform(0, 1), budget=16)
        >>> while trials := study.ask(4):
        ...     for trial in trials:
        ...         study.tell(trial.id, 3 * trial.x**2)
        >>> round(study.result().mean.item(), 3)
        1.0
    """

    @any_grad_mode
    def __init__(
        self,
        measure: MeasureLike | Strategy,
        budget: float | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        adaptive: bool = True,
        acquisition: type | None = None,
        costs: Sequence[float] | None = None,
        step_sizes: Sequence[float] | None = None,
        quantity: Quantity | Sequence[Quantity] | None = None,
        **inference: Any,
    ) -> None:
        tolerance = Tolerance(rtol, atol)
        if not isinstance(measure, Strategy):
            strategy = strategy_for(
                as_measure(measure),
                budget,
                seed_of(seed, path),
                Inference(**inference),
                staged=bool(tolerance),
                adaptive=adaptive,
                acquisition=acquisition,
                costs=costs,
                step_sizes=step_sizes,
                quantity=quantity,
            )
        elif (
            seed
            or acquisition
            or inference
            or any(x is not None for x in (costs, step_sizes, quantity))
        ):
            raise ValueError("A strategy has its own seed and options; set them there.")
        else:
            strategy = measure
        if budget is not None and strategy.costs == (1.0,):
            budget = as_count(budget, "budget", least=1)
        elif budget is not None and not min(strategy.costs) <= (budget := float(budget)) < math.inf:
            raise ValueError(f"budget must be finite and pay for an evaluation, but is {budget}.")
        self._schedule = Schedule(strategy, budget, tolerance, path)

    def __repr__(self) -> str:
        with self._schedule.synced(reading=True) as ledger:
            done, pending, failed = (len(ledger.ids(s)) for s in (DONE, PENDING, FAILED))
        return f"Study({done} done, {pending} pending, {failed} failed, budget={ledger.budget})"

    def ask(self, n: int = 1) -> list[Trial]:
        """``n`` new trials, away from those that are done, pending or failed.

        Fewer come, and then none, once the budget is handed out or the tolerance is met.
        """
        n = as_count(n, "n")
        with self._schedule.synced():
            return self._trials(self._schedule.ask(n))

    def tell(
        self, id: int, value: ArrayLike, Yvar: ArrayLike = None, *, gradient: ArrayLike = None
    ) -> None:
        """Record a trial's value: a number, or ``m`` numbers for ``m`` outputs.

        Telling the same value again does nothing. A value that comes after :meth:`fail` counts.

        Args:
            id: The trial's id.
            value: What the simulator gave. A dict or a series is matched to the outputs by name.
            Yvar: The variance of its noise, if it has any.
            gradient: Its ``d`` or ``m x d`` derivatives, with NaN for any that is not known. A dict
                or a series is matched to the inputs by name. It may follow in a second call.

        Raises:
            ValueError: For an unknown id, NaN, or a second, different value. Nothing changes.
        """
        with self._schedule.synced():
            tell(self._schedule, self._known(id), value, Yvar, gradient)

    def fail(self, id: int, reason: str = "") -> None:
        """Give up on a trial. It stays charged to the budget, and counts as a run that failed."""
        with self._schedule.synced() as ledger:
            id = self._known(id)
            if ledger.status[id] == DONE:
                raise ValueError(f"Trial {id} already has a value, so it cannot fail.")
            self._schedule.fail(id, str(reason))

    def retract(self, id: int, reason: str = "") -> None:
        """Take back a trial's value, or its failure. The journal keeps both records.

        The trial is pending again: :meth:`tell` the right value, :meth:`fail` it, or leave it to
        :meth:`run`. :attr:`done` has the ids of values that were added.

        Example:
            >>> study = pn.Study(pn.Uniform(0, 1), budget=8)
            >>> trial = study.ask()[0]
            >>> study.tell(trial.id, 1000.0)
            >>> study.retract(trial.id, "in grams")
            >>> study.tell(trial.id, 1.0)
            >>> study.Y.item()
            1.0
        """
        with self._schedule.synced() as ledger:
            id = self._known(id)
            if ledger.status[id] == PENDING:
                raise ValueError(f"Trial {id} is pending, so there is nothing to retract.")
            self._schedule.retract(id, str(reason))

    def add(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        Yvar: ArrayLike = None,
        fidelity: ArrayLike = None,
        *,
        gradients: ArrayLike = None,
        nan_is_failure: bool = False,
    ) -> None:
        """Take in values that were computed earlier. They count towards the budget.

        Rows that the study already holds are skipped, so a script may add them at every start.
        A row at a pending trial's node answers that trial, even if the node was rounded.
        The first labels name the inputs and the outputs, and later tables are matched to them.

        Args:
            X: ``n x d`` nodes.
            Y: ``n`` or ``n x m`` values.
            Yvar: Their noise variances, if they have any.
            fidelity: With several simulators, the index of one, or one index per row.
            gradients: Their ``n x d`` or ``n x m x d`` derivatives, as in
                :func:`~pn_torch.integrate_data`. A row that the study holds takes any it lacks.
            nan_is_failure: Whether a row with a value that is not finite is a trial that failed.
        """
        with self._schedule.synced():
            add_table(self._schedule, X, Y, Yvar, fidelity, gradients, nan_is_failure)

    @property
    def pending(self) -> list[Trial]:
        """The trials that were asked for and neither told nor failed, also before a restart."""
        with self._schedule.synced(reading=True) as ledger:
            return self._trials(ledger.ids(PENDING))

    @property
    def done(self) -> list[Trial]:
        """The trials that have values, in the order of :attr:`X` and :attr:`Y`."""
        with self._schedule.synced(reading=True) as ledger:
            return self._trials(ledger.ids(DONE))

    @property
    def failed(self) -> list[Trial]:
        """The trials that were given up."""
        with self._schedule.synced(reading=True) as ledger:
            return self._trials(ledger.ids(FAILED))

    @property
    def X(self) -> Tensor:
        """The ``n x d`` nodes that have values, in the order of their ids."""
        with self._schedule.synced(reading=True) as ledger:
            return self._schedule.history(ledger.size).done.X

    @property
    def Y(self) -> Tensor:
        """Their ``n x m`` values."""
        with self._schedule.synced(reading=True) as ledger:
            return self._schedule.history(ledger.size).Y

    def result(self) -> Result:
        """The result from the values so far, whatever the order in which they came."""
        with self._schedule.synced(reading=True):
            return self._schedule.result()

    def run(
        self,
        f: Callable[..., Any] | Sequence[Callable[..., Any]],
        executor: Executor | None = None,
        *,
        gradients: bool = False,
        keywords: bool = False,
        pointwise: bool = False,
        numpy: bool = False,
        batch_size: int | None = None,
        workers: int | None = None,
        asynchronous: bool | None = None,
        catch: Exceptions = (),
        progress: bool = True,
        resume: Result | None = None,
        version: Version = None,
        recheck: int | None = None,
    ) -> Result:
        """Evaluate the pending trials and then new ones, to the tolerance or the budget's end.

        Any exception, or an interrupt, leaves with this study as its ``study`` attribute, once
        the evaluations that had started have ended. A second run on a journal waits for the first.

        Args:
            f: Maps ``n x d`` points to ``n`` or ``n x m`` values. A list has one per fidelity.
            executor: Runs the calls of ``f``. It is not shut down.
            gradients: Whether to record the gradients of ``f`` too. They come from autograd, unless
                ``f`` returns a tuple of its values and their gradients.
            keywords: Whether to call ``f(**point)``, as in :func:`~pn_torch.integrate`.
            pointwise: Whether ``f`` takes one point of length ``d``.
            numpy: Whether ``f`` takes NumPy arrays rather than tensors.
            batch_size: The number of points in a call. By default it is a small share of the run
                so far: one point, up to 2,048 evaluations, with a journal or an executor.
            workers: The most calls to give the executor at once. By default, as many as it runs.
            asynchronous: Whether a free worker starts on the next stage before the last has ended.
                Where a tolerance stops the run, and nodes that are chosen from the values, then
                depend on timing. By default it does so only if the nodes ignore the values.
            catch: Exceptions from ``f`` that fail a trial rather than end the run. With any, a
                value that is not finite fails its trial too.
            progress: Whether a run that lasts shows a bar.
            resume: The result of an earlier run of ``f``, whose values are used again.
            version: Your name for ``f`` as it now is, or a list of one per fidelity. Values that
                were stored under the same name are used without computing any again.
            recheck: How many stored values of each function to compute again and compare, on top
                of the budget. By default a few, or none if ``version`` is theirs.

        Raises:
            JournalError: If the stored values are those of another function.
        """
        schedule, strategy = self._schedule, self._schedule.strategy
        functions: list[Any] = list(f) if isinstance(f, list | tuple) else [f]
        if len(functions) != len(strategy.costs) or not all(map(callable, functions)):
            raise ValueError(f"f must be {len(strategy.costs)} function(s), but is {f!r}.")
        if schedule.ledger.budget is None and not schedule.tolerance:
            raise ValueError("A run needs a budget or a tolerance to end.")
        if not isinstance(gradients, bool | np.bool_):
            raise TypeError(
                f"gradients must be True or False, not {type(gradients).__name__}. To supply your "
                "own, let f return a tuple of its values and their gradients."
            )
        if gradients:
            schedule.check_gradients()
            if (schedule.ledger.budget or 0) > SWITCH:
                raise ValueError(
                    f"Gradients serve budgets of up to {SWITCH:,}. Lower the budget, or omit them."
                )
        if keywords:
            functions = [self._by_name(g, gradients) for g in functions]
            pointwise, numpy = True, numpy or not gradients
        kinds = catch if isinstance(catch, tuple) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise ValueError(f"catch must be a class of Exception or a tuple of them: {catch!r}.")
        workers = None if workers is None else as_count(workers, "workers", least=1)
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size", least=1)
        recheck = None if recheck is None else as_count(recheck, "recheck")
        resumed = [] if resume is None else stored_in(resume, strategy, schedule.input_names)
        keeps_code = schedule.journal is not None or resume is not None
        identities = [
            Identity(
                f"Simulator {i}" if len(functions) > 1 else "f",
                name,
                checksum(functions[i]) if keeps_code else None,
            )
            for i, name in enumerate(versions(version, len(functions)))
        ]
        device, graphs = strategy.measure.device, torch.is_grad_enabled()
        simulator = partial(
            Simulator, graphs=graphs, gradients=gradients, inputs=schedule.input_names
        )
        simulators = [simulator(g, pointwise, numpy, device) for g in functions]
        asynchronous = not strategy.adaptive if asynchronous is None else asynchronous
        pool = None if executor is None else pool_of(executor, workers)
        options = batch_size, asynchronous, catch, progress, resumed, recheck
        try:
            return Loop(schedule, simulators, identities, pool, *options).run()
        except BaseException as error:
            error.study = self  # type: ignore[attr-defined]
            if isinstance(error, JournalError):
                raise  # its message has the way on
            if schedule.ledger.outputs:
                error.add_note(
                    "The values so far are kept in this exception's `study` (at a prompt, "
                    "sys.last_value.study): read its X and Y, call result(), or go on with run(f)."
                )
            if count := sum(len(ids) for ids, _ in schedule.unsaved):
                error.add_note(
                    f"{count} value(s) did not reach the journal. Once there is room, run(f) on "
                    "this exception's `study` saves them, without evaluating them again."
                )
            raise

    def _by_name(self, f: Callable[..., Any], gradients: bool) -> Callable[[Any], Any]:
        """A function with keywords as one of a node."""
        arguments = arguments_of(self._schedule.strategy.measure, self._schedule.input_names)
        return ByName.of(f, arguments, gradients)

    def _known(self, id: int) -> int:
        whole = isinstance(id, int | np.integer) and not isinstance(id, bool)
        if not whole or not 0 <= id < self._schedule.ledger.size:
            raise ValueError(f"Unknown trial id {id!r}: pass the id of a trial from ask().")
        return int(id)

    def _trials(self, ids: np.ndarray) -> list[Trial]:
        ledger, measure = self._schedule.ledger, self._schedule.strategy.measure
        device = measure.device
        return [
            Trial(
                i,
                torch.tensor(ledger.X[i], device=device),
                int(ledger.fidelity[i]),
                measure.by_name(ledger.X[i].tolist()) if measure.names else None,
            )
            for i in ids.tolist()
        ]
