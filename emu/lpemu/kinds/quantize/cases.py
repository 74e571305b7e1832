"""A quantization case from the keywords of `lpemu golden quantize`."""

from collections.abc import Mapping
from typing import Any

from lpemu.core.kind import Cases
from lpemu.files.inputs import Source, read_inputs
from lpemu.kinds.quantize.generate import random_quantize
from lpemu.kinds.quantize.problem import Quantize

_FOR_GENERATED = ("seed", "rows", "columns")
_OF_THE_PROBLEM = (
    *("format", "scales", "block", "axis", "scale_format", "rule"),
    *("tensor_scale", "rounding", "subnormal_scales", "saturate", "least_peak", "most_peak", "largest_code"),
)


def read_case_inputs(sources: list[Source], options: Mapping[str, Any], recipe: None) -> dict[str, Any]:
    return read_inputs(sources, "x", required="x", format=options.get("input_format"))


def build(options: Mapping[str, Any], recipe: None) -> tuple[Quantize, None]:
    if "inputs" not in options:
        return random_quantize(**options), None
    for name in options.keys() & set(_FOR_GENERATED):
        raise ValueError(f"the option {name} cannot be combined with inputs, whose x decides it")
    given: dict[str, Any] = {"format": "e4m3fn"} | {
        name: x for name, x in options.items() if name in _OF_THE_PROBLEM
    }
    return Quantize(options["inputs"]["x"], **given), None


CASES = Cases((*_FOR_GENERATED, *_OF_THE_PROBLEM, "input_format", "inputs"), build, read_case_inputs)
