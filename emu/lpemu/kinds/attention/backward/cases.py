"""A backward case from the keywords of `lpemu golden attention-backward`, or of a suite."""

from collections.abc import Mapping
from typing import Any

from lpemu.core.kind import Cases
from lpemu.core.random_numbers import Stream
from lpemu.core.recipes import get_recipe
from lpemu.files.inputs import Source
from lpemu.formats.convert import cast
from lpemu.kinds.attention import cases as forward
from lpemu.kinds.attention.backward.problem import AttentionBackward

# A recipe only says what "fp8" means and how long a descale's block is, and this kind has neither.
_ANY_RECIPE = "ck-gfx1250"


def read_case_inputs(sources: list[Source], options: Mapping[str, Any], recipe: None) -> dict[str, Any]:
    return forward.read_case_inputs(sources, options, get_recipe(_ANY_RECIPE), also=("dout",))


def build(options: Mapping[str, Any], recipe: None) -> tuple[AttentionBackward, None]:
    """`dout` is drawn unless the inputs hold it."""
    if recipe is not None:
        raise ValueError("the backward pass has no recipe, as atomics leave it no single right bits")
    given, dout = dict(options), None
    if "inputs" in given:
        given["inputs"] = dict(given["inputs"])
        dout = given["inputs"].pop("dout", None)
    elif "ck" not in given:
        given.setdefault("format", "bf16")
    attention = forward.build(given, get_recipe(_ANY_RECIPE))[0]
    if dout is None:
        dout = cast(Stream(given.get("seed", 0), "dout").bell(attention.out_shape), attention.out_format)
    return AttentionBackward(attention, dout), None


CASES = Cases(forward.KEYWORDS, build, read_case_inputs)
