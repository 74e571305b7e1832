"""`lpemu explain`"""

from pathlib import Path
from typing import Annotated

import typer

from lpemu.cli import options as shared
from lpemu.cli.options import as_json, further_outputs, run_fault_files, say, write_file
from lpemu.cli.terminal import EXIT_CODES, printable
from lpemu.files.golden import Golden, load
from lpemu.files.stored import check_destination
from lpemu.files.submission import CheckOptions, Submission, read_submission
from lpemu.judge.faults.explain import explain as explain_output
from lpemu.judge.faults.explanation import Explanation

app = typer.Typer()


@app.command()
def explain(
    golden: shared.GoldenFile,
    output: Annotated[Path, typer.Argument(help="The kernel's output.")],
    lse: shared.Lse = None,
    further: shared.With = None,
    no_recipe: shared.NoRecipe = False,
    allow: shared.Allow = None,
    json: shared.Json = False,
    report: shared.Report = None,
    faults: shared.Faults = None,
    tensor: shared.Tensor = None,
    format: shared.FileFormat = None,
    pitch: shared.Pitch = None,
    big_endian: shared.BigEndian = False,
) -> int:
    """Name the fault that accounts for a wrong output. The exit code is the verdict's."""
    others = further_outputs(further, lse=lse)
    check_destination(report, golden, output, *others.values(), *faults or ())
    options = CheckOptions(tensor, format, pitch, big_endian, use_recipe=not no_recipe, allow=allow or ())
    case = load(golden)
    given = read_submission(case, output, others, options)
    run_fault_files(faults)
    explanation = explained(case, given, options)
    if report is not None:
        write_report(report, explanation, golden, output)
    say(as_json(explanation.to_dict()) if json else explanation)
    return EXIT_CODES[explanation.verdict.status]


def explained(golden: Golden, given: Submission, options: CheckOptions) -> Explanation:
    explanation = explain_output(
        golden.problem, given.outputs, golden.recipe if options.use_recipe else None, allow=options.allow
    )
    explanation.verdict = given.qualified(explanation.verdict)
    explanation.notes += given.remarks(explanation.verdict)
    return explanation


def write_report(path: Path, explanation: Explanation, golden: Path, output: Path) -> None:
    write_file(path, explanation.to_html(printable(f"{output.name} against {golden.name}")).encode())
