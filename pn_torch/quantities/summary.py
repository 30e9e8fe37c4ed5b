"""The usual quantities of a result, as a table."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from pn_torch.inference.result import Result, rounded
from pn_torch.quantities.base import (
    Quantity,
    as_quantities,
    checked_inputs,
    estimate,
    integral_behind,
    output_label,
)
from pn_torch.quantities.indices import SobolIndices
from pn_torch.quantities.joint import FEW
from pn_torch.quantities.moments import Mean, StdDev
from pn_torch.quantities.output import FULL, QUICK
from pn_torch.quantities.quantiles import Quantile

_USUAL = Mean(), StdDev(), Quantile(0.05), Quantile(0.5), Quantile(0.95)
_INDICES = SobolIndices("first"), SobolIndices("total")

_READING = (
    "The standard deviation and the quantiles say how the output varies with its inputs.",
    "Each interval says how well that number is known, and more evaluations shrink it.",
)
_NOISY = "A row describes the mean value at each input, unless it was asked for with_noise=True."
_DEPENDENT = "The inputs all depend on each other, so they have no Sobol indices."

# The most outputs of a curve that are printed, and the most inputs beside them.
_PRINTED, _INPUTS = 16, 6


class Row(NamedTuple):
    """One estimate, with the ends of its interval. ``input`` is empty except for an index."""

    output: str
    quantity: str
    input: str
    estimate: float
    lower: float
    upper: float


@dataclass(frozen=True, repr=False)
class Summary:
    """What :meth:`Result.summary` returns. It prints as text, and in a notebook as a table.

    Attributes:
        rows: The estimates. ``pandas.DataFrame(summary.rows)`` is a table of them.
        level: The probability of each interval.
        notes: The lines below the table.
        curve: The number of first outputs that are printed as a curve, with a line for each.
    """

    rows: list[Row]
    level: float
    notes: tuple[str, ...]
    curve: int = 0

    def _tables(self) -> Iterator[list[list[str]]]:
        """For each output, its distribution and its inputs' shares, each with a row of headings."""
        interval = f"{100 * self.level:g}% interval"
        outputs = [list(rows) for _, rows in groupby(self.rows, lambda row: row.output)]
        yield from self._along(outputs[: self.curve]) if self.curve else ()
        for rows in outputs[self.curve :]:
            table = [[f"Distribution of {rows[0].output}", "Estimate", f"Its {interval}"]]
            for row in (row for row in rows if not row.input):
                estimate, lower, upper = rounded(*row[3:])
                table.append([row.quantity, estimate, f"[{lower}, {upper}]"])
            yield table
            indices = [row for row in rows if row.input]
            pairs = zip(indices[: len(indices) // 2], indices[len(indices) // 2 :])
            table = [["Share of its variance", "Alone", interval, "In total", interval]]
            for first, total in sorted(pairs, key=lambda pair: -pair[1].estimate):
                table.append([first.input, *_share(first), *_share(total)])
            yield from [table] * bool(indices)

    def _along(self, outputs: list[list[Row]]) -> Iterator[list[list[str]]]:
        """Evenly spaced outputs of a curve: their distribution, and their inputs' total indices."""
        count = min(len(outputs), _PRINTED)
        shown = [outputs[i * (len(outputs) - 1) // max(count - 1, 1)] for i in range(count)]
        some = f", {count} of {len(outputs):,} outputs" * (count < len(outputs))
        heads = [row.quantity for row in shown[0] if not row.input]
        yield [[f"Distribution{some}", *heads]] + [
            [rows[0].output, *(_brief(row) for row in rows if not row.input)] for rows in shown
        ]
        totals = [
            [row for row in rows if row.input and row.quantity == _INDICES[1].name]
            for rows in shown
        ]
        largest = [max(row.estimate for row in column) for column in zip(*totals)]
        if places := sorted(range(len(largest)), key=lambda i: -largest[i])[:_INPUTS]:
            yield [["Share of the variance, in total", *(totals[0][i].input for i in places)]] + [
                [
                    rows[0].output,
                    *(f"{rows[i].estimate:.3f} ± {_reach(rows[i]):.3f}" for i in places),
                ]
                for rows in totals
            ]
        reading = f"Each ± reaches the farther end of the {100 * self.level:g}% interval."
        yield [[f"{reading} `rows` has every number."]]

    def __repr__(self) -> str:
        def text(table: list[list[str]]) -> str:
            table = [[c if c.isprintable() else repr(c) for c in cells] for cells in table]
            first, *widths = (max(map(len, column)) for column in zip(*table))
            return "\n".join(
                "   ".join([cells[0].ljust(first), *map(str.rjust, cells[1:], widths)])
                for cells in table
            )

        return "\n\n".join([*map(text, self._tables()), "\n".join(self.notes)])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            first = f'<{tag} style="text-align: left">{html.escape(cells[0])}</{tag}>'
            rest = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells[1:])
            return f"<tr>{first}{rest}</tr>"

        tables = [
            f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"
            for head, *body in self._tables()
        ]
        notes = "<br>".join(map(html.escape, self.notes))
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}<p>{notes}</p></div>'


def _reach(row: Row) -> float:
    return max(row.upper - row.estimate, row.estimate - row.lower)


def _brief(row: Row) -> str:
    return f"{rounded(*row[3:])[0]} ± {_reach(row):.2g}"


def _share(row: Row) -> list[str]:
    return [f"{row.estimate:.3f}", f"[{row.lower:.3f}, {row.upper:.3f}]"]


def summarize(
    result: Result, others: Sequence[Quantity], level: float, asked: Sequence[Quantity] = ()
) -> Summary:
    """The ``asked`` and the ``others`` as an estimate gives them, and the rest more quickly."""
    integral = integral_behind(result)
    wanted = [*asked, *(q for q in others if q not in asked)]
    wanted = [q for q in as_quantities(wanted) if q not in _INDICES] if wanted else []
    inputs = checked_inputs(integral.measure, wanted)
    usual, indices = [q for q in _USUAL if q not in wanted], _INDICES * (len(inputs.groups) > 1)
    if len(integral.mean) > FEW:  # one pass gives them all
        found = [estimate(integral, [*usual, *indices, *wanted])]
    else:
        found = [estimate(integral, [*usual, *indices], QUICK)]
        found += [estimate(integral, wanted, FULL)] if wanted else []
    rows, order = [], {output_label(integral, j): j for j in range(len(integral.mean))}
    for part, quantities in zip(found, ([*usual, *indices, *wanted], wanted)):
        numbers = (t.tolist() for t in (part.mean, *part.interval(level)))
        for entry, *values in zip(part.diagnostics["entries"], *numbers):
            own = quantities[entry.quantity]
            names = (
                (own.name, inputs.labels[entry.component]) if own in _INDICES else (entry.label, "")
            )
            rows.append(Row(entry.output, *names, *values))
            order.setdefault(entry.output, len(order))
    rows.sort(key=lambda row: (order[row.output], bool(row.input)))

    notes = [f"From {len(integral.X):,} evaluations.", *_READING]
    notes += [_NOISY] * ("scatter" in integral.diagnostics)
    notes += [_DEPENDENT] * (inputs.dim > 1 and not indices)
    flags = dict.fromkeys([*result.flags, *(flag for part in found for flag in part.flags)])
    notes += [f"Caution: {flag}" for flag in flags]
    return Summary(rows, level, tuple(notes), len(integral.mean) * (len(integral.mean) > FEW))
