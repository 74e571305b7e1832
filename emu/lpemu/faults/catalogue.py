"""All faults by name: those that ship, and users' own."""

import dataclasses
import functools
import importlib
import re
from typing import Any

from lpemu.base.checks import look_up, unknown
from lpemu.base.kinds import KINDS, kind_of
from lpemu.faults.fault import Fault, Forms
from lpemu.faults.output import scaled
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.emulate import emulate
from lpemu.pipelines.recipes import RecipeLike, recipe_for
from lpemu.problems.result import Result
from lpemu.verdict.outputs import same_bits

# Each has a tuple FAULTS. Named mechanisms come before the faults of a whole output.
_MODULES = ("attention", "gemm", "rope", "tensix", "strides", "output")
_registered: dict[str, Fault] = {}


@functools.cache
def _shipped() -> tuple[Fault, ...]:
    return tuple(
        fault for module in _MODULES for fault in importlib.import_module(f"lpemu.faults.{module}").FAULTS
    )


def all_faults() -> tuple[Fault, ...]:
    return (*_registered.values(), *_shipped())


def faults_for(kind: str) -> dict[str, Fault]:
    return {fault.name: fault for fault in all_faults() if kind in fault.kinds}


def _guarded(fault: Fault, problem: Any, recipe: Any, correct: Result) -> Forms:
    """A slip in a user's fault is bad input, and must not look like a verdict."""
    try:
        for form, result in fault.forms(problem, recipe, correct):
            if not isinstance(result, Result) or result.out.shape != correct.out.shape:
                raise TypeError(f"it must give a Result whose output has the shape {correct.out.shape}")
            yield form, result
    except Exception as error:
        raise ValueError(f"the fault {fault.name} failed: {type(error).__name__}: {error}") from error


def register_fault(fault: Fault) -> Fault:
    """Add a fault for `inject`, `explain` and `coverage` in this process. It replaces an earlier one of yours."""
    if not isinstance(fault, Fault) or not callable(fault.replay):
        raise TypeError(f"register_fault takes Fault(name, description, replay), not {fault!r}")
    if not re.fullmatch(r"[\w-]+", fault.name) or fault.name in {shipped.name for shipped in _shipped()}:
        raise ValueError(
            f"the name {fault.name!r} must be letters, digits and hyphens, and not a shipped fault's"
        )
    for kind in set(fault.kinds) - set(KINDS):
        raise unknown("kind of problem", kind, KINDS)
    _registered[fault.name] = dataclasses.replace(fault, replay=functools.partial(_guarded, fault))
    return fault


@ieee_mode
def inject(
    problem: Any, recipe: RecipeLike, fault: str, form: str | None = None, *, gain: float | None = None
) -> Result:
    """What a kernel with this fault gives: in the named form, or else the first that changes a bit.

    `gain` sets the factor of the fault "gain". A fault that cannot occur in this problem is an error.
    """
    chosen, resolved = look_up("fault", fault, faults_for(kind_of(problem))), recipe_for(problem, recipe)
    correct = emulate(problem, resolved)
    if gain is not None:
        if fault != "gain":
            raise ValueError(f"gain={gain} belongs to the fault 'gain', not to {fault!r}")
        return scaled(problem, resolved, correct, gain)
    seen = {}
    for label, result in chosen.forms(problem, resolved, correct):
        if label == form or (form is None and not same_bits(result, correct)):
            return result
        seen[label] = result
    if not seen:
        raise ValueError(
            f"the fault {fault} cannot occur in this problem; it needs {chosen.needs or 'another'}"
        )
    if form is not None:
        raise unknown(f"form of {fault}", form, seen)
    return next(iter(seen.values()))
