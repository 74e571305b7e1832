"""`lpemu probe`: capture a GPU's arithmetic, and fit a target file to the capture."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lpemu.cli.terminal import EXIT_CODES, printable
from lpemu.files.stored import check_destination

if TYPE_CHECKING:
    from lpemu.probing.capture import Capture, Step
    from lpemu.targets.target_file import Finding

app = typer.Typer()


def _report(finding: "Finding") -> None:
    from lpemu.probing.fit import summary

    print(printable(f"{finding.subject}: {summary(finding)}\n  {finding.model}"), flush=True)


def _fit(capture: "Capture", capture_path: Path, output: Path) -> int:
    from lpemu.kernels.archs import ON_CPU
    from lpemu.probing.assemble import fit_capture
    from lpemu.targets.target_file import save_target

    device = capture.device
    print(printable(f"{device}, through {device.instructions}, built by {device.compiler}"), flush=True)
    content = fit_capture(capture, output.stem, _report)
    save_target(output, content)
    unfitted = [finding.subject for finding in content.findings if not finding.fits]
    print(printable(f"wrote {output}; give that path wherever a target's name goes"))
    if device.backend in ON_CPU:
        print("This was a rehearsal on the CPU. It says nothing about any GPU.")
    if unfitted:
        print(
            printable(
                f"No model fits {', '.join(unfitted)}: the file marks the best one as assumed. Keep {capture_path}."
            )
        )
    return EXIT_CODES["fail" if unfitted else "pass"]


def _take(taken: "Capture", steps: dict[str, "Step"], path: Path) -> tuple["Capture", list[str]]:
    """The capture, which is saved however this ends, and the subjects that it lacks."""
    from lpemu.kernels.errors import KernelError
    from lpemu.probing.capture import save_capture

    empty, failed = taken, []
    try:
        for subject, step in steps.items():
            try:
                taken = step(taken)
            except (KernelError, ValueError) as error:
                failed.append(subject)
                print(printable(f"{subject} is left out: {error}"), file=sys.stderr, flush=True)
    finally:
        if taken is not empty:
            save_capture(path, taken)
            print(printable(f"wrote {path}"), flush=True)
    if taken is empty:
        raise OSError("every probe kernel failed")
    return taken, failed


@app.command()
def probe(
    backend: Annotated[
        str | None,
        typer.Option(help="amd, cuda, or host or isa for a rehearsal on the CPU. Default: the GPU's."),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="gfx1250, gfx950, gfx942 or sm90. Default: the GPU's.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(help="sm90: wgmma or mma.sync. gfx1250: wmma or wmma-k64.")
    ] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Probe only this format. Repeatable.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The target file to write.")] = Path(
        "probed.json"
    ),
    capture: Annotated[
        Path | None, typer.Option(help="The capture to write. Default: beside the target file.")
    ] = None,
    capture_only: Annotated[
        bool, typer.Option("--capture-only", help="Leave the fitting to another machine.")
    ] = False,
    fit: Annotated[Path | None, typer.Option(help="Fit this capture. No GPU is needed.")] = None,
    fresh: Annotated[
        int, typer.Option(help="Fresh dot products on which each model is confirmed.")
    ] = 1_000_000,
    seed: int = 0,
    stepping: Annotated[
        str | None, typer.Option(help="The chip's stepping, if the driver does not tell it.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing capture.")] = False,
) -> int:
    """Measure a GPU's matrix unit, exp2 and fp8 conversions. Exits with 1 if no model fits one of them."""
    from lpemu.probing.capture import load_capture

    if fit is not None:
        if backend or arch or instructions or formats or capture or capture_only or stepping:
            raise ValueError("--fit reads a capture that is already made; it takes only --output")
        check_destination(output, fit)
        return _fit(load_capture(fit), fit, output)
    capture = capture or output.with_suffix(".capture.npz")
    check_destination(capture)
    check_destination(output)
    if capture.resolve() == output.resolve():
        raise ValueError(f"--capture and --output both name {output}; give them different paths")
    if capture.exists() and not force:
        raise ValueError(
            f"{capture} holds an earlier capture; fit it with --fit, name another, or pass --force"
        )

    from lpemu.kernels.probe import ProbeKernel
    from lpemu.kernels.runner import gpu_backend

    kernel = ProbeKernel(arch, backend or gpu_backend())
    taken, failed = _take(*kernel.plan(instructions, formats or [], fresh, seed, stepping), capture)
    code = 0 if capture_only else _fit(taken, capture, output)
    if failed:
        raise OSError(f"the capture lacks {'; '.join(failed)}; the rest of it is good")
    return code
