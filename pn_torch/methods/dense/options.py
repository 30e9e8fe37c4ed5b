"""The options of the default inference, and the inputs that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pn_torch.families import as_families
from pn_torch.inference.atoms import as_range
from pn_torch.inference.record import Records
from pn_torch.measures import Measure
from pn_torch.measures.categorical import Corners
from pn_torch.tensors import as_count

CALIBRATIONS = ("average", "marginal_likelihood", "cross_validation", "full_bayes")

#: The most inputs. The time grows in proportion to them, and is about a minute here.
MAX_INPUTS = 512


@dataclass(frozen=True)
class Inference:
    """The options of the default inference, as :func:`~pn_torch.integrate_data` describes them.

    Attributes:
        for_control: Whether to keep to families that suit a control variate: they are bounded, and
            have closed forms.
        records: Those of a saved result, which take the place of the searches.
    """

    learn_noise: bool = False
    calibration: str = "average"
    degree: int = 0
    families: Any = None
    for_control: bool = False
    records: Records | None = None
    output_range: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "learn_noise", bool(self.learn_noise))
        object.__setattr__(self, "degree", as_count(self.degree, "degree"))
        object.__setattr__(self, "families", as_families(self.families))
        object.__setattr__(self, "output_range", as_range(self.output_range))
        if self.calibration not in CALIBRATIONS:
            raise ValueError(
                f"calibration must be one of {CALIBRATIONS}, but is {self.calibration!r}."
            )


def check_inputs(measure: Measure) -> None:
    """Refuse a measure with so many inputs that a fit would take very long and gain nothing."""
    if (count := len(Corners(measure).inputs)) > MAX_INPUTS:
        raise ValueError(
            f"There are too many inputs: {count:,}{' with their labels' * (count > measure.dim)}, "
            f"and the limit is {MAX_INPUTS}. Keep "
            "those that matter, or the leading principal components of a table's features. Or "
            "average f over measure.sample(n, method='sobol')."
        )
