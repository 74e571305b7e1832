"""`lpemu recipes`"""

from typing import Annotated

import typer

from lpemu.cli.terminal import print_table, printable
from lpemu.core.recipe import Recipe
from lpemu.core.recipe_text import recipe_as_toml
from lpemu.core.recipes import get_recipe, named_recipes

app = typer.Typer()


@app.command()
def recipes(
    recipe: Annotated[
        str | None,
        typer.Argument(help="Print this recipe as TOML: a name, a CK kernel's name or a .toml file."),
    ] = None,
) -> None:
    """List the named recipes with their evidence, or print one as a file to start your own from."""
    if recipe is not None:
        print(printable(recipe_as_toml(get_recipe(recipe))), end="")
        return
    named = named_recipes().values()
    rows = [(one.name, one.family, one.target, _evidence(one), one.description) for one in named]
    print_table(("recipe", "for", "target", "evidence", "kernel"), rows)
    print("\nConfirmed:")
    print_table(("recipe", "where"), [(one.name, one.confirmed) for one in named])
    print(
        "\nA target's name is a GEMM recipe too (one chain of its instructions), and so is a CK kernel's name."
    )


def _evidence(recipe: Recipe) -> str:
    in_cases = [case.then["evidence"] for case in recipe.cases if "evidence" in case.then]
    return recipe.evidence or (f"{in_cases[0]} where confirmed" if in_cases else "assumed")
