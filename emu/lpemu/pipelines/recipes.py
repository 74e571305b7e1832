"""Recipes by name, and from TOML files.

Each kind of problem has a module `lpemu.pipelines.<kind>.library` with its record type `RECIPE_TYPE` and
its named `RECIPES`. It may also have `recipe_from_text(text)`, for descriptions such as kernel names.
"""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeAlias

from lpemu.base.checks import unknown
from lpemu.base.kinds import KINDS, kind_of, module_for
from lpemu.base.records import from_plain, to_plain
from lpemu.pipelines.recipe import Recipe
from lpemu.targets.catalogue import TARGETS, get_target

RecipeLike: TypeAlias = Recipe | str | os.PathLike[str]

_LARGEST_FILE = 1 << 20


def _library(kind: str) -> Any:
    return module_for("pipelines", f"{kind}.library")


def named_recipes() -> dict[str, Recipe]:
    return {name: recipe for kind in KINDS for name, recipe in _library(kind).RECIPES.items()}


def get_recipe(recipe: RecipeLike) -> Recipe:
    """A recipe from its name, the path of a `.toml` file, or a record."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise TypeError(
            f"recipe must be a name, a .toml path or a recipe record, not {type(recipe).__name__}"
        )
    text = os.fspath(recipe)
    if text.lower().endswith(".toml"):
        return read_recipe(Path(text))
    return _described("recipe", text, "or the path of a .toml file")


def _described(what: str, text: object, *other_choices: str) -> Recipe:
    for library in map(_library, KINDS) if isinstance(text, str) else ():
        found: Recipe | None = library.RECIPES.get(text)
        if found is None and hasattr(library, "recipe_from_text"):
            found = library.recipe_from_text(text)
        if found is not None:
            return found
    raise unknown(what, text, [*named_recipes(), "for a GEMM a target or a CK kernel's name", *other_choices])


def recipe_for(problem: Any, recipe: RecipeLike) -> Recipe:
    """The recipe, resolved for this problem."""
    kind, found = kind_of(problem), get_recipe(recipe)
    if found.family != kind:
        raise ValueError(
            f"recipe {found} computes {found.family}; for {kind} use {', '.join(_library(kind).RECIPES)}"
        )
    return found.resolved(problem)


def recipe_from_plain(plain: dict[str, Any]) -> Recipe:
    """The inverse of `to_plain`."""
    if plain.get("family") not in KINDS:
        raise unknown("recipe family", plain.get("family"), KINDS)
    recipe: Recipe = from_plain(_library(plain["family"]).RECIPE_TYPE, plain, "recipe")
    return recipe


def read_recipe(path: Path) -> Recipe:
    """Read `base = "a recipe's name"`, or `family` and `target`, followed by any of the record's fields.

    The file's own cases come before those of its base.
    """
    try:
        if path.stat().st_size > _LARGEST_FILE or not path.is_file():
            raise ValueError(f"it must be a regular file of at most {_LARGEST_FILE} bytes")
        fields: dict[str, Any] = {
            "name": path.stem,
            "evidence": "assumed",
            "confirmed": "",
            "description": "",
        }
        fields |= tomllib.loads(path.read_text(encoding="utf-8-sig"))
        plain: dict[str, Any] = {}
        if "base" in fields:
            base = _described("base recipe", fields.pop("base"))
            plain = to_plain(base) | {"cases": to_plain([case.without(fields) for case in base.cases])}
            if isinstance(own_cases := fields.get("cases"), list):
                fields["cases"] = own_cases + plain["cases"]
        elif "family" not in fields:
            raise ValueError(f'it needs base = "a recipe\'s name", or family = one of {", ".join(KINDS)}')
        target = fields.get("target")
        if isinstance(target, str):
            beside = path.parent / target
            fields["target"] = to_plain(
                get_target(beside if target not in TARGETS and beside.exists() else target)
            )
        return recipe_from_plain(plain | fields)
    except UnicodeDecodeError:
        raise ValueError(f"recipe file {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"recipe file {path}: {error}") from None
