"""The stored forms of what a user passes: measures, functionals, families and quantities.

Ours are stored whole. Of a user's own, which is code, a file holds enough to know it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pn_torch import families as our_families
from pn_torch import quantities as our_quantities
from pn_torch.functionals import Atom, Functional, Term, as_functional
from pn_torch.measures import Measure, as_measure
from pn_torch.measures.fingerprint import fingerprint, same_measure
from pn_torch.measures.stored import NoStoredForm, decode, encode
from pn_torch.quantities.base import as_quantities
from pn_torch.tensors import map_tensors

Form = dict[str, Any]


def _classes(module: Any, base: type) -> dict[str, type]:
    """The public subclasses, which are all that a name from a file can select."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        n: kind for n, kind in found.items() if isinstance(kind, type) and issubclass(kind, base)
    }


_FAMILIES = _classes(our_families, our_families.Family)
_QUANTITIES = _classes(our_quantities, our_quantities.Quantity)


def measure_forms(target: Measure | Functional) -> list[Form]:
    """Those of a measure, or of each one in a functional."""
    forms = []
    for measure in _measures(target):
        try:
            forms.append({"form": encode(measure)})
        except NoStoredForm:
            own = fingerprint(measure)
            forms.append({"own": own["name"], "fingerprint": own, "names": measure.names})
    return forms


def _measures(target: Measure | Functional) -> list[Measure]:
    return [target] if isinstance(target, Measure) else target.measures()


def functional_form(functional: Functional) -> list[list[Form]]:
    """Its terms, without their measures."""

    def form(term: Term) -> Form:
        atom = {key: getattr(term.atom, key) for key in ("X", "order", "dims")}
        return {**atom, "output": term.output, "coefficient": term.coefficient}

    return [list(map(form, block)) for block in functional.blocks]


def functional_from(blocks: list[list[Form]], measures: Sequence[Measure]) -> Functional:
    left = iter(measures)

    def term(X: Tensor, order: list, dims: list, output: Any, coefficient: Any) -> Term:
        atom = Atom(X, tuple(order), next(left) if dims else None, tuple(dims))
        return Term(atom, None if output is None else output.long(), coefficient)

    return Functional([tuple(term(**form) for form in block) for block in blocks])


def family_forms(families: Sequence[Any]) -> list[Form] | None:
    """``None`` stands for the default's, which may grow."""
    if list(families) == our_families.default():
        return None
    return [{"class" if _is_ours(f, _FAMILIES) else "own": _name(f)} for f in families]


def quantity_forms(quantities: Sequence[Any]) -> list[Form]:
    def form(quantity: Any) -> Form:
        if (
            quantity.transform is None
            and _is_ours(quantity, _QUANTITIES)
            and is_dataclass(quantity)
        ):
            fields = asdict(quantity)  # type: ignore[arg-type]
            fields.pop("transform", None)
            return {"class": _name(quantity), "fields": fields}
        return {"own": _name(quantity)}

    return list(map(form, quantities))


def _name(item: Any) -> str:
    name = (item if isinstance(item, type) else type(item)).__name__
    is_quantity = isinstance(item, our_quantities.Quantity)
    return f"{name} with a transform" if is_quantity and item.transform is not None else name


def _is_ours(item: Any, classes: dict[str, type]) -> bool:
    return classes.get(_name(item)) in (item, type(item))


def own_names(forms: Sequence[Form] | None) -> list[str]:
    """The names of the parts that are a user's."""
    return [form["own"] for form in forms or () if "own" in form]


@dataclass(frozen=True)
class Passed:
    """The arguments of :func:`~pn_torch.load`, which fill in the parts that are a user's."""

    path: Path
    measure: Any
    families: Any
    quantity: Any

    def check_present(self, **forms: Sequence[Form] | None) -> None:
        """Refuse at once for every argument that is missing."""
        own = {key: own_names(parts) for key, parts in forms.items() if getattr(self, key) is None}
        if missing := {key: names for key, names in own.items() if names}:
            what = " and ".join(f"the {key} {', '.join(names)}" for key, names in missing.items())
            raise ValueError(
                f"{self.path} was made with {what}, whose code no file holds. Pass the same "
                f"again: pn.load(path, {', '.join(f'{key}=...' for key in missing)})."
            )

    def differs(self, key: str, saved: Any, given: Any) -> ValueError:
        return ValueError(f"{self.path} was made with the {key} {saved}, but {key}= is {given}.")

    def measures(self, forms: list[Form], of_functional: bool, names: Any) -> list[Measure]:
        """``names`` are the inputs of a functional's function."""
        saved: list[Any] = [decode(form["form"]) if "form" in form else None for form in forms]
        if self.measure is None:
            return saved
        if of_functional:
            given = _measures(as_functional(self.measure).in_order(names))
        else:
            given = [as_measure(self.measure)]
        if len(given) != len(forms):
            raise self.differs("measure", f"in {len(forms)} integral(s)", f"in {len(given)}")
        found = []
        for form, stored, measure in zip(forms, saved, given):
            mark = fingerprint(stored) if stored else form["fingerprint"]
            labels = stored.names if stored else form["names"] and tuple(form["names"])
            if not same_measure(mark, own := fingerprint(measure)):
                other = own["name"] + ", with other draws or mass" * (own["name"] == mark["name"])
                raise self.differs("measure", mark["name"], other)
            if labels and measure.names not in (None, labels):
                raise self.differs("measure", f"on {labels}", f"on {measure.names}")
            found.append(stored or map_tensors(measure, Tensor.detach).to("cpu").named(labels))
        return found

    def family_list(self, forms: list[Form] | None) -> list[Any] | None:
        given = () if self.families is None else our_families.as_families(self.families)
        own = iter(self._own("families", forms, [f for f in given if not _is_ours(f, _FAMILIES)]))
        found = [
            next(own) if "own" in form else _FAMILIES.get(form["class"]) for form in forms or ()
        ]
        # A family that this release no longer has is left to the others.
        return [family for family in found if family is not None] or None

    def quantities(self, forms: list[Form]) -> list[Any]:
        given = () if self.quantity is None else as_quantities(self.quantity)
        own = iter(
            self._own("quantity", forms, [q for q in given if own_names(quantity_forms([q]))])
        )
        found = [next(own) if "own" in f else _QUANTITIES[f["class"]](**f["fields"]) for f in forms]
        if others := [quantity for quantity in given if quantity not in found]:
            saved = ", ".join(quantity.name for quantity in found) or "of an integral"
            raise self.differs("quantity", saved, f"{others[0].name}; ask result.estimate for it")
        return found

    def _own(self, key: str, forms: list[Form] | None, given: list[Any]) -> list[Any]:
        saved, names = own_names(forms), list(map(_name, given))
        if saved != names:
            raise self.differs(
                key, *(", ".join(n) or "of the library alone" for n in (saved, names))
            )
        return given
