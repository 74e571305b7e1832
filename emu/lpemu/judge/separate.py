"""The verdict on a kind whose outputs are judged one by one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lpemu.core.kind import Separate
from lpemu.core.outputs import output_array
from lpemu.core.problem import Problem
from lpemu.core.verdict import Verdict
from lpemu.formats.arrays import format_of
from lpemu.formats.devices import device_of
from lpemu.judge.statistical import Judge, Subject


def judges_for(problem: Problem, judging: Separate[Any], outputs: Mapping[str, Any]) -> dict[str, Judge]:
    device, judges = device_of(next(iter(outputs.values()))), {}
    for name, (grid, errors) in judging.predictions(problem, device).items():
        output = problem.outputs[name]
        if output.may_be_narrower and (given := output_array(outputs[name], name)).itemsize == 2:
            output = output._replace(number_format=format_of(given, name))
        judges[name] = Judge(problem, None, device, Subject(name, output, grid, errors))
    return judges


def worst(verdicts: Mapping[str, Verdict]) -> str:
    """The name of the output that decides."""
    return max(
        verdicts, key=lambda x: (("pass", "blind", "fail").index(verdicts[x].status), verdicts[x].margin)
    )


def joined(verdicts: Mapping[str, Verdict]) -> Verdict:
    """The figures are those of the output that decides. Of an output that passes, only its closest test is shown."""
    name = worst(verdicts)
    findings = [
        dataclasses.replace(finding, name=f"{output} {finding.name}")
        for output, verdict in verdicts.items()
        for finding in [x for x in verdict.findings if not x.ok]
        or [max(verdict.findings, key=lambda x: x.used)]
    ]
    return dataclasses.replace(
        verdicts[name],
        against=f"{verdicts[name].against}; the figures are those of {name}",
        findings=tuple(findings),
        reason=verdicts[name].reason and f"in {name}, {verdicts[name].reason}",
        elements=sum(verdict.elements for verdict in verdicts.values()),
        differing=sum(verdict.differing for verdict in verdicts.values()),
        shortcuts=tuple(dict.fromkeys(x for verdict in verdicts.values() for x in verdict.shortcuts)),
    )
