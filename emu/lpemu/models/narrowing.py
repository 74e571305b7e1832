"""The formats and recipes under which a model runs."""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from lpemu.base.checks import of_type, switch
from lpemu.core.recipe import Recipe
from lpemu.core.recipes import RecipeLike, get_recipe
from lpemu.core.storage import WHOLE, Storage, Tile, parse_storage
from lpemu.formats.record import FORMATS
from lpemu.kinds.attention.budget.inputs import TILES

# DeepSeek-V3's scales: one for 128 × 128 weights, and one for 128 of a token's activations.
_BLOCK = 128
# Of [outputs, inputs], and of [tokens, inputs].
_LINEAR_TILES: dict[str, dict[str, Tile | None]] = {
    "weights": {"channel": (WHOLE,), "tensor": (WHOLE, WHOLE), "block": (_BLOCK, _BLOCK)},
    "activations": {"token": (WHOLE,), "tensor": (WHOLE, WHOLE), "block": (_BLOCK,)},
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Narrowing:
    """Each format is a name and, after a slash, its scales: "e4m3", "int8/token", "uint4/128" or "mxfp4".

    `cache` sets K and V, and `attention` sets Q too. `q`, `k` and `v` override both. `weights` and `activations`
    are the two operands of every linear layer but the output head, which joins them with `head=True`.

    Without a recipe the tensors are rounded, and the arithmetic is the model's or better. `recipe` emulates an
    attention kernel, with its rounding of P, and `linear_recipe` a GEMM. Their operands have at most 16 bits.

    `only` and `skip` hold names of modules, with the shell's wildcards. A name covers all that lies inside it.
    """

    cache: str | None = None
    attention: str | None = None
    q: str | None = None
    k: str | None = None
    v: str | None = None
    recipe: RecipeLike | None = None
    weights: str | None = None
    activations: str | None = None
    linear_recipe: RecipeLike | None = None
    head: bool = False
    only: str | Sequence[str] = ()
    skip: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for what in ("only", "skip"):
            given = getattr(self, what)
            listed = given if isinstance(given, list | tuple) else [given]
            vars(self)[what] = tuple(of_type(what, x, str, "a module's name, or several") for x in listed)
        for what, family in (("recipe", "attention"), ("linear_recipe", "gemm")):
            if (given := getattr(self, what)) is not None:
                vars(self)[what] = found = get_recipe(given)
                if found.family != family:
                    raise ValueError(
                        f"{what}={found.name!r} computes {found.family}; "
                        "recipe takes one for attention, and linear_recipe one for a GEMM"
                    )
        narrows_linear = self.narrows_linear
        if switch("head", self.head) and not narrows_linear:
            raise ValueError("head=True needs weights, activations or linear_recipe")
        if self.shared_format is None and any(x.scales == "block" for x in self.qkv.values()):
            raise ValueError(
                "scales per block need Q, K and V in one fp8 format, as in attention='e4m3/block'"
            )

    @functools.cached_property
    def qkv(self) -> dict[str, Storage]:
        """By "q", "k" and "v", for those that have a format."""
        storages: dict[str, Storage] = {}
        for what, names in {"attention": "qkv", "cache": "kv", "q": "q", "k": "k", "v": "v"}.items():
            if (given := getattr(self, what)) is not None:
                storages |= dict.fromkeys(names, parse_storage(what, given, TILES | {"block": None}))
        return storages

    @functools.cached_property
    def operands(self) -> dict[str, Storage]:
        """By "weights" and "activations", for those that have a format."""
        return {
            what: parse_storage(what, given, tiles)
            for what, tiles in _LINEAR_TILES.items()
            if (given := getattr(self, what)) is not None
        }

    @property
    def shared_format(self) -> Storage | None:
        """That of Q, K and V, if they have the same and a matrix unit takes it without widening it."""
        if len(self.qkv) < 3 or len(set(self.qkv.values())) > 1:
            return None
        q = self.qkv["q"]
        is_fp8 = q.scheme in FORMATS and q.scales in ("none", "tensor", "head", "token", "block")
        return q if is_fp8 or q.scheme.startswith("mx") else None

    @property
    def narrows_attention(self) -> bool:
        return bool(self.qkv) or self.recipe is not None

    @property
    def narrows_linear(self) -> bool:
        return bool(self.operands) or self.linear_recipe is not None

    def covers(self, layer: str) -> bool:
        is_chosen = not self.only or any(matches(layer, pattern) for pattern in self.only)
        return is_chosen and not any(matches(layer, pattern) for pattern in self.skip)

    def _given(self) -> dict[str, object]:
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {name: x.name if isinstance(x, Recipe) else x for name, x in values if x}

    def __str__(self) -> str:
        parts = []
        for name, value in self._given().items():
            storage = self.operands.get(name) or (
                parse_storage(name, value, TILES | {"block": None})
                if name in ("cache", "attention", *"qkv")
                else None
            )
            words = [name.replace("_", " "), *(value if isinstance(value, tuple) else [storage or value])]
            parts.append("the head too" if name == "head" else " ".join(map(str, words)))
        return ", ".join(parts) or "nothing narrowed"

    def __repr__(self) -> str:
        return f"Narrowing({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"


def matches(layer: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(layer, form) for form in (pattern, f"{pattern}.*"))
