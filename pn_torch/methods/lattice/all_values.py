"""The belief about the function after a large budget, from all of its values."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.errors import Belief
from pn_torch.inference.model import CalibratedGP
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import is_same
from pn_torch.inference.strategy import History
from pn_torch.measures import Measure
from pn_torch.methods.dense import TableFit
from pn_torch.methods.dense.data import SEPARATE
from pn_torch.methods.dense.repeats import with_repeats
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.view import split_outputs


class _ForPoints(TableFit):
    integrates = False


class AllValues(Posterior):
    """That of a long table, which is fitted only once more than the run's integral is asked.

    Args:
        dense: The fit to the run's first values.
        history: The run.
        belief: Its integral against the fit's probability measure.
    """

    def __init__(self, dense: TableFit, history: History, belief: Belief) -> None:
        self.options = replace(dense.options, for_control=True, records=None)
        self.table = history.table
        self.charts, self.belief = dense.charts, belief
        self.dim, self.size = dense.measure.dim, dense.posterior.size
        self.signed = torch.zeros_like(history.Y[0], dtype=torch.bool)

    @cached_property
    @any_grad_mode
    def inner(self) -> Posterior:
        options, (table,) = with_repeats(self.options, self.table)
        return _ForPoints(options, table, self.charts.measure, None, self.charts).posterior

    @property
    def noise(self) -> Tensor:
        return self.inner.noise

    def mean(self, X: Tensor) -> Tensor:
        return self.inner.mean(X)

    def at(self, X: Tensor) -> Belief:
        return self.inner.at(X)

    def integral(self, measure: Measure) -> Belief | None:
        own = is_same(self.charts.measure, measure)
        return self.belief if own else self.inner.integral(measure)

    def model(self, dense: Any) -> Any:
        """A copy of the ``dense`` fit's model that stands for this belief."""
        build = partial(self._calibrated, dense)
        return ModelListGP.deferred(build) if len(self.signed) > SEPARATE else build()

    def _calibrated(self, dense: Any) -> Any:
        model = copy.deepcopy(dense)
        for output, member in enumerate(split_outputs(model)):
            if isinstance(member, CalibratedGP):
                member.calibrate(self, output)
        return model
