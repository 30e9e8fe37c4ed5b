"""The record of a fit, from which it is made again with no search. Its keys are a stored format.

A record holds each family's name and theta, and the members' shares. A name and a theta may mean
something else in another release, or to another kernel of the same class. So a record also holds a
few values and prior covariances, and is used only where those come out the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.fit import fit
from pn_torch.inference.posterior import Allowance, Fitted

Record: TypeAlias = dict[str, Any]

# The first so many nodes and outputs are compared, to this share of the largest number.
_COMPARED, _TOLERANCE = 8, 1e-6


@torch.no_grad()
def record_of(fitted: Fitted) -> Record:
    """What the search found, as names and tensors."""
    data, families = fitted.data, [family for family, _ in fitted.ranking]
    return {
        "shape": list(data.Y.shape),
        "values": data.Y[:_COMPARED, :_COMPARED],
        "ranking": [
            {"name": family.name, "theta": theta, "covariances": _covariances(family, theta, data)}
            | ({} if family.state is None else {"state": family.state})
            for family, theta in fitted.ranking
        ],
        "members": [
            {"rank": families.index(own.family), "theta": own.theta, "share": share}
            for own, share in fitted.members
        ],
    }


@dataclass(eq=False)
class Records:
    """The records of one result's fits, in the order in which they were made. Each serves once.

    Attributes:
        unused: Those that have not served yet.
        refusal: What to say if a family is not the one in a record, with ``{}`` for its name.
            Without it, a search takes that record's place.
    """

    unused: list[Record]
    refusal: str | None = None

    def restored(
        self,
        families: Sequence[ProcessFamily],
        data: Data,
        ranked: Data,
        allowance: Allowance | None,
    ) -> Fitted | None:
        """The recorded fit to ``data``, if there is one and its members are among ``families``."""
        if (record := self._take(data)) is None:
            return None
        found = [
            (self._family(e, families, data), e["theta"].to(data.Y)) for e in record["ranking"]
        ]
        ranking = {i: (f, theta) for i, (f, theta) in enumerate(found) if f is not None}
        ranks = [member["rank"] for member in record["members"]]
        if not ranking.keys() >= set(ranks):
            return None
        given = {rank: Hypothesis(ranking[rank][0], data) for rank in set(ranks)}
        members = [
            Member(given[m["rank"]].like(m["theta"].to(data.Y)), m["share"].to(data.Y))
            for m in record["members"]
        ]
        (family, theta), best = ranking[ranks[0]], members[0].candidate
        best = best if ranked is data else Hypothesis(family, ranked).like(theta)
        return Fitted(members, allowance, best, list(ranking.values()))

    def _take(self, data: Data) -> Record | None:
        values = data.Y[:_COMPARED, :_COMPARED]
        for i, record in enumerate(self.unused):
            if record["shape"] == list(data.Y.shape) and _agree(values, record["values"]):
                return self.unused.pop(i)
        return None

    def _family(
        self, entry: Record, families: Sequence[ProcessFamily], data: Data
    ) -> ProcessFamily | None:
        theta = entry["theta"].to(data.Y)
        for family in families:
            # With known noise, the log scale follows the family's own parameters.
            alike = family.name == entry["name"] and len(theta) - len(family.root) in (0, 1)
            if alike and "state" in entry:
                family.restore(entry["state"].to(data.Y))
            if alike and _agree(_covariances(family, theta, data), entry["covariances"]):
                return family
        if self.refusal:
            raise ValueError(self.refusal.format(repr(entry["name"])))
        return None


@dataclass(eq=False)
class Fitter:
    """:func:`~pn_torch.inference.fit.fit`, with any ``records`` in place of its search.

    Attributes:
        records: Those of a result that is being loaded.
        fits: What it has returned, of which the records are made when a result is saved.
    """

    records: Records | None = None
    fits: list[Fitted] = field(default_factory=list)

    @torch.no_grad()
    def __call__(
        self,
        families: Sequence[ProcessFamily],
        data: Data,
        allowance: Allowance | None = None,
        **options: Any,
    ) -> Fitted:
        ranked = options.get("subsets", (data, data))[1]
        known = self.records and self.records.restored(families, data, ranked, allowance)
        self.fits.append(known or fit(families, data, allowance, **options))
        return self.fits[-1]


def _covariances(family: ProcessFamily, theta: Tensor, data: Data) -> Tensor:
    """The prior covariance of each of the first values with their sum."""
    observed = family.pull(Evaluation(data.X[:_COMPARED]))
    return family.covariance(theta[: len(family.root)], observed).sum(-1)


def _agree(own: Tensor, recorded: Tensor) -> bool:
    slack = _TOLERANCE * recorded.abs().nan_to_num(0, 0).max().item()
    return own.shape == recorded.shape and own.cpu().allclose(recorded, 0, slack, equal_nan=True)
