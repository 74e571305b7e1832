"""Recipes by name, and from TOML files.

Each kind of problem has a module `lpemu.pipelines.<kind>.library` with its record type `RECIPE_TYPE` and
its named `RECIPES`. It may also have `recipe_from_text(text)`, for descriptions such as kernel names,
and `remade_for(target, recipe, problem)`, for recipes whose choices follow from their target.
"""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeAlias

from lpemu.base.checks import unknown
from lpemu.base.kinds import KINDS, kind_of, module_for
from lpemu.base.records import from_plain, to_plain
from lpemu.pipelines.recipe import Recipe
from lpemu.targets.catalogue import TARGETS, TargetLike, get_target
from lpemu.targets.record import Target

RecipeLike: TypeAlias = Recipe | Target | str | os.PathLike[str]

_LARGEST_FILE = 1 << 20


def _library(kind: str) -> Any:
    return module_for("pipelines", f"{kind}.library")


def named_recipes() -> dict[str, Recipe]:
    return {name: recipe for kind in KINDS for name, recipe in _library(kind).RECIPES.items()}


def get_recipe(recipe: RecipeLike) -> Recipe:
    """A recipe from its name, the path of a `.toml` or `.cbtable` file, or a record.

    A target, as a name, a file or a record, is the GEMM that runs one chain of its instructions.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Target):
        chain: Recipe = _library("gemm").one_chain(recipe)
        return chain
    if not isinstance(recipe, str | os.PathLike):
        raise TypeError(
            f"recipe must be a name, a .toml path, a recipe record or a Target, not {type(recipe).__name__}"
        )
    text = os.fspath(recipe)
    if text.lower().endswith(".toml"):
        return read_recipe(Path(text))
    if text.lower().endswith(".cbtable"):
        table: Recipe = module_for("pipelines", "rope.cbtable").read_cbtable(text)
        return table
    return _described("recipe", text, "or the path of a .toml file")


def on_target(recipe: RecipeLike, target: TargetLike | None, problem: Any = None) -> Recipe:
    """The recipe on another GPU than its own. Give `problem` if the recipe may have been resolved for one."""
    found = get_recipe(recipe)
    if target is None or (other := get_target(target)) == found.target:
        return found
    remake = getattr(_library(found.family), "remade_for", None)
    resolved_for = problem if getattr(problem, "kind", None) == found.family else None
    remade: Recipe | None = remake and remake(other, found, resolved_for)
    return remade or found.replace(target=other)


def _described(what: str, text: object, *other_choices: str) -> Recipe:
    for library in map(_library, KINDS) if isinstance(text, str) else ():
        found: Recipe | None = library.RECIPES.get(text)
        if found is None and hasattr(library, "recipe_from_text"):
            # A name comes before a file that happens to have it.
            found = named_recipes().get(str(text)) or library.recipe_from_text(text)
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


def _beside(recipe_file: Path, name: Any) -> Any:
    """A target file is looked for beside the recipe first."""
    is_file = isinstance(name, str) and name not in TARGETS and os.path.isfile(recipe_file.parent / name)
    return str(recipe_file.absolute().parent / name) if is_file else name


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
            base = _described("base recipe", _beside(path, fields.pop("base")))
            plain = to_plain(base) | {"cases": to_plain([case.without(fields) for case in base.cases])}
            if isinstance(own_cases := fields.get("cases"), list):
                fields["cases"] = own_cases + plain["cases"]
        elif "family" not in fields:
            raise ValueError(f'it needs base = "a recipe\'s name", or family = one of {", ".join(KINDS)}')
        target = fields.get("target")
        if isinstance(target, str):
            fields["target"] = to_plain(get_target(_beside(path, target)))
        return recipe_from_plain(plain | fields)
    except UnicodeDecodeError:
        raise ValueError(f"recipe file {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"recipe file {path}: {error}") from None
