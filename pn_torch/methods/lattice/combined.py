"""One result from a dense fit and from values on a net or on lattices.

The dense fit g gives an estimate I_d. The sequence gives I_s, which is the better of mean(f) and
mean(f - g) + integral(g). With their variances v_d and v_s, the result is

    I_s + (I_d - I_s) v_s / (v_s + v_d),

so further evaluations do not make it worse.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pn_torch.discrepancy.tail_index import Ends
from pn_torch.gp.kronecker import check_weights
from pn_torch.inference.distribution import Bounded, Distribution, t_factor
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.limited import Limited
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History
from pn_torch.measures import Empirical
from pn_torch.methods.dense import TableFit
from pn_torch.methods.dense.inference import atoms_of
from pn_torch.methods.lattice.all_values import AllValues
from pn_torch.methods.lattice.control_variate import ControlVariate
from pn_torch.methods.lattice.sequences import SHIFTS, Sequence, Weighted, margin
from pn_torch.tensors import EPS, TINY

#: The variance is the sum of two estimates, each of which rests on a few squares.
DOF = 8.0
#: g costs O(d) for each pair of nodes, so it is subtracted at only so many coordinates.
_CONTROLLED = 2**19
#: f - g must promise this share of the variance of f. Its scatter misses the nodes that g has seen.
_CLEAR_GAIN = 0.15
#: A residual of more standard deviations than this shows something that the dense fit has missed.
_OUTLIER = 6.0


class CombinedEstimate:
    """The combined estimate. Its attributes are in the ``unit`` of each of the ``m`` outputs.

    Args:
        fit: The dense fit.
        dense: Its result.
        dense_rows: A mask of the rows of ``history.done`` that it has seen.
        history: The run.
        sequence: The net or the lattices.
        nodes: Its first ``n`` nodes, which make whole blocks.
        rows: Their rows in ``history.done``, or -1 where g stands in for a missing value.
    """

    @torch.no_grad()
    def __init__(
        self,
        fit: TableFit,
        dense: Result,
        dense_rows: Tensor,
        history: History,
        sequence: Sequence,
        nodes: Weighted,
        rows: Tensor,
    ) -> None:
        self.dense, self.dense_rows, self.history, measure = dense, dense_rows, history, fit.measure
        self.fit, self.fitted_rows = fit, dense_rows.nonzero()[fit.kept, 0]
        self.sequence, self.nodes, self.rows, self.missing = sequence, nodes, rows, rows < 0
        self.measure, self.mass = measure.normalized(), float(measure.mass)
        self.origin = history.Y.median(0).values
        self.range = (history.Y - self.origin).abs().amax(0)
        self.unit = torch.where(self.range > 0, self.range, 1.0)

        self.g = ControlVariate(fit, self.origin, self.unit)
        self.draws_error = self.g.sampling_variance()

        Y = self._scaled(history.Y[rows])
        Y[self.missing] = self.g(nodes.X[self.missing])
        self.plain = sequence.rule(Y, nodes.jacobian, sequence.blocks(len(Y)))

        reach = max(_CONTROLLED // (measure.dim * max(len(fit.groups), 1)), 4096)
        near = sequence.blocks(min(len(Y), 2 ** (reach.bit_length() - 1)))
        size = sum(map(len, near))
        self.residual = Y[:size] - self.g(nodes.X[:size])
        self.controlled = sequence.rule(self.residual, nodes.jacobian, near)

        lower, upper = dense.interval(0.95)
        dense_spread = ((upper - lower) / (2 * t_factor(DOF) * self.mass * self.unit)) ** 2
        self.diverges = self._diverging(dense_spread.isinf())
        inexact = self._inexact_integral()
        likely = [rule.likely * rule.spread for rule in (self.controlled, self.plain)]
        #: Which outputs use the control variate.
        self.control = (likely[0] + inexact < _CLEAR_GAIN * likely[1]) & dense_spread.isfinite()
        shifted = self.controlled.mean + self.g.mean(None)[0]
        mean = torch.where(self.control, shifted, self.plain.mean)
        rules = (self.controlled, self.control), (self.plain, ~self.control)
        self.model_error = torch.cat([rule.model_error * used for rule, used in rules])
        self.error = torch.cat([self.model_error, *(rule.scatter * used for rule, used in rules)])

        # No scatter shows the error of g beyond the outermost nodes, or right beside a jump.
        checked = sequence.reaches_tails & (dense.diagnostics["smoothness"] > 1)
        smoothed = self.g.mean(None)[0] - self._scaled(dense.mean / self.mass)
        unvisited = dense_spread * len(fit.X) / size + smoothed.square()
        unvisited = unvisited.where(self.control & ~checked, 0.0)
        rest = inexact * self.control + self._gaps(dense_spread)
        spread = self.error.square().sum(0) + rest
        expected = likely[0].where(self.control, likely[1]) + rest
        gap = self._scaled(dense.mean / self.mass) - mean
        # The dense fit loses its weight where the new values contradict it.
        dense_spread = dense_spread.maximum(self._unforeseen(Y)).maximum(gap**2 - 4 * spread)
        #: The weight of the dense estimate.
        self.share = expected / (expected + dense_spread).clamp_min(TINY)
        self.mean = mean + self.share * gap
        spread = (1 - self.share) * (torch.lerp(spread, expected, self.share) + unvisited)
        self.spread = (spread + self._floor(Y)).masked_fill(self.diverges, torch.inf)

    def _diverging(self, unknown: Tensor) -> Tensor:
        """Which of the outputs that the dense fit cannot tell still look divergent."""
        X, Y, found = self.history.done.X, self.history.Y[:, unknown], unknown.clone()
        if unknown.any():
            counts = Ends.of(self.measure, X, Y).moments(Y, self.measure.dim)
            found[unknown] = (counts == 0).any(0)
        return found

    def _scaled(self, values: Tensor) -> Tensor:
        return (values - self.origin) / self.unit

    def _inexact_integral(self) -> Tensor:
        """The variance of g's computed integral, whose sum is rounded as each value of g is."""
        X = self.nodes.X[:32]
        step = 1e-10 * (X.roll(1, 0) - X)
        bend = self.g(X + step) - 2 * self.g(X) + self.g(X - step)
        return bend.square().mean(0) + self.draws_error

    def _gaps(self, dense_spread: Tensor) -> Tensor:
        """The variance from g standing in for missing values. Its errors there need not cancel."""
        if not self.missing.any():
            return torch.zeros_like(self.unit)
        X, weights = self.nodes.X[self.missing], self.nodes.jacobian[self.missing]
        some = slice(None, None, len(X) // 256 + 1)
        region = self.g.variance(Empirical(X[some], weights[some] + TINY))[0]
        share = weights.sum() / self.nodes.jacobian.sum()
        finite = dense_spread.nan_to_num(posinf=1.0)
        return share**2 * (region + finite)

    def _unforeseen(self, Y: Tensor) -> Tensor:
        """The variance that the dense rule has from values that its band rules out."""
        jacobian = self.nodes.jacobian[: len(self.residual), None]
        weighted = jacobian * self.residual
        worst = (weighted.abs() / weighted.norm(dim=0).clamp_min(TINY)).amax(-1).topk(32).indices
        band = self.dense.predict(self.nodes.X[worst])
        residual = Y[worst] - self._scaled(band.mean)
        outlying = residual**2 > _OUTLIER**2 * ((band.stddev / self.unit) ** 2 + self.g.noise)
        squares = (jacobian[worst] * residual * outlying).square().sum(0)
        return squares / (len(weighted) * self.dense_rows.sum())

    def _floor(self, Y: Tensor) -> Tensor:
        """What no number of nodes removes: rounding, the margin, and the error of given draws."""
        size = (self.origin / self.unit).abs() + self.nodes.jacobian @ Y.abs() / len(Y)
        rounding = (self.history.precision + 4 * EPS) * size
        edges = 2 * self.measure.unit_dim * margin(self.measure)
        return rounding**2 + edges**2 + self.measure.has_draws * self.draws_error

    def _unless_equal(self, spread: Tensor) -> Tensor:
        """Values that are all equal say nothing about the scale."""
        return torch.where(self.range > 0, spread, torch.inf)

    def result(self) -> Result:
        """The result, in the user's units."""
        scale = self.mass * self.unit
        spread = self._unless_equal(self.spread * scale**2)
        center = self.mass * self.origin + scale * self.mean
        own = (1 - self.share) ** 2 * self.model_error.square().sum(0) * scale**2
        own = own + self.share**2 * self.dense.model_variance.nan_to_num(posinf=0.0)
        sizes = [len(rows) for rows in self.plain.blocks]
        fitted = int(self.dense_rows.sum())
        relevant = ((self.share > 0.5) | self.diverges).any() or not self.range.all()
        distribution = Distribution(center, spread, self._matrix, DOF)
        mean, stddev = (t.unsqueeze(-1) / self.mass for t in (center, distribution.stddev()))
        posterior = AllValues(
            self.fit, self.history, Belief(mean, [Error(stddev, cause="sequence")])
        )
        atoms = atoms_of(posterior.table, self.measure, self.fit.declared)
        atoms, whole = atoms.only_limits() if self.fit.noisy else atoms, self.dense.posterior
        if isinstance(whole, Limited):  # it has seen how far a fit ripples on a plateau
            atoms = atoms._replace(
                margins=atoms.margins.maximum(whole.atoms.margins * atoms.plateaus)
            )
        if matter := atoms.matter.any():
            distribution = Bounded.of(distribution, self.mass * atoms.limits)
        return replace(
            self.dense,
            distribution=distribution,
            posterior=Limited(posterior, posterior, atoms) if matter else posterior,
            model=posterior.model(self.dense.model),
            model_variance=own.minimum(spread),
            method=f"a dense fit on {fitted:,} nodes and {self.sequence.describe(sizes)}",
            flags=(*(self.dense.flags if relevant else ()), *self._flags()),
            diagnostics={
                **self.dense.diagnostics,
                "lattice_sizes": sizes,
                "lattice_kernel": self.plain.kernel,
                "control_variate": self.control,
                "dense_share": self.share,
            },
            rule=self._weights,
        )

    def _flags(self) -> list[str]:
        Y = self._scaled(self.history.Y[self.rows[~self.missing]])
        squares = (self.nodes.jacobian[~self.missing, None] * (Y - self.mean)).square_()
        if not (squares.topk(SHIFTS, dim=0).values.sum(0) > squares.sum(0) / 2).any():
            return []
        return [
            "A few nodes carry most of the variation, as with a rare event, a strong singularity "
            "or a heavy tail. For a rare event, use pn.propagate with a Probability."
        ]

    @torch.no_grad()
    def _matrix(self) -> Tensor:
        """The scale matrix: the correlation of the two parts, at the final spread."""
        error, matrix = (1 - self.share) * self.error, self.error.new_zeros(())
        if self.share.any():
            dense = self.dense.covariance.nan_to_num(0.0, 0.0, 0.0)
            factor = (self.share * self.spread / dense.diagonal()).sqrt().nan_to_num(0.0, 0.0)
            matrix = factor[:, None] * dense * factor
        scale = self.mass * self.unit
        matrix = scale[:, None] * (matrix + error.mT @ error) * scale
        spread = self._unless_equal(self.spread * scale**2)
        return matrix.diagonal_scatter(spread)

    @torch.no_grad()
    def _weights(self) -> Tensor:
        """``m x (N m)`` weights on all the values of the run."""
        (count, m), jacobian = self.history.Y.shape, self.nodes.jacobian
        check_weights(m, count * m)
        rules = self.controlled.weights(jacobian), self.plain.weights(jacobian)
        own, seen = torch.where(self.control, *rules), ~self.missing
        direct = own.new_zeros(count, m).index_add_(0, self.rows[seen], own[seen])
        # g enters with a minus as the control variate, and with a plus for missing values.
        on_g = own * (self.missing[:, None].double() - self.control.double())
        fitted = self.g.weights(None)[:, 0] * self.control[:, None]
        for part in on_g.any(-1).nonzero()[:, 0].split(1024 // m + 1):
            at_nodes = self.g.weights(self.nodes.X[part])
            fitted += torch.einsum("im,min->mn", on_g[part], at_nodes)
        direct[self.fitted_rows] += fitted.mT
        weights = torch.diag_embed(direct * self.mass * (1 - self.share), dim1=0, dim2=2)
        weights[:, self.dense_rows] += (self.share[:, None] * self.dense.weights).view(m, -1, m)
        return weights.flatten(1)
