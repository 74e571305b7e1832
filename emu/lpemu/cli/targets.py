"""`lpemu targets`: list the targets, or show the arithmetic of some and what backs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from lpemu.cli.terminal import print_table, printable

if TYPE_CHECKING:
    from lpemu.targets.record import Target

app = typer.Typer()

_EVIDENCE = (
    "measured: reproduces outputs captured on silicon. simulator: reproduces the vendor's simulator.\n"
    "published: follows others' account of silicon. assumed: no data backs it."
)


def print_target(target: "Target") -> None:
    from lpemu.targets.describe import describe_arithmetic, describe_operands

    lines = [f"{target.name}: {target.description}"]
    for unit in target.units:
        lines += [
            f"  {describe_operands(unit)}",
            f"    {describe_arithmetic(unit)}",
            f"    {unit.evidence}: {unit.source}",
        ]
    if target.exp2:
        lines += [f"  exp2, model {target.exp2.model}", f"    {target.exp2.evidence}: {target.exp2.source}"]
    if (conversions := target.conversions).formats:
        lines += [
            f"  conversions to {' '.join(conversions.formats)}",
            f"    {conversions.evidence}: {conversions.source}",
        ]
    print(printable("\n".join(lines)))


def _summary(target: "Target") -> Sequence[str]:
    formats: dict[str, dict[str, None]] = {}
    for unit in target.units:
        plain = unit.scale_block is None and unit.accumulator == "fp32"
        formats.setdefault(unit.evidence, {}).update(dict.fromkeys(unit.formats if plain else ()))
    units = "; ".join(f"{evidence}: {' '.join(names)}" for evidence, names in formats.items() if names)
    blocks = sorted({unit.scale_block for unit in target.units if unit.scale_block})
    exp2 = target.exp2.evidence if target.exp2 else "-"
    return target.name, target.description, units, " ".join(map(str, blocks)) or "-", exp2


@app.command()
def targets(
    names: Annotated[
        list[str] | None, typer.Argument(help="Targets or target files to show in full.")
    ] = None,
) -> None:
    """List the GPUs, or show the formats, parameters and evidence of each unit of some."""
    from lpemu.targets.catalogue import TARGETS, get_target

    for target in [get_target(name) for name in names or ()]:
        print_target(target)
    if not names:
        print_table(
            ("target", "chip", "unscaled, to fp32", "scales per", "exp2"), map(_summary, TARGETS.values())
        )
        print("\n`lpemu targets NAME` shows every unit, with block scales and 16-bit accumulators.")
    print(_EVIDENCE)
