"""Recipes by name, and from files."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from lpemu.base.checks import look_up, unknown
from lpemu.base.records import from_plain, to_plain
from lpemu.core.kind import Emulation
from lpemu.core.problem import Problem
from lpemu.core.recipe import Recipe, claims
from lpemu.core.registry import every_kind, get_kind, kind_of
from lpemu.targets.catalogue import TARGETS, TargetLike, get_target
from lpemu.targets.record import Target

RecipeLike: TypeAlias = Recipe | Target | str | os.PathLike[str]

_LARGEST_FILE = 1 << 20


def _emulations() -> Iterator[Emulation[Any, Any]]:
    return (kind.emulation for kind in every_kind() if kind.emulation)


def named_recipes() -> dict[str, Recipe]:
    return {name: recipe for emulation in _emulations() for name, recipe in emulation.recipes.items()}


def get_recipe(recipe: RecipeLike) -> Recipe:
    """A recipe from its name, the path of a `.toml` or `.cbtable` file, or a record.

    A target, as a name, a file or a record, is the GEMM that runs one chain of its instructions.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike | Target):
        raise TypeError(
            f"recipe must be a name, a .toml path, a recipe record or a Target, not {type(recipe).__name__}"
        )
    description = recipe if isinstance(recipe, Target) else os.fspath(recipe)
    if isinstance(description, str) and description.lower().endswith(".toml"):
        return read_recipe(Path(description))
    return _described("recipe", description, "or the path of a .toml file")


def on_target(recipe: RecipeLike, target: TargetLike | None, problem: Problem | None = None) -> Recipe:
    """The recipe on another GPU than its own. Give `problem` if the recipe may have been resolved for one."""
    found = get_recipe(recipe)
    if target is None or (other := get_target(target)) == found.target:
        return found
    resolved_for = problem if problem and problem.kind == found.family else None
    remade = get_kind(found.family).emulated("a target is given").remade_for(other, found, resolved_for)
    return remade or found.replace(target=other)


def _described(what: str, description: object, *other_choices: str) -> Recipe:
    """A name comes before a file that happens to have it."""
    for emulation in _emulations() if isinstance(description, str) else ():
        if found := emulation.recipes.get(text := str(description)):
            return found
        if read := emulation.readers.get(Path(text).suffix.lower()):
            return read(text)
    for emulation in _emulations():
        if isinstance(description, str | Target) and (found := emulation.described(description)):
            return found
    choices = [*named_recipes(), "for a GEMM a target or a CK kernel's name", *other_choices]
    raise unknown(what, description, choices)


def recipe_for(problem: Problem, recipe: RecipeLike) -> Recipe:
    """The recipe, resolved for this problem."""
    emulation, found = kind_of(problem).emulated("a recipe is given"), get_recipe(recipe)
    if found.family != problem.kind:
        raise ValueError(
            f"recipe {found} computes {found.family}; for {problem.kind} use {', '.join(emulation.recipes)}"
        )
    return found.resolved(problem)


def _families() -> dict[str, type[Recipe]]:
    return {x.resolved_type.family: x.resolved_type.open_type for x in _emulations()}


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
            "description": "",
        }
        fields |= tomllib.loads(path.read_text(encoding="utf-8-sig"))
        fields = claims(fields) | fields
        plain: dict[str, Any] = {}
        if "base" in fields:
            base = _described("base recipe", _beside(path, fields.pop("base")))
            plain = to_plain(base) | {"cases": to_plain([case.without(fields) for case in base.cases])}
            if isinstance(own_cases := fields.get("cases"), list):
                fields["cases"] = own_cases + plain["cases"]
        elif "family" not in fields:
            raise ValueError(
                f'it needs base = "a recipe\'s name", or family = one of {", ".join(_families())}'
            )
        target = fields.get("target")
        if isinstance(target, str):
            fields["target"] = to_plain(get_target(_beside(path, target)))
        plain |= fields
        return from_plain(look_up("recipe family", plain["family"], _families()), plain, "recipe")
    except UnicodeDecodeError:
        raise ValueError(f"recipe file {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"recipe file {path}: {error}") from None
