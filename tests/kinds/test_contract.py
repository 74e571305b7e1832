"""What every kind of problem must do. A new kind is held to it with no change here."""

import dataclasses

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.core.outputs import same_bits
from lpemu.core.registry import KINDS, get_kind, kind_of
from lpemu.files.safetensors_file import serialize
from lpemu.testing.report import Outcome
from lpemu.testing.search import search


# An op has no strategy and no faults of its own, and its file holds no code. tests/kinds/op covers those.
@pytest.fixture(scope="module", params=[name for name in KINDS if not get_kind(name).without_code])
def kind(request):
    return get_kind(request.param)


@pytest.fixture(scope="module")
def cases(kind):
    """Problems from the kind's own strategy, each with a recipe if the kind has any, and its right result."""
    problems = []
    search(
        "",
        lambda problem: problems.append(problem) or Outcome(problem, "exact"),
        kind.limits().problems(),
        12,
    )
    recipes = [kind.emulation and kind.emulation.stand_in()(problem) for problem in problems]
    return [(x, recipe, lp.emulate(x, recipe)) for x, recipe in zip(problems, recipes, strict=True)]


def test_the_outputs_are_as_the_problem_says(kind, cases):
    for problem, _, result in cases:
        assert kind_of(problem) is kind and "\n" not in problem.describe()
        shapes = {name: output.shape for name, output in problem.outputs.items()}
        for answer in (result, lp.truth(problem)):
            assert {name: x.shape for name, x in answer.outputs.items()} == shapes


def test_the_right_outputs_pass_in_every_form(cases):
    statuses = set()
    for problem, recipe, result in cases:
        forms = result, result.outputs, tuple(result.outputs.values())
        (status,) = {lp.check(dataclasses.replace(problem), given, recipe).status for given in forms}
        statuses.add(status)
    assert "pass" in statuses and "fail" not in statuses


def test_zeros_fail_wherever_the_case_is_not_blind(cases):
    for problem, recipe, result in cases:
        zeros = {name: np.zeros_like(x) for name, x in result.outputs.items()}
        assert not lp.check(problem, zeros, recipe).ok


def test_a_golden_file_holds_everything(cases, tmp_path):
    for problem, recipe, result in cases:
        saved = lp.save(tmp_path / "case.safetensors", problem, recipe)
        golden = lp.load(tmp_path / "case.safetensors")
        assert golden.digest() == saved.digest() and golden.problem.describe() == problem.describe()
        assert same_bits(lp.emulate(golden.problem, golden.recipe), result)
        assert set(problem.outputs) <= set(lp.export(golden, tmp_path / "export")["tensors"])


def test_the_commands_take_its_golden_file(cases, tmp_path):
    problem, recipe, result = next(case for case in cases if lp.check(case[0], case[2], case[1]).ok)
    case, output = str(tmp_path / "case.safetensors"), tmp_path / "output.safetensors"
    lp.save(case, problem, recipe)
    header, arrays = serialize(result.outputs, {})
    output.write_bytes(b"".join([header, *(x.data for x in arrays)]))
    for command in (["show", case], ["verify", case], ["check", case, output], ["explain", case, output]):
        assert main(list(map(str, command))) == 0


def test_a_fault_that_is_caught_is_named(kind, cases):
    problem, recipe, caught = next(
        (x, recipe, caught)
        for x, recipe, _ in reversed(cases)
        if (caught := [row.fault for row in lp.coverage(x, recipe) if row.outcome == "caught"])
    )
    explanation = lp.explain(problem, lp.inject(problem, recipe, caught[0]), recipe)
    assert caught[0] in (explanation[0].name, *explanation[0].ties)


def test_unknown_and_missing_outputs_are_refused(cases):
    problem, recipe, result = cases[0]
    with pytest.raises(ValueError, match="unknown output 'stray'"):
        lp.check(problem, result.outputs | {"stray": result.out}, recipe)
    with pytest.raises(TypeError, match=f"the output {result.name} is missing"):
        lp.check(problem, {}, recipe)


def test_its_command_writes_a_case_that_can_fail(kind, tmp_path):
    status = main(["golden", kind.name, "-o", str(tmp_path / "case.safetensors")])
    assert status == (0 if kind.command else 2)
    if kind.command:
        golden = lp.load(tmp_path / "case.safetensors")
        assert lp.check(golden.problem, golden.expected, golden.recipe).ok
