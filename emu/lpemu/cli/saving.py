"""The last step of `lpemu golden`, for every kind of problem."""

from pathlib import Path
from typing import Any

import numpy as np

from lpemu.base import progress
from lpemu.cli.options import say
from lpemu.files.golden import Golden, save
from lpemu.formats.convert import to_float32
from lpemu.pipelines.gemm.recipe import GemmRecipe
from lpemu.pipelines.gemm.run import unit_for
from lpemu.pipelines.recipes import RecipeLike
from lpemu.targets.exp2 import exp2_of
from lpemu.targets.record import Evidence, weakest
from lpemu.verdict.verdict import EVIDENCE_NOTES

_UNIT_NOTES = {
    "measured": "measured on silicon",
    "simulator": "fitted to a simulator",
    "published": "modelled as others published it",
}


def summary(golden: Golden) -> list[str]:
    return [
        f"  problem   {golden.problem.kind}: {golden.problem.describe()}",
        *([f"  inputs    {golden.origin}"] if golden.origin else []),
        f"  recipe    {golden.recipe} on {golden.recipe.target}",
        f"  evidence  {_evidence(golden)}",
    ]


def _evidence(golden: Golden) -> str:
    if golden.evidence == "assumed" and (of_units := _evidence_of_units(golden)) != "assumed":
        return f"assumed: the matrix unit is {_UNIT_NOTES[of_units]}, but {_unconfirmed(golden)}"
    return EVIDENCE_NOTES.get(golden.evidence, golden.evidence)


def _unconfirmed(golden: Golden) -> str:
    if golden.problem.kind == "attention" and exp2_of(golden.recipe.target).evidence == "assumed":
        return "its exp2 is not known"
    return "nothing confirms that a kernel follows this recipe"


def _evidence_of_units(golden: Golden) -> Evidence:
    """What backs the matrix instructions that the case runs on."""
    problem, recipe = golden.problem, golden.recipe
    if isinstance(recipe, GemmRecipe):
        return unit_for(problem, recipe)[0].evidence
    if problem.kind != "attention":
        return "assumed"
    formats = {format.name for format in problem.formats}
    usable = [unit.evidence for unit in recipe.target.units if formats & set(unit.formats)]
    return weakest(usable or ["assumed"])


def save_and_report(path: Path, problem: Any, recipe: RecipeLike, origin: str = "") -> None:
    golden = save(path, problem, recipe, origin=origin)
    say(f"wrote {path} ({path.stat().st_size:,} bytes)", *summary(golden))
    values = to_float32(golden.out)
    if broken := values.size - np.count_nonzero(np.isfinite(values)):
        progress.note(f"{broken:,} of the {values.size:,} expected outputs are Inf or NaN")
    elif not values.any():
        progress.note(
            "every expected output is zero, so this case is blind; change its inputs, scales or mask"
        )
