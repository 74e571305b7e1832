"""The last step of `lpemu golden`, for every kind of problem."""

from pathlib import Path
from typing import Any

import numpy as np

from lpemu.base import progress
from lpemu.cli.options import say
from lpemu.files.golden import Golden, save
from lpemu.formats.convert import to_float32
from lpemu.pipelines.recipes import RecipeLike
from lpemu.verdict.verdict import EVIDENCE_NOTES


def summary(golden: Golden) -> list[str]:
    return [
        f"  problem   {golden.problem.kind}: {golden.problem.describe()}",
        *([f"  inputs    {golden.origin}"] if golden.origin else []),
        f"  recipe    {golden.recipe} on {golden.recipe.target}",
        f"  evidence  {EVIDENCE_NOTES.get(golden.evidence, golden.evidence)}",
    ]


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
