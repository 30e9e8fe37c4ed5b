"""What the default inference found, in numbers and in plain words."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import ndtri
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.inference.averaging import Member
from pn_torch.inference.rule import Rule


@dataclass(eq=False)
class Summary:
    """The fits of ``m`` outputs at ``n`` nodes, in units of each output's standard deviation.

    Attributes:
        weights: ``m x n`` quadrature weights.
        variance: ``m`` squared scales of the result.
        allowance: The part of them that allows for a wrong model.
        model_variance: ``m`` variances under the most probable GP.
        standardized: ``n x m`` leave-one-out residuals over their standard deviations.
        unexplained: ``m`` mean squared leave-one-out residuals.
        smoothness: ``m`` values of nu for the most probable kernel.
        kernels: For each output, the probability of each family by name.
        method: The least exact way in which an embedding was computed.
    """

    weights: Tensor
    variance: Tensor
    allowance: Tensor
    model_variance: Tensor
    standardized: Tensor
    unexplained: Tensor
    smoothness: Tensor
    kernels: list[dict[str, float]]
    method: Method = Method.CLOSED_FORM

    @classmethod
    def unknown(cls, kept: Tensor, m: int, like: Tensor) -> Summary:
        """Before any fit: the average of the rows that are ``kept``, with an infinite variance."""
        weights = (kept.to(like) / kept.sum()).repeat(m, 1)
        zeros = like.new_zeros(m)
        return cls(
            weights,
            zeros + math.inf,
            zeros.clone(),
            zeros.clone(),
            torch.zeros_like(weights.mT),
            zeros.clone(),
            zeros + math.nan,
            [{} for _ in range(m)],
        )

    def add(
        self, outputs: Tensor, kept: Tensor, found: list[Member], rules: list[Rule], weights: Tensor
    ) -> None:
        """Record the fit of ``outputs`` on the rows that are ``kept``."""
        rows, best = kept.nonzero(), rules[0]
        self.weights[outputs, rows] = weights.mT
        self.standardized[rows, outputs] = best.residuals / best.expected.sqrt()
        self.unexplained[outputs] = best.residuals.square().mean(0)
        self.model_variance[outputs], self.smoothness[outputs] = best.variance, found[0].family.nu
        self.method = max(self.method, *(rule.method for rule in rules))
        for member in found:
            for output, share in zip(outputs.tolist(), member.share.tolist()):
                shares = self.kernels[output]
                shares[member.family.name] = shares.get(member.family.name, 0.0) + share


def diagnose(summary: Summary, kappa: Tensor, dof: int) -> tuple[tuple[str, ...], dict[str, Any]]:
    """A result's flags and diagnostics."""
    flags = []

    def flag(outputs: Tensor, message: str) -> None:
        indices = outputs.nonzero()[:, 0].tolist()
        which = f"Output {', '.join(map(str, indices[:8]))}{', ...' * (len(indices) > 8)}: "
        if indices:
            flags.append(which * (len(outputs) > 1) + message)

    unknown, sizes = summary.variance.isinf(), summary.standardized.abs()
    if dof < 1:
        flag(unknown, "There are too few values to learn the integrand's scale: it is unknown.")
    else:
        flag(unknown, "All values are equal, so the integrand's scale is unknown.")
        surprising = (sizes > -ndtri(0.001 / len(sizes))) & (summary.unexplained > 1e-12)
        flag(
            surprising.any(0),
            f"The value in row {int(sizes.amax(-1).argmax())} is far from what the others predict, "
            "as near a jump, a kink or a singularity. The interval allows for it.",
        )
        flag(
            (summary.unexplained > 0.7) & (kappa > 0),  # 0: the nodes exhaust a finite support
            "The values hardly predict each other. The integrand is noisy or under-resolved, and "
            "the estimate is little better than an average.",
        )
        flag(~unknown & (kappa > 5), "The nodes cover the measure poorly, so this extrapolates.")
    share = (summary.allowance / summary.variance).nan_to_num(0)
    return tuple(flags), {
        "residuals": summary.standardized,
        "smoothness": summary.smoothness,
        "kernels": summary.kernels,
        "allowance": share,
    }
