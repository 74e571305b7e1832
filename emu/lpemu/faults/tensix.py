"""Settings of a Tensix core that are coarser than the recipe says."""

import dataclasses
from typing import Any

from lpemu.faults.fault import Forms, fault
from lpemu.pipelines.emulate import emulate
from lpemu.pipelines.rope.recipe import RopeRecipe
from lpemu.problems.result import Result
from lpemu.targets.rules import TensixPhases
from lpemu.targets.tenstorrent import FIDELITIES, describe_mode

_NEEDS = "the target wormhole or blackhole"


def _rule(recipe: Any) -> TensixPhases | None:
    rule = recipe.target.units[0].rule
    return (
        None
        if not isinstance(rule, TensixPhases)
        else recipe.rule
        if isinstance(recipe, RopeRecipe)
        else rule
    )


def _form(problem: Any, recipe: Any, rule: TensixPhases) -> tuple[str, Result]:
    if isinstance(recipe, RopeRecipe):
        changed = recipe.replace(fidelity=rule.fidelity, dst_bits=rule.dst_bits)
    else:
        units = (dataclasses.replace(recipe.target.units[0], rule=rule),)
        changed = recipe.replace(target=dataclasses.replace(recipe.target, units=units))
    return describe_mode(rule), emulate(problem, changed)


@fault(
    "lower-fidelity",
    "The multiplier runs fewer phases than the recipe says",
    f"{_NEEDS}, above LoFi",
    "rope",
    "gemm",
)
def _lower_fidelity(problem: Any, recipe: Any, correct: Result) -> Forms:
    if rule := _rule(recipe):
        for fidelity in FIDELITIES.values():
            if fidelity < rule.fidelity:
                yield _form(problem, recipe, dataclasses.replace(rule, fidelity=fidelity))


@fault(
    "dst-16-bit",
    "Dst holds bf16, as it does without dst_accum_mode",
    f"{_NEEDS}, with a 32-bit Dst",
    "rope",
    "gemm",
)
def _dst_16_bit(problem: Any, recipe: Any, correct: Result) -> Forms:
    if (rule := _rule(recipe)) and rule.dst_bits == 32:
        for fidelity in reversed(FIDELITIES.values()):
            # After the packer, RoPE at LoFi has the same bits with either Dst.
            if fidelity == rule.fidelity or 0 < fidelity < rule.fidelity:
                yield _form(problem, recipe, dataclasses.replace(rule, fidelity=fidelity, dst_bits=16))


FAULTS = (_lower_fidelity, _dst_16_bit)
