"""Splits an emulation's error by stage.

Each kind of problem has a module `budget_<kind>` whose `checkpoints(problem, recipe, result)` gives, stage
by stage, the output with everything up to that stage emulated and everything after it exact. A stage's
error is the step from one checkpoint to the next, so it is measured on the values that really reach it.
The module may also have `quantized(problem, recipe, scales)`, and `input_checkpoints` for several inputs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from lpemu.base.kinds import kind_of, module_for
from lpemu.formats.arrays import Array
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.emulate import emulate
from lpemu.pipelines.recipe import Recipe
from lpemu.pipelines.recipes import RecipeLike, get_recipe, on_target, recipe_for
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.record import Target
from lpemu.truth.answer import truth
from lpemu.verdict.budget_record import Budget, Budgets, Stage

Recipes: TypeAlias = RecipeLike | Sequence[RecipeLike] | Mapping[str, RecipeLike]
Targets: TypeAlias = Sequence[TargetLike] | None


@overload
def budget(
    problem: Any, recipe: RecipeLike, *, source: Any = None, quantize: str | None = None, targets: None = None
) -> Budget: ...
@overload
def budget(
    problem: Any, recipe: Recipes, *, source: Any = None, quantize: str | None = None, targets: Targets = None
) -> Budgets: ...
def budget(
    problem: Any, recipe: Recipes, *, source: Any = None, quantize: str | None = None, targets: Targets = None
) -> Budget | Budgets:
    """Where the error of `emulate(problem, recipe)` comes from. Outputs whose truth is not finite are left out.

    The inputs count as exact, unless `source` gives the same problem before they were quantized. Or the
    problem is itself the source, and `quantize` names the scales with which to bring it to each recipe's
    own fp8: "none", "pt", "ph", "bs" or "mx" for attention, and those of `quantize_gemm` for a GEMM.

    A list of recipes, or a dict of them by label, gives `Budgets`, side by side. So does `targets`, which
    runs each recipe on each of those GPUs.
    """
    kind = kind_of(problem)
    module = module_for("verdict", f"budget_{kind}")
    if source is not None and (kind_of(source), source.out_shape) != (kind, problem.out_shape):
        raise ValueError(f"source is {source!r}; it must be {problem!r} before its inputs were quantized")
    if quantize is not None:
        if source is not None or not hasattr(module, "quantized"):
            raise ValueError(f"quantize={quantize!r} takes attention or a GEMM, and no source besides")
        source = problem
    recipes = _labelled(recipe, targets, problem)
    reference = truth(problem if source is None else source).out
    budgets = {
        label: _budget(
            module,
            module.quantized(source, one, quantize) if quantize is not None else problem,
            one,
            source,
            reference,
        )
        for label, one in recipes.items()
    }
    several = targets is not None or isinstance(recipe, list | tuple | Mapping)
    return Budgets(budgets) if several else budgets.popitem()[1]


def _labelled(given: Any, targets: Targets, problem: Any) -> dict[str, Recipe]:
    if isinstance(given, Mapping):
        pairs = [(str(label), get_recipe(one)) for label, one in given.items()]
    else:
        pairs = [(one.name, one) for one in map(get_recipe, _listed(given))]
    if targets is not None:
        pairs = [
            (
                f"{label} on {target}" if len(pairs) > 1 else target.name,
                _moved(one, target, problem),
            )
            for label, one in pairs
            for target in map(get_target, _listed(targets))
        ]
    labels = [label for label, _ in pairs]
    return {
        label if labels.count(label) == 1 else f"{label} #{number}": one
        for number, (label, one) in enumerate(pairs, 1)
    }


def _moved(recipe: Recipe, target: Target, problem: Any) -> Recipe:
    moved = on_target(recipe, target, problem)
    is_changed = moved is not recipe and moved.name.endswith(" (changed)")
    return moved.replace(name=f"{recipe} on {target}") if is_changed else moved


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


@ieee_mode
def _budget(module: Any, problem: Any, recipe: Recipe, source: Any, reference: Array) -> Budget:
    recipe = recipe_for(problem, recipe)
    inputs: dict[str, Array] = {}
    result = emulate(problem, recipe)
    if source is not None:
        inputs = (
            module.input_checkpoints(problem, source)
            if hasattr(module, "input_checkpoints")
            else {"input quantization": truth(problem).out}
        )
    checkpoints = inputs | module.checkpoints(problem, recipe, result) | {"output rounding": result.out}
    total = _step(reference, result.out.astype(np.float64))
    judged = np.where(np.isfinite(reference), reference, 0)
    stages, before = [], reference
    for name, checkpoint in checkpoints.items():
        # Once an output is not finite, no later stage is blamed for it.
        after = np.where(np.isfinite(before), checkpoint.astype(np.float64), before)
        stages.append(_stage(name, _step(before, after), judged, total))
        before = after
    evidence = result.evidence or "assumed"
    return Budget(
        problem.describe(), recipe.name, evidence, tuple(stages), _stage("total", total, judged, total)
    )


def _step(before: Array, after: Array) -> Array:
    return np.where(np.isfinite(before), after - before, 0)


def _stage(name: str, error: Array, reference: Array, total: Array) -> Stage:
    if not np.isfinite(error).all():
        return Stage(name, math.inf, math.inf, math.nan, math.nan, error)
    if not error.any():
        return Stage(name, 0.0, 0.0, 0.0, 0.0, error)
    energy = np.sum(reference * reference)
    return Stage(
        name,
        rms=float(np.sqrt(np.sum(error * error) / energy)),
        largest=float(abs(error).max()),
        gain=float(np.sum(error * reference) / energy),
        share=float(np.sum(error * total) / np.sum(total * total)),
        error=error,
    )
