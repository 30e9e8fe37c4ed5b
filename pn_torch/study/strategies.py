"""Which method a study's options ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pn_torch.families import check_families
from pn_torch.inference.strategy import Strategy
from pn_torch.measures import Measure, draws_in
from pn_torch.methods.dense import Inference
from pn_torch.methods.dense.strategy import Integration
from pn_torch.methods.fidelities import MultiFidelity
from pn_torch.methods.lattice import SWITCH, WithLattices
from pn_torch.methods.propagation import Propagation
from pn_torch.methods.regions import on_region
from pn_torch.quantities.base import Quantity, as_quantities

_OF_FIT = "learn_noise", "calibration", "degree", "families", "output_range"


def planning(options: dict[str, Any], *others: str) -> dict[str, Any]:
    """Take from an entry point's ``options`` those that make a study. The rest are for its run."""
    names = "adaptive", "acquisition", *_OF_FIT, *others
    return {name: options.pop(name) for name in names if name in options}


def strategy_for(
    measure: Measure,
    budget: float | None,
    seed: int,
    fit: Inference,
    *,
    staged: bool,
    adaptive: bool,
    acquisition: type | None,
    costs: Sequence[float] | None,
    step_sizes: Sequence[float] | None,
    quantity: Quantity | Sequence[Quantity] | None,
) -> Strategy:
    """That for the arguments of :class:`Study`. It is ``staged`` if a tolerance may end the run."""
    check_families(fit.families, measure.dim)
    staging = measure, seed, staged, fit, acquisition, adaptive
    wanted = () if quantity is None else as_quantities(quantity)
    if costs is not None:
        levels: Any = measure, costs, seed, fit, acquisition, adaptive, step_sizes, wanted
        return on_region(MultiFidelity(*levels))
    if step_sizes is not None:
        raise ValueError("step_sizes are those of several simulators; give their costs too.")
    if wanted:
        return on_region(Propagation(*staging, quantities=wanted))
    dense = Integration(*staging)
    # A net over a chain's draws would lose their control variates.
    few = (budget is not None and budget <= SWITCH) or draws_in(measure)
    return on_region(dense if few else WithLattices(dense))
