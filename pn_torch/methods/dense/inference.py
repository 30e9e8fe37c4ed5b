"""The default inference: from a table of values to a posterior, and its integral."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.discrepancy.unexplored import Coverage, Unexplored
from pn_torch.families import (
    Average,
    Family,
    TwoSided,
)
from pn_torch.families.setting import Charts, Setting
from pn_torch.functionals import Evaluation
from pn_torch.gp.solvers.cholesky import MAX_DENSE
from pn_torch.inference.atoms import Atoms, as_range, check_range, declared_atoms, recognised
from pn_torch.inference.censored import Censored
from pn_torch.inference.combined import Constant
from pn_torch.inference.data import Data
from pn_torch.inference.limited import Limited, limited
from pn_torch.inference.low_rank import LowRank
from pn_torch.inference.mixing import Joined
from pn_torch.inference.posterior import Fitted, Posterior
from pn_torch.inference.record import Fitter
from pn_torch.inference.table import Table
from pn_torch.measures import Measure, draws_in
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.all_rows import AllRows
from pn_torch.methods.dense.bounded import capped, unmet
from pn_torch.methods.dense.centres import Screening
from pn_torch.methods.dense.data import (
    SEPARATE,
    are_shifted,
    by_gradients,
    distinct_rows,
    exhausts,
    groups,
    known_errors,
    varying,
    without_rounded_zeros,
    without_underflow,
)
from pn_torch.methods.dense.group import Group, chosen, for_flags, offered
from pn_torch.methods.dense.held_out import held_out_of
from pn_torch.methods.dense.latent import NoisyFlag, has_latent, latent_belief
from pn_torch.methods.dense.options import Inference, check_inputs
from pn_torch.methods.dense.regression import Regression
from pn_torch.methods.dense.skeleton import Span, spans
from pn_torch.tensors import TINY, map_tensors

# The most nodes on which several families are solved.
_AVERAGED = 2048

# A table of more rows than the first number is thinned to the second.
_SOLVED, _CENTRES = 8192, 2048

# So is one of so many times the second, if it has values that would spoil a dense fit.
_SCREENED = 9 / 8

# A fit whose residuals are below this share of the values is exact.
_EXACT = 1e-5

# A value is foreseen within so many standard deviations.
_FORESEEN = 3.0


class TableFit:
    """The default inference on a table's ``m`` outputs.

    Args:
        options: How to fit.
        table: The nodes and the values.
        measure: What they will be integrated against.
        control: Maps points to ``m`` functions whose integrals are 0, one for each output. Their
            coefficients are integrated out.
        charts: Those of an earlier fit under the same measure, which need not be made again.

    Attributes:
        distinct: A mask of the table's rows that repeat no other.
        kept: A mask of those that are fitted: all, unless the table is ``thinned``.
        dof: Their number, less that of the mean's coefficients.
        exhausted: Whether exact values cover every point of a finite measure.
        spans: The outputs that vary, in sets that each follow from some fits.
        groups: All of those fits.
        families: For each fit that was made, what it chose among.
        fitter: Makes every fit behind them, and lists those.
    """

    #: Whether some outputs may follow from others, rather than be fitted.
    derives = True

    #: Whether it gives the integral. If not, it spares the work that mostly serves that.
    integrates = True

    #: Whether the values are the user's function's own, whose limits and atoms the belief keeps to.
    has_limits = True

    @torch.no_grad()
    def __init__(
        self,
        options: Inference,
        table: Table,
        measure: Measure,
        control: Callable[[Tensor], Tensor] | None = None,
        charts: Charts | None = None,
    ) -> None:
        check_inputs(measure)
        self.options, self.table, self.control = options, table, control
        self.charts = charts or Charts(map_tensors(measure, Tensor.detach).normalized())
        self.measure, self.probability = measure, self.charts.measure
        self.fitter = Fitter(options.records)
        table = Table(*map_tensors(tuple(table), Tensor.detach))
        self.declared = options.output_range if self.has_limits else None
        check_range(self.declared, table.X, table.Y, table.precision)
        self.distinct = self.kept = (
            distinct_rows(table, self.charts.given.lengthscale)
            if not options.learn_noise
            else torch.ones(len(table.X), dtype=torch.bool, device=table.X.device)
        )
        has_noise = table.Yvar is not None and bool(table.Yvar.any())
        self.noisy, X = options.learn_noise or has_noise, table.X[self.kept]
        self.exhausted = not self.noisy and len(X) <= MAX_DENSE and exhausts(X, self.probability)
        # A control's coefficient, and an exact sum, need the dense solve.
        solved = _SOLVED if self.integrates else _CENTRES
        self.thinned = len(X) > (MAX_DENSE if control or self.exhausted else solved)
        # Values can be set apart only where :attr:`parts` takes them back.
        parting = self.derives and not (control or self.exhausted)
        if self.thinned or parting and len(X) > _SCREENED * _CENTRES:
            whole = self._distinct_table()
            screening = Screening(whole, _CENTRES, self.charts, partial(self._trial, whole))
            self.thinned |= bool(screening.sheer.any())
            if self.thinned:
                centres, self._apart = screening.centres(parting)
                self.kept = self.distinct.masked_scatter(self.distinct, centres)
        self.X, self.Y = table.X[self.kept], table.Y[self.kept]
        self.Yvar = table.Yvar[self.kept] if has_noise and table.Yvar is not None else None
        coefficients = math.comb(
            measure.dim - len(measure.categories) + options.degree, options.degree
        )
        self.dof = len(self.X) - coefficients - (control is not None)

        rows = table._replace(X=self.X, Y=self.Y, Yvar=self.Yvar)
        errors = known_errors(rows, self.charts.given.lengthscale)
        if len(self.Y) and self.Y.shape[-1] <= SEPARATE:
            self.Y, errors = without_underflow(self.Y, errors)
        outputs = (varying(self.Y, self.Yvar) & (self.dof > 0)).nonzero()[:, 0]
        self.families: list[list[Family]] = []
        self._seen = self._recognised()
        # A few flags among many other outputs are worth their own classifiers.
        flags = self._seen.is_flag
        self._alone = flags & bool(flags.sum() <= SEPARATE < len(flags))

        may_round = self.Y.shape[-1] <= SEPARATE and not (self.noisy or self.thinned or control)

        def fit(own: Tensor) -> Group:
            nodes, Y, error = Evaluation(self.X), self.Y[:, own], errors[:, own]
            # Zeros were rounding if a logarithm then fits best. Otherwise they are a plateau.
            tiny = without_rounded_zeros(Y, error) if may_round else None
            if tiny and (group := self._fit(own, Data(nodes, *tiny))).fitted.logarithm:
                return group
            return self._fit(own, Data(nodes, Y, error))

        # These ask more of each output than its values at the nodes, so none follows from others.
        special = control or options.for_control or self.thinned or self.exhausted
        if special or table.gradients is not None or not self.derives:
            self.spans = [
                Span(own, [fit(own)])
                for some in by_gradients(table.gradients, outputs)
                for own in groups(self.Y, errors, some, math.inf if control else SEPARATE)
            ]
        else:
            parts = outputs[~self._alone[outputs]], outputs[self._alone[outputs]]
            self.spans = [s for some in parts for s in spans(self.Y, errors, some, fit, has_noise)]
        self.groups: list[Group] = [group for span in self.spans for group in span.groups]

    def _distinct_table(self) -> Table:
        return Table(*map_tensors(tuple(self.table), lambda t: t.detach()[self.distinct]))

    def _trial(self, table: Table, rows: Tensor) -> TableFit:
        """A quick fit to some ``rows``, by which those of the real one are chosen."""
        few = Table(*map_tensors(tuple(table._replace(gradients=None)), lambda t: t[rows]))
        options = replace(self.options, calibration="marginal_likelihood", for_control=True)
        trial = TableFit(options, few, self.measure, charts=self.charts)
        self.fitter.fits += trial.fitter.fits
        return trial

    def _fit(self, outputs: Tensor, data: Data) -> Group:
        options, control = self.options, None
        if self.control is not None:
            unit = self.control(self.X)[:, outputs].abs().mean().clamp_min(TINY**0.5)
            control = _Control(self.control, outputs, unit)
        gradients = self.table.gradients
        setting = Setting(
            self.X,
            data.Y,
            self.charts,
            options.degree,
            options.learn_noise,
            control,
            self.noisy,
            plain=options.for_control or self.thinned,
            linear=are_shifted(data.Y),
            gradients=None if gradients is None else gradients[self.kept][:, outputs],
            may_shift=gradients is None and self.Y.shape[-1] <= SEPARATE,
        )
        # The ordinary fit of a flag with a classifier only guides the search for other features.
        families, many = options.families, self.Y.shape[-1] > SEPARATE and self.measure.dim > 1
        if self._seen.is_flag[outputs].all() and (many or self._has_latent(outputs, self._seen)):
            families = for_flags(families)
        return self._among(families, outputs, data, setting)

    def _among(self, families: Any, outputs: Tensor, data: Data, setting: Setting) -> Group:
        self.families.append(found := offered(families, setting))
        found = found[:1] if self.exhausted else found
        alone = self.thinned or len(self.X) > _AVERAGED
        return chosen(self.fitter, found, outputs, data, self.options.calibration, alone)

    def _recognised(self, smooth: Any = ()) -> Atoms:
        if not self.has_limits:
            return declared_atoms(None, self.Y)
        return atoms_of(self._distinct_table(), self.probability, self.declared, smooth)

    @cached_property
    def atoms(self) -> Atoms:
        """What values the outputs take. With noise, those of single runs."""
        groups = self.groups if self._seen.plateaus.any() and not self.noisy else []
        exact = [g.outputs[g.fitted.errors.doubt < _EXACT] for g in groups if len(g.outputs) == 1]
        return self._recognised(torch.cat(exact).tolist()) if any(map(len, exact)) else self._seen

    def _has_latent(self, outputs: Tensor, atoms: Atoms) -> bool:
        """Whether these are one output, with a function behind its plateaus that is worth a fit."""
        options = self.options
        special = self.control or options.for_control or options.degree or self.exhausted
        many = self.Y.shape[-1] > SEPARATE and not self._alone[outputs].all()
        if len(outputs) > 1 or special or many or self.thinned:
            return False
        gradients, y = self.table.gradients is not None, self.Y[:, outputs[0]]
        known = self.noisy, gradients, TwoSided in options.families
        return has_latent(self.probability, self.X, y, atoms.of(outputs), *known)

    @cached_property
    @torch.no_grad()
    def censored(self) -> dict[Fitted, Censored]:
        """For each fit that a latent function improves on, the belief that comes from that."""
        families = [each for each in self.options.families if each is not Average]
        found = {}
        for group, ordinary in zip(self.groups, self.beliefs):
            outputs, fitted, _ = group
            rounded = not fitted.data.Y.equal(self.Y[:, outputs])  # and so no plateau to fit
            settled = rounded or fitted.errors.doubt.max() < _EXACT
            if not settled and self._has_latent(outputs, self.atoms):
                fit = partial(self._among, families, outputs)
                found[fitted] = latent_belief(ordinary, self.atoms.of(outputs), fit)
        return {fitted: own for fitted, own in found.items() if own}

    def guide(self, fitted: Fitted) -> Posterior:
        """The belief about a fit's outputs by whose errors nodes are chosen."""
        return fitted.guide if self.noisy else self.censored.get(fitted, fitted.guide)

    def foresees(self, X: Tensor, Y: Tensor) -> bool:
        """Whether ``t x m`` new values lie within a few standard deviations of the fit."""
        bands = [(Y[:, outputs], fitted.guide.predict(X)) for outputs, fitted, _ in self.groups]
        held = [((y - band.center).abs() < _FORESEEN * band.scale).all() for y, band in bands]
        return bool(held and all(held) and (Y == self.Y[0])[:, self.constant].all())

    def control_factors(self) -> Tensor:
        """The ``m`` coefficients of the controls, in the user's units."""
        factors = self.Y.new_zeros(self.Y.shape[-1])
        for outputs, fitted, _ in self.groups:
            family: Any = fitted.best.family
            latent = fitted.average(
                [m.candidate.process.fit.coefficients[:, -1] for m in fitted.members]
            )
            factors[outputs] = latent[:, 0] * fitted.warp.unit / family.setting.control.unit
        return factors

    @cached_property
    def constant(self) -> Tensor:
        """The indices of the outputs that do not vary."""
        rest = torch.ones(self.Y.shape[-1], dtype=torch.bool, device=self.Y.device)
        for span in self.spans:
            rest[span.outputs] = False
        return rest.nonzero()[:, 0]

    @cached_property
    def beliefs(self) -> list[WithDiscrepancy]:
        """That about each group's outputs, from the rows that are fitted."""
        known = self.dof, self.table.precision, self.coverage.grids
        return [WithDiscrepancy(g.fitted, self.probability, g.plain, *known) for g in self.groups]

    @cached_property
    def parts(self) -> list[Posterior]:
        """The same from all rows."""
        if not self.thinned or self.control is not None:
            return list(map(self._part, self.beliefs))
        table, centres = self._distinct_table(), self.kept[self.distinct]
        errors = known_errors(table, self.charts.given.lengthscale)
        return [
            AllRows(
                own,
                Regression(plain, table.X, table.Y[:, j], errors[:, j], centres, self._apart[:, j]),
                self.integrates or self.noisy,
            )
            for own, (j, _, plain) in zip(self.beliefs, self.groups)
        ]

    def _part(self, belief: WithDiscrepancy) -> Posterior:
        if (own := self.censored.get(belief.fitted)) is None:
            return belief
        return NoisyFlag(belief, own) if self.noisy else own

    @cached_property
    def spanned(self) -> list[Posterior]:
        """The belief about each span's outputs."""
        parts = iter(self.parts)
        found = (span.posterior(parts) for span in self.spans)
        if not self.integrates:
            return list(found)
        return [p.or_linear(self.probability) if isinstance(p, LowRank) else p for p in found]

    @cached_property
    def posterior(self) -> Posterior:
        """The belief about all outputs."""
        atoms = self.atoms.only_limits() if self.noisy else self.atoms
        whole, latents = self._joined(self.spanned), []
        atoms = atoms._replace(margins=atoms.margins.clone(), logistic=atoms.logistic.clone())
        for span, part in zip(self.spans, self.spanned):
            latents.append(part.latent if isinstance(part, Censored) else part)
            if isinstance(part, Censored):
                atoms.margins[:, span.outputs] = part.atoms.margins
                atoms.logistic[:, span.outputs] = part.atoms.logistic
        latent = self._joined(latents) if latents != self.spanned else whole
        if self.integrates and self.groups and not (self.coverage.gaps or self.control):
            whole = capped(whole, self.charts.own, self.X, self.Y, atoms.limits)
        found = limited(whole, atoms, self.probability, latent)
        if isinstance(found, Limited) and (apart := self._badly_shared(atoms)).any():
            found.refit, found.apart = self._refit, apart
        if self.groups and not (self.thinned or self.exhausted):
            found.held_out = held_out_of(self, found)
        return found

    def _badly_shared(self, atoms: Atoms) -> Tensor:
        """``m`` flags for the outputs that need a latent function, and have no fit of their own."""
        # A shared fit draws flags towards their means, and over many that bias does not cancel.
        apart = atoms.is_flag & (atoms.is_flag.sum() > SEPARATE)
        for outputs, _, derive in self.spans if not (self.noisy or self.thinned) else ():
            if derive or len(apart) > SEPARATE:
                apart[outputs] |= atoms.of(outputs).is_logistic(self.Y[:, outputs])
        return apart

    def _refit(self, Y: Tensor) -> Posterior:
        same = (self.table.Y.detach() == Y).all(0)  # an output keeps its limits
        limits = as_range(self.atoms.limits[:, same][:, 0]) if same.any() else None
        options = replace(self.options, records=None, output_range=limits)
        table = self.table._replace(Y=Y, Yvar=None, gradients=None)
        return TableFit(options, table, self.measure, charts=self.charts).posterior

    def _joined(self, spanned: list[Posterior]) -> Posterior:
        parts = [(span.outputs, part) for span, part in zip(self.spans, spanned)]
        if len(self.constant):
            values = self.Y[:, self.constant].mean(0).nan_to_num(0)
            unknown = 0.0 if self.exhausted and not draws_in(self.measure) else math.inf
            at_points = 0.0 if self.groups else unknown
            # Within known limits, the nodes bound what they have not met.
            room = (self.atoms.limits[:, self.constant] - values).abs().amax(0)
            if room.isfinite().any():
                room = room * unmet(self.charts.own, self.X)
            constant = Constant(values, at_points, room.clamp_max(unknown), self.measure.dim)
            parts.append((self.constant, constant))
        posterior = parts[0][1] if len(parts) == 1 else Joined(parts)
        return Unexplored(posterior, self.coverage) if self.coverage.gaps else posterior

    @cached_property
    def coverage(self) -> Coverage:
        """What the nodes leave unexplored."""
        return Coverage(self.probability, self.X[: 0 if self.exhausted else None])


def atoms_of(table: Table, measure: Measure, declared: Any, smooth: Any = ()) -> Atoms:
    """What a table's values show of their limits, plateaus and steps."""
    continuous = normal_inputs(scored(measure))
    return recognised(table.X[:, continuous], table.Y.detach(), table.precision, declared, smooth)


@dataclass(frozen=True, eq=False)
class _Control:
    """One output's control, in units of its typical size."""

    function: Callable[[Tensor], Tensor]
    output: Tensor
    unit: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        return self.function(X)[..., self.output] / self.unit
