"""What the recipes of all problems share: a target, evidence, and choices that depend on the problem."""

import dataclasses
import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from lpemu.base.checks import unknown
from lpemu.base.records import check_fields, field_types
from lpemu.core.registry import get_kind
from lpemu.targets.catalogue import get_target
from lpemu.targets.record import Evidence, Target

# The fields that say what a recipe is, and have no say in its bits.
CLAIMS = ("name", "description", "evidence", "confirmed")


def claims(given: Container[str]) -> dict[str, Any]:
    """The evidence of a recipe that was made from another by giving these fields."""
    return {"evidence": "assumed", "confirmed": "as its author states" if "evidence" in given else ""}


@dataclass(frozen=True)
class Case:
    """Values for a recipe's unset fields, which hold for problems that meet every condition.

    A condition names one of the recipe's facts and gives its value or a list of values; `min_` or
    `max_` before the name makes it an inclusive bound.
    """

    when: dict[str, Any]
    then: dict[str, Any]

    def __hash__(self) -> int:
        return hash((tuple(sorted(self.when)), tuple(sorted(self.then))))

    def without(self, fields: Container[str]) -> "Case":
        """The case with no say in these fields, so that a value given for one stands even if it is the default."""
        return Case(self.when, {name: value for name, value in self.then.items() if name not in fields})

    def holds(self, facts: dict[str, Any]) -> bool:
        return all(_meets(facts, condition, wanted) for condition, wanted in self.when.items())


def _meets(facts: dict[str, Any], condition: str, wanted: Any) -> bool:
    if condition in facts:
        return bool(
            facts[condition] in wanted if isinstance(wanted, list | tuple) else facts[condition] == wanted
        )
    bound, _, name = condition.partition("_")
    if bound not in ("min", "max") or not isinstance(facts.get(name), int):
        raise unknown("condition in a recipe's case", condition, facts)
    if not isinstance(wanted, int):
        raise ValueError(f"the condition {condition} must be a whole number, not {wanted!r}")
    return bool(facts[name] >= wanted if bound == "min" else facts[name] <= wanted)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a kernel computes. A field left at its default is filled by the first of `cases` that sets it."""

    # The kind of problem that it computes.
    family: ClassVar[str]
    # The record that users fill, and its subclass for one problem, in which no choice is left open.
    open_type: ClassVar[type["Recipe"]]
    resolved_type: ClassVar[type["Recipe"]]

    name: str = "custom"
    target: Target
    description: str = ""
    # What backs the claim that a real kernel follows this recipe, and for which problems it was confirmed.
    evidence: Evidence | None = None
    confirmed: str = ""
    cases: tuple[Case, ...] = ()

    def __init_subclass__(cls, resolved: bool = False) -> None:
        if resolved:
            cls.open_type.resolved_type = cls
        else:
            cls.open_type = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", get_target(self.target))
        check_fields(self, "recipe")
        for case in self.cases:
            self._check_names(case.then)
            if case.then.keys() & {"target", "cases"}:
                raise ValueError("a recipe's case cannot set its target or its cases")

    def __str__(self) -> str:
        return self.name

    def facts(self, problem: Any) -> dict[str, Any]:
        """What the cases may ask about a problem."""
        return {}

    def defaults(self) -> dict[str, Any]:
        """Values for the fields that neither the recipe nor a case sets."""
        return {"evidence": "assumed"}

    def replace(self, **changes: Any) -> Self:
        """A changed recipe. It is `assumed`, unless it is given other evidence or computes as a confirmed one does."""
        self._check_names(changes)
        name = self.name if self.name.endswith(" (changed)") else f"{self.name} (changed)"
        cases = tuple(case.without(changes) for case in self.cases)
        # A resolved recipe that is given an open choice is resolved no longer.
        record: Any = self.open_type if any(x is None for x in changes.values()) else type(self)
        changed: Self = record(**self._fields() | {"name": name, "cases": cases} | claims(changes) | changes)
        return changed

    def resolved(self, problem: Any) -> "Recipe":
        """The recipe for this one problem, with every choice made, no cases left, and the evidence for its fields."""
        chosen = self._chosen(problem)
        if chosen.evidence == "assumed" and chosen.confirmed:
            return chosen
        emulation = get_kind(self.family).emulated("a recipe is given")
        if emulation.recipes.get(self.name) is self:
            return chosen
        vouchers = [*emulation.recipes.values(), *emulation.vouchers(chosen)]
        is_borrowed = chosen.evidence != "assumed" and any(map(chosen._has_words_of, vouchers))
        if chosen.evidence != "assumed" and not is_borrowed:
            # Its author vouches for it.
            return chosen
        for voucher in (x._chosen(problem) for x in vouchers if x.target == self.target):
            if voucher.evidence != "assumed" and voucher._arithmetic == chosen._arithmetic:
                if is_borrowed:
                    return chosen
                return dataclasses.replace(chosen, evidence=voucher.evidence, confirmed=voucher.confirmed)
        return dataclasses.replace(chosen, evidence="assumed", confirmed="") if is_borrowed else chosen

    def _has_words_of(self, other: "Recipe") -> bool:
        return self.confirmed == other.confirmed and bool(
            self.confirmed or self.description == other.description
        )

    @functools.cached_property
    def _arithmetic(self) -> dict[str, Any]:
        return {name: value for name, value in self._fields().items() if name not in CLAIMS}

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in field_types(type(self))}

    def _chosen(self, problem: Any) -> "Recipe":
        facts = self.facts(problem) if self.cases else {}
        holding = tuple(case.holds(facts) for case in self.cases)
        if holding not in self._resolutions:
            chosen = self.defaults()
            for case, holds in reversed(list(zip(self.cases, holding, strict=True))):
                chosen |= case.then if holds else {}
            unset = {
                name: x for name, x in chosen.items() if getattr(self, name) == getattr(type(self), name)
            }
            unset["cases"] = ()
            self._resolutions[holding] = self.resolved_type(**self._fields() | unset)
        resolved: Recipe = self._resolutions[holding]
        return resolved

    @functools.cached_property
    def _resolutions(self) -> dict[tuple[bool, ...], Any]:
        return {}

    def _check_names(self, values: dict[str, Any]) -> None:
        for name in values.keys() - field_types(type(self)):
            raise unknown("recipe field", name, field_types(type(self)))
