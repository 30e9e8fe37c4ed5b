"""The design criteria, exactly, for finitely many states, outcomes and acts."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import product

import torch
from torch import Tensor

from pn_torch.design.criteria.problem import DesignProblem, Utility
from pn_torch.tensors import TINY, ArrayLike, as_tensor, check_finite, precision_of


class FiniteProblem(DesignProblem[Tensor]):
    """A design problem given by tables. States, outcomes and acts are indices from 0.

    Args:
        prior: The probabilities of the ``S`` states.
        likelihoods: For each experiment, an ``S x Y`` table whose row x is the distribution of
            the outcome in state x. A dictionary names the experiments; a list numbers them.
        loss: An ``S x A`` table, the loss of each act in each state. BPN needs the acts to be the
            states. The default is 0-1 loss.

    Example:
        >>> tables = {"A": [[1, 0], [1, 0], [0, 1]], "B": [[1, 0], [0, 1], [1, 0]]}
        >>> problem = pn.FiniteProblem([0.2, 0.3, 0.5], tables)
        >>> problem.optimal_experiments("bayes_risk"), problem.optimal_experiments("bpn")
        (['A', 'B'], ['A'])
    """

    def __init__(
        self,
        prior: ArrayLike,
        likelihoods: Mapping[Hashable, ArrayLike] | ArrayLike,
        loss: ArrayLike = None,
    ) -> None:
        named = dict(likelihoods if isinstance(likelihoods, Mapping) else enumerate(likelihoods))
        if not named:
            raise ValueError("likelihoods must hold at least one experiment.")
        self.prior = _probabilities(prior, "prior", 1)
        self.likelihoods = {
            name: _probabilities(table, f"The likelihood of experiment {name!r}", 2).to(self.prior)
            for name, table in named.items()
        }
        loss = 1 - torch.eye(len(self.prior), dtype=torch.float64) if loss is None else loss
        self.loss = check_finite(as_tensor(loss, "loss"), "loss").to(self.prior)
        for name, table in [("loss", self.loss), *self.likelihoods.items()]:
            if table.ndim != 2 or len(table) != len(self.prior):
                raise ValueError(
                    f"The table {name!r} needs one row for each of the {len(self.prior)} states, "
                    f"but has shape {tuple(table.shape)}."
                )
        # Values that differ by no more than the rounding of the tables are ties.
        self._tie = 1e-13 + 4 * max(map(precision_of, [prior, loss, *named.values()]))

    def joint(self, experiment: Hashable) -> Tensor:
        """The ``S x Y`` probabilities of a state and an outcome."""
        if experiment not in self.likelihoods:
            raise ValueError(f"The experiments are {list(self.likelihoods)}, not {experiment!r}.")
        return self.prior.unsqueeze(-1) * self.likelihoods[experiment]

    def posterior(self, experiment: Hashable) -> Tensor:
        """``Y x S``: row y is the posterior after outcome y, or 0 if that cannot occur."""
        joint = self.joint(experiment)
        return (joint / joint.sum(0).clamp_min(TINY)).mT

    def bayes_acts(self, experiment: Hashable) -> list[list[int]]:
        """For each outcome, every act of least expected loss: all acts, if it cannot occur."""
        posterior = self.posterior(experiment)
        expected, size = posterior @ self.loss, posterior @ self.loss.abs()
        least, best = expected.min(-1, keepdim=True)
        ties = expected - least <= self._tie * (size + size.gather(-1, best))
        return [row.nonzero().flatten().tolist() for row in ties]

    def bayes_rules(self, experiment: Hashable) -> Iterator[tuple[int, ...]]:
        """Every Bayes rule, as one act for each outcome (Proposition 1)."""
        return product(*self.bayes_acts(experiment))

    def risk(self, experiment: Hashable, rule: ArrayLike) -> Tensor:
        """The Bayes risk of any rule, given as one act for each outcome (Equation 3)."""
        joint, acts = self.joint(experiment), as_tensor(rule, "rule").to(self.prior.device)
        allowed = torch.arange(self.loss.shape[1]).to(acts)
        if acts.shape != joint.shape[1:] or not torch.isin(acts, allowed).all():
            raise ValueError(
                f"rule must give one of {len(allowed)} acts for each of {joint.shape[1]} outcomes."
            )
        return (joint * self.loss[:, acts.long()]).sum()

    def bayes_risk(self, experiment: Hashable) -> Tensor:
        return (self.joint(experiment).mT @ self.loss).amin(-1).sum()

    def bpn(self, experiment: Hashable) -> Tensor:
        if self.loss.shape[1] != len(self.prior):
            raise ValueError("BPN compares two states, so it needs a square table of losses.")
        return (self.joint(experiment).mT @ self.loss * self.posterior(experiment)).sum()

    def information_gain(self, experiment: Hashable) -> Tensor:
        ratio = self.posterior(experiment).mT / self.prior.clamp_min(TINY).unsqueeze(-1)
        return torch.xlogy(self.joint(experiment), ratio).sum()

    def bed(self, experiment: Hashable, utility: Utility) -> Tensor:
        """-E u(e, x, y) (Equation 7). ``x`` and ``y`` list the pairs that can occur."""
        joint = self.joint(experiment)
        x, y = joint.nonzero(as_tuple=True)
        values = as_tensor(utility(experiment, x, y), "The utility").to(joint)
        if values.shape not in ((), x.shape) or values.isnan().any():
            raise ValueError("A utility must give one number for each pair of x and y.")
        return -(joint[x, y] * values).sum()

    def optimal_experiments(self, criterion: str | Utility) -> list[Hashable]:
        """Every experiment that is best under :meth:`criterion`, up to rounding."""
        values = torch.stack([self.criterion(name, criterion) for name in self.likelihoods])
        least = values.min()
        tolerance = self._tie * (least.abs() + (criterion == "information_gain"))
        best = (values == least) | (values - least <= tolerance)
        return [name for name, flag in zip(self.likelihoods, best) if flag]


def _probabilities(table: ArrayLike, name: str, ndim: int) -> Tensor:
    values = check_finite(as_tensor(table, name), name)
    if values.ndim != ndim:
        kind = "a vector" if ndim == 1 else "a table of states by outcomes"
        raise ValueError(f"{name} must be {kind}, but has shape {tuple(values.shape)}.")
    totals = values.sum(-1, keepdim=True)
    if (values < 0).any() or ((totals - 1).abs() > 1e-5).any():
        where = " in each row" if ndim > 1 else ""
        raise ValueError(f"{name} must hold probabilities that sum to 1{where}.")
    return values / totals
