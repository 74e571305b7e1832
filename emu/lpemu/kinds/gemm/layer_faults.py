"""Faults in what a layer adds to a product: groups, zero points and the epilogue."""

import dataclasses
from typing import Any

import numpy as np

from lpemu.core.fault import Forms, fault
from lpemu.core.result import Result
from lpemu.kinds.gemm.emulate import emulate
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import ResolvedGemm


def _each(problem: Gemm, recipe: ResolvedGemm, changes: dict[str, dict[str, Any]]) -> Forms:
    return ((how, emulate(dataclasses.replace(problem, **fields), recipe)) for how, fields in changes.items())


@fault("wrong-expert", "Rows are multiplied by another group's matrix", "several groups, one of them empty")
def _wrong_expert(problem: Gemm, recipe: ResolvedGemm, correct: Result) -> Forms:
    sizes = np.array(problem.group_sizes or [problem.m])
    ends = np.cumsum(sizes)
    wrong = {
        "each group takes the next one's first row": np.minimum(ends + 1, ends[-1]),
        "each group's last row goes to the next": np.append(np.maximum(ends[:-1] - 1, 0), ends[-1]),
        "empty groups are not counted": np.cumsum(sizes[np.argsort(sizes == 0, kind="stable")]),
    }
    changes = {how: {"group_sizes": np.diff(x, prepend=0)} for how, x in wrong.items() if (x != ends).any()}
    return _each(problem, recipe, changes if problem.group_sizes else {})


@fault("zero-point", "An integer operand's zero point is wrong", "zero points")
def _zero_point(problem: Gemm, recipe: ResolvedGemm, correct: Result) -> Forms:
    changes = {}
    for name in "ab":
        if (points := getattr(problem, field := f"{name}_zero_point")) is not None:
            limits = np.iinfo(getattr(problem, name).dtype)
            for how, wrong in (
                ("ignored", 0 * points),
                ("one too small", points - 1),
                ("one too large", points + 1),
            ):
                changes[f"{name.upper()}'s, {how}"] = {field: np.clip(wrong, limits.min, limits.max)}
    return _each(problem, recipe, changes)


@fault("epilogue", "alpha, beta or the bias is applied wrongly", "a bias, a c, or an alpha other than 1")
def _epilogue(problem: Gemm, recipe: ResolvedGemm, correct: Result) -> Forms:
    changes: dict[str, dict[str, Any]] = {"alpha is ignored": {"alpha": 1}} if problem.alpha != 1 else {}
    if problem.c is not None:
        changes |= {"c is ignored": {"c": None}, "beta is ignored": {"beta": 1}}
    if (bias := problem.bias) is not None:
        changes |= {"the bias is ignored": {"bias": None}, "the bias is added twice": {"bias": 2 * bias}}
        changes |= {"alpha multiplies the bias too": {"bias": problem.alpha * bias}}
        changes |= {"every matrix takes the first one's bias": {"bias": bias[:1]}} if bias.ndim > 1 else {}
    return _each(problem, recipe, changes)


LAYER_FAULTS = (_wrong_expert, _zero_point, _epilogue)
