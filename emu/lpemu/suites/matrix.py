"""A suite's TOML file, and the cases that it lists. They are made one at a time, however many there are."""

import functools
import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lpemu.base.checks import is_refusal, unknown, whole_number
from lpemu.base.records import to_plain
from lpemu.core.recipe import Recipe
from lpemu.core.recipes import on_target
from lpemu.core.registry import get_kind
from lpemu.files.fields import store
from lpemu.files.golden import canonical_json, tensors_digest
from lpemu.files.inputs import parse_source
from lpemu.files.stored import PathLike, regular_file
from lpemu.formats.arrays import Array
from lpemu.suites.cases import Case, cases_of, naming, short_digest

MOST_CASES = 1_000_000
SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

_LARGEST_FILE = 1 << 20
_SECTIONS = ("description", "recipe", "kind", "seeds", "options", "matrix", "exclude", "include")
# The options that bear on how input files are read.
_FOR_READING = ("format", "quantize", "layout")
_LONGEST_LABEL, _LONGEST_NAME = 48, 180


class Choice(NamedTuple):
    """One value along an axis of the matrix."""

    # Its part of a case's name, and how the file spells it.
    label: str
    spelling: Any
    options: dict[str, Any]


class Suite:
    """Iterating gives the cases: the matrix with its last axis changing fastest, then those included."""

    def __init__(self, source: PathLike) -> None:
        """`source` is a TOML file, or the name of a shipped suite."""
        text = os.fspath(source)
        if text not in SHIPPED and not Path(text).suffix and not os.path.exists(text):
            raise unknown("suite", text, [*SHIPPED, "or the path of a .toml file"])
        self.path = regular_file(SHIPPED.get(text, text))
        self.name = self.path.stem
        self._recipe = functools.cache(self._find_recipe)
        self._inputs = functools.lru_cache(maxsize=1)(self._read_inputs)
        try:
            if self.path.stat().st_size > _LARGEST_FILE:
                raise ValueError(f"it is larger than {_LARGEST_FILE} bytes")
            self._parse(tomllib.loads(self.path.read_text(encoding="utf-8-sig")))
            self._count = sum(1 for _ in self._checked_rows())
            if not self._count:
                raise ValueError("its exclusions leave no case")
        except UnicodeDecodeError:
            raise ValueError(f"suite {source}: it is not UTF-8 text, as TOML must be") from None
        except (ValueError, TypeError, RecursionError) as error:
            if not (is_refusal(error) or isinstance(error, tomllib.TOMLDecodeError | RecursionError)):
                raise
            raise ValueError(f"suite {source}: {error}") from None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Case]:
        return itertools.starmap(self._case, self.rows())

    def _case(self, name: str, options: dict[str, Any]) -> Case:
        with naming(name):
            kind, recipe, fingerprint = self._subject(options)
            inputs = None
            if "inputs" in options:
                reading = tuple(item for item in options.items() if item[0].endswith(_FOR_READING))
                inputs, digest = self._inputs(tuple(_listed(options["inputs"])), reading, kind, recipe)
                fingerprint = short_digest(fingerprint + digest)
        return Case(name, kind, recipe, options, fingerprint, inputs)

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each case's name and options, its recipe's name among them."""
        return ((name, options) for name, options, _ in self._points())

    def _points(self) -> Iterator[tuple[str, dict[str, Any], tuple[Choice, ...]]]:
        points = itertools.product(*self._axes.values()) if self._axes or not self._included else ()
        for point in itertools.chain(points, ((choice,) for choice in self._included)):
            options = functools.reduce(_merged, (choice.options for choice in point), self._options)
            spellings = dict(zip(self._axes, (choice.spelling for choice in point), strict=False))
            is_extra = bool(point) and point[0].spelling is None
            for seed in [None] if "seed" in options or not self._seeds else self._seeds:
                seeded = dict(options) if seed is None else options | {"seed": seed}
                if is_extra or not any(_matches(rule, seeded, spellings) for rule in self._excluded):
                    labels = [choice.label for choice in point] + ([] if seed is None else [f"seed{seed}"])
                    yield _shortened("-".join(labels or ["case"]), _LONGEST_NAME), seeded, point

    def _parse(self, document: dict[str, Any]) -> None:
        for key in document:
            if key not in _SECTIONS:
                raise ValueError(f"{unknown('key', key, _SECTIONS)}. A case's options go under [options]")
        self._options = _table("[options]", document.get("options", {}))
        self._options = {key: document[key] for key in ("recipe", "kind") if key in document} | self._options
        seeds = document.get("seeds", [])
        if not isinstance(seeds, list):
            seeds = range(whole_number("seeds, a list or a count,", seeds, 1, MOST_CASES))
        self._seeds = [whole_number("each of seeds", seed, 0, 2**63 - 1) for seed in seeds]
        matrix = _table("[matrix]", document.get("matrix", {}))
        self._axes = {axis: _choices(axis, values) for axis, values in matrix.items()}
        self._excluded = [_table("each [[exclude]]", rule) for rule in _listed(document.get("exclude", []))]
        self._included = []
        for number, extra in enumerate(_listed(document.get("include", [])), 1):
            options = dict(_table("each [[include]]", extra))
            self._included.append(Choice(_label(options.pop("name", f"extra{number}")), None, options))
        first_axis = [
            choice.label for choices in self._axes.values() for choice in choices if len(self._axes) == 1
        ]
        _check_distinct("the included cases", [*first_axis, *(choice.label for choice in self._included)])
        _check_distinct("seeds", [str(seed) for seed in self._seeds])
        size = (math.prod(map(len, self._axes.values())) + len(self._included)) * max(len(self._seeds), 1)
        if size > MOST_CASES:
            raise ValueError(f"its matrix has {size:,} cases; split it into suites of at most {MOST_CASES:,}")
        self._check_axes()

    def _check_axes(self) -> None:
        """A slip here would silently drop cases, or keep those meant to be dropped."""
        values: dict[str, list[Any]] = {key: [value] for key, value in self._options.items()}
        values.setdefault("seed", []).extend(self._seeds)
        setter: dict[str, str] = {}
        for axis, choices in self._axes.items():
            values.setdefault(axis, []).extend(choice.spelling for choice in choices)
            for key, value in (item for choice in choices for item in choice.options.items()):
                values.setdefault(key, []).append(value)
                if setter.setdefault(key, axis) != axis and key != "ck":
                    raise ValueError(f"the axes {setter[key]} and {axis} both set {key}")
        for rule in self._excluded:
            if not rule:
                raise ValueError("an empty [[exclude]] would drop every case")
            for key, wanted in rule.items():
                if key not in values:
                    raise unknown("axis or option in [[exclude]]", key, values)
                for value in [] if wanted in values[key] else _listed(wanted):
                    if value not in values[key]:
                        raise unknown(f"{key} in [[exclude]]", value, dict.fromkeys(map(repr, values[key])))

    def _checked_rows(self) -> Iterator[str]:
        """The first case with each value is built, so that a mistyped one is found before any work is done."""
        seen: set[int] = set()
        for name, options, point in self._points():
            if not seen.issuperset(values := (id(self), *map(id, point))):
                seen.update(values)
                self._case(name, options).built()
            yield name

    def _subject(self, options: dict[str, Any]) -> tuple[str, Recipe | None, str]:
        """Takes the kind and the recipe out of a case's options, and gives them with the recipe's digest."""
        kind, name, target = (options.pop(key, None) for key in ("kind", "recipe", "target"))
        if not (isinstance(name, str) or (name is None and kind and get_kind(kind).emulation is None)):
            raise ValueError(
                'it needs a recipe, such as recipe = "ck-gfx1250" at the top of the file, or kind = "quantize"'
            )
        recipe, fingerprint = (None, "") if name is None else self._recipe(name, target)
        if recipe is not None and kind not in (None, recipe.family):
            raise ValueError(f"recipe {recipe} computes {recipe.family}, not {kind}")
        kind = recipe.family if recipe else kind
        for key in options.keys() - cases_of(kind).keywords:
            raise unknown(f"option for {kind}", key, cases_of(kind).keywords)
        return kind, recipe, fingerprint

    def _find_recipe(self, name: str, target: str | None) -> tuple[Recipe, str]:
        recipe = on_target(self._beside(name), None if target is None else self._beside(target))
        return recipe, short_digest(canonical_json(to_plain(recipe)))

    def _beside(self, name: str) -> str | Path:
        """A recipe's or target's file is named relative to the suite's."""
        is_file = isinstance(name, str) and Path(name).suffix and os.path.isfile(self.path.parent / name)
        return self.path.parent / name if is_file else name

    def _read_inputs(
        self, files: tuple[str, ...], reading: Any, kind: str, recipe: Recipe | None
    ) -> tuple[dict[str, Any], str]:
        sources = [parse_source(file, self.path.parent) for file in files]
        read_inputs = cases_of(kind).read_inputs
        assert read_inputs is not None
        inputs = read_inputs(sources, dict(reading), recipe)
        tensors: dict[str, Array] = {}
        plain = {name: store(name, value, tensors) for name, value in inputs.items()}
        return inputs, canonical_json(plain) + tensors_digest(tensors)


def _table(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a table, not {value!r}")
    try:
        canonical_json(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} may hold text, finite numbers, booleans and lists, but no dates, inf or nan"
        ) from None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choices(axis: str, values: Any) -> list[Choice]:
    """An axis lists values of the option that it is named after, or tables of options; or it names each one."""
    if not isinstance(values, list | dict) or not values:
        raise ValueError(f"the axis {axis} must list its values, as in {axis} = [1, 2], not {values!r}")
    choices = []
    for spelling in values:
        value = values[spelling] if isinstance(values, dict) else spelling
        options = value if isinstance(value, dict) else {axis: value}
        text = spelling if isinstance(values, dict) else "_".join(map(_spelled, options, options.values()))
        choices.append(Choice(_label(text or f"no{axis}"), spelling, options))
    _check_distinct(f"the axis {axis}", [choice.label for choice in choices])
    return choices


def _spelled(key: str, value: Any) -> str:
    if isinstance(value, bool) or value in ("", "none"):
        return key if value is True else f"no{key}"
    text = "_".join(map(str, _listed(value)))
    if key == "ck":
        return re.sub(r"(?<!\S)-|=", "", text)
    return text if isinstance(value, str) and len(text) > 1 else f"{key}{text}"


def _label(text: Any) -> str:
    """Letters, digits and underscores alone, so that a name is safe in any path, shell or report."""
    return _shortened(re.sub(r"[^A-Za-z0-9]", "_", str(text)) or "_", _LONGEST_LABEL)


def _shortened(name: str, longest: int) -> str:
    return name if len(name) <= longest else f"{name[: longest - 13]}_{short_digest(name)}"


def _check_distinct(what: str, labels: list[str]) -> None:
    # Some file systems ignore case.
    for first, second in itertools.pairwise(sorted(label.lower() for label in labels)):
        if first == second:
            raise ValueError(f"two values of {what} would both be called {first!r}; drop one, or name them")


def _merged(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Later options replace earlier ones, but CK's flags add up."""
    both = {"ck": f"{options['ck']} {more['ck']}"} if "ck" in options and "ck" in more else {}
    return options | more | both


def _matches(rule: dict[str, Any], options: dict[str, Any], spellings: dict[str, Any]) -> bool:
    return all(
        any(key in facts and facts[key] in (wanted, *_listed(wanted)) for facts in (spellings, options))
        for key, wanted in rule.items()
    )
