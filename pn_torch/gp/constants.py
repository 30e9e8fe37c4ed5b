"""Unknown constants that are correlated as the outputs are.

The constants are c ~ N(beta 1, s C), where beta has a flat prior and C = K(x, x) is the outputs'
own covariance. An infinite s gives one independent constant per output.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor

from pn_torch.embeddings.outputs import Component, components, num_outputs, output_structure
from pn_torch.embeddings.pair import Pair, Rule
from pn_torch.functionals import Atom
from pn_torch.gp.means import PolynomialMean, UnknownMean
from pn_torch.tensors import sum_of

# Fewer outputs say too little about s, and a larger s would cost more digits than sharing gains.
_FEWEST, _LARGEST = 5, 1e6


class CorrelatedMean(UnknownMean):
    """The common constant beta, and the ratio s, which a fit refines.

    Args:
        ratio: The value of s.
        nodes: A few points, over which K(x, x) is averaged.
    """

    def __init__(self, ratio: Tensor, nodes: Tensor) -> None:
        super().__init__()
        self.register_buffer("nodes", nodes.detach().clone())
        self.register_parameter("log_ratio", torch.nn.Parameter(ratio.log()))
        prior = NormalPrior(ratio.log(), ratio.new_tensor(2.0))
        self.register_prior("log_ratio_prior", prior, "log_ratio")

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        return torch.full_like(atom.X[..., :1, None], float(not any(atom.order)))


class KernelWithConstants(Kernel):
    """K + s C: the kernel of the outputs and their constants together."""

    def __init__(self, kernel: Kernel, mean: CorrelatedMean) -> None:
        super().__init__()
        self.kernel, ratio = kernel, mean.log_ratio.double().exp()
        self.levels = [ratio * level(rule, mean.nodes.double()) for _, rule in components(kernel)]

    def num_outputs_per_input(self, x1: Any, x2: Any) -> int:
        return num_outputs(self.kernel)


@output_structure(KernelWithConstants)
def _with_constants(kernel: KernelWithConstants) -> list[Component]:
    def raised(rule: Rule, level: Tensor, pair: Pair) -> Tensor:
        return rule(pair) if any(pair.a.order + pair.b.order) else rule(pair) + level

    parts = zip(components(kernel.kernel), kernel.levels)
    return [Component(task, partial(raised, rule, level)) for (task, rule), level in parts]


def few_nodes(X: Tensor) -> Tensor:
    """About 16 of the ``[batch] x n x d`` points."""
    points = X.detach().flatten(end_dim=-2)
    return points[:: max(len(points) // 16, 1)]


def level(rule: Rule, nodes: Tensor) -> Tensor:
    """The mean of k(x, x) over ``nodes``, ``[batch] x 1 x 1``."""
    atom = Atom(nodes, (0,) * nodes.shape[-1])
    return rule(Pair(atom, atom)).diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]


class OutputCovariance:
    """Entries of C, the mean of K(x, x) over some of the points ``X``, without a graph."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, X: Tensor) -> None:
        self.parts = [(task, level(rule, few_nodes(X)).mean()) for task, rule in components(kernel)]

    @torch.no_grad()
    def __call__(self, i: Tensor, j: Tensor) -> Tensor:
        return sum_of(task(i, j) * size for task, size in self.parts)


def moments(outputs: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The number of ``b x n`` values of each output, their means and their sums of squares."""
    sizes, zeros = outputs.bincount(minlength=count), values.new_zeros(len(values), count)
    means = zeros.index_add(1, outputs, values) / sizes.clamp_min(1)
    return sizes, means, zeros.index_add(1, outputs, (values - means[:, outputs]).square())


def default_mean(
    kernel: Kernel, X: Tensor, outputs: Tensor, values: Tensor, noisy: bool
) -> UnknownMean:
    """Correlated constants, with the largest s that the outputs' sample means support.

    Args:
        kernel: The matrix-valued kernel.
        X: Nodes.
        outputs: The output of each value, ``n``.
        values: ``b x n``.
        noisy: Whether there is noise. If not, the kernel's scale need not be that of the data.
    """
    sizes, means, squares = moments(outputs, values.detach(), num_outputs(kernel))
    seen, complete = sizes.nonzero()[:, 0], bool(sizes.all())
    if len(seen) < (_FEWEST if complete else 2) or kernel.batch_shape:
        return PolynomialMean()
    seen = seen[:: math.ceil(len(seen) / 256)]
    C = OutputCovariance(kernel, X)(seen.unsqueeze(-1), seen.unsqueeze(0))
    rows = zip(means[:, seen], squares[:, seen])
    ratio = torch.stack([_ratio(C, sizes[seen], *row, noisy) for row in rows]).amax()
    if not ratio.isfinite() or (complete and ratio > _LARGEST):
        return PolynomialMean()
    return CorrelatedMean(ratio, few_nodes(X))


def _ratio(C: Tensor, sizes: Tensor, means: Tensor, squares: Tensor, noisy: bool) -> Tensor:
    """The largest s within 2 of the best log likelihood of means ~ N(beta, s C + their errors)."""
    own, means = C.diagonal(), means - means.median()
    pooled = (squares / own).sum() / (sizes - 1).sum()
    pooled = pooled if pooled > 0 else (means.square() / own).mean()
    if not 0 < pooled < math.inf:
        return C.new_tensor(math.inf)
    errors = (torch.maximum(squares / (sizes - 1).clamp_min(1), pooled * own) / sizes).sqrt()
    spectrum, vectors = torch.linalg.eigh(C / errors / errors.unsqueeze(-1))
    y, ones = (means / errors) @ vectors, errors.reciprocal() @ vectors
    ratios = torch.logspace(0, 16, 65).to(C)
    unit = pooled.clamp_min(1) if noisy else pooled
    precision = 1 / (1 + unit * ratios.unsqueeze(-1) * spectrum.clamp_min(1e-14 * spectrum[-1]))
    total = precision @ ones.square()
    residual = y - ones * (precision @ (ones * y) / total).unsqueeze(-1)
    scores = (precision.log() - precision * residual.square()).sum(-1) - total.log()
    return ratios[scores >= scores.max() - 4].amax() * (unit if noisy else 1.0)
