"""A recipe as the TOML that `get_recipe` reads."""

import dataclasses
import json
from typing import Any

from lpemu.base.records import to_plain
from lpemu.core.recipe import CLAIMS, Recipe
from lpemu.targets.catalogue import TARGETS


def recipe_as_toml(recipe: Recipe) -> str:
    """The fields that differ from their defaults. A target that has no name of its own is written out."""
    plain = to_plain(recipe)
    if TARGETS.get(recipe.target.name) == recipe.target:
        plain["target"] = recipe.target.name
    for field in dataclasses.fields(recipe):
        if getattr(recipe, field.name) == field.default:
            del plain[field.name]
    cases = plain.pop("cases", [])
    # What vouches for a recipe does not vouch for a copy that may be edited, so these become comments.
    lines = [f"# {name} = {_value(plain.pop(name))}" for name in CLAIMS if name in plain]
    lines += [f"{name} = {_value(value)}" for name, value in plain.items()]
    for case in cases:
        mark = "# " if set(case["then"]) <= set(CLAIMS) else ""
        lines += [
            "",
            f"{mark}[[cases]]",
            *(f"{mark}{name} = {_value(value)}" for name, value in case.items()),
        ]
    return "".join(f"{line}\n" for line in lines)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{name} = {_value(item)}" for name, item in value.items() if item is not None)
        return f"{{ {', '.join(pairs)} }}".replace("{  }", "{}")
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    # JSON's strings, numbers and booleans are TOML's, but for the one control character that it leaves bare.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
