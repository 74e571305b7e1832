"""A problem's fields as tensors and JSON, and back. Nothing here knows one kind of problem from another."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from lpemu.base.records import field_types, from_plain, to_plain
from lpemu.formats.arrays import Array, codes_of, dtype_of, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import checked_codes
from lpemu.formats.record import DTYPE_NAMES, E4M3FN, FORMATS, UE4M3, Format, get_format


def store_fields(problem: Any, tensors: dict[str, Array]) -> dict[str, Any]:
    """Plain data for each field. Arrays are added to `tensors`, under the field's name."""
    names = [field.name for field in dataclasses.fields(problem) if field.init]
    return {name: store(name, getattr(problem, name), tensors) for name in names}


def restore_fields(problem_type: type, plain: Mapping[str, Any], tensors: Mapping[str, Array]) -> Any:
    hints = field_types(problem_type)
    for name in plain.keys() - hints:
        raise ValueError(f"unknown field of the problem {name!r}")
    return problem_type(**{name: restore(name, value, tensors, hints[name]) for name, value in plain.items()})


def store(name: str, value: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(value, Quantized):
        tensors[name] = _typed(value.codes, value.format)
        tensors[f"{name}_scales"] = _typed(value.scales, value.scale_format)
        return {
            "tensor": name,
            "format": _plain_format(value.format),
            "scales": f"{name}_scales",
            "scale_format": _plain_format(value.scale_format),
            "block": value.block,
            "axis": value.axis,
            "tensor_scale": value.tensor_scale,
        }
    if isinstance(value, np.ndarray | np.generic):
        array = tensors[name] = np.asarray(value)
        has_format = array.dtype.kind not in "iub" and array.dtype != np.float64
        return {"tensor": name, "format": format_of(array, name).name if has_format else None}
    return _plain_format(value) if isinstance(value, Format) else to_plain(value)


def restore(name: str, plain: Any, tensors: Mapping[str, Array], hint: Any = None) -> Any:
    choices = get_args(hint) or (hint,)
    if isinstance(plain, dict) and "tensor" in plain:
        array = tensors[plain["tensor"]]
        if plain["format"] is None:
            return array
        format = _format(plain["format"])
        if "scales" not in plain:
            return checked_codes(codes_of(array), format, name).view(dtype_of(format))
        scales = codes_of(tensors[plain["scales"]])
        layout = plain["block"], plain["axis"], plain["tensor_scale"]
        return Quantized(codes_of(array), scales, format, _format(plain["scale_format"]), *layout)
    if plain is not None and Format in choices:
        return _format(plain)
    records = [
        x for x in choices if isinstance(x, type) and dataclasses.is_dataclass(x) and x is not Quantized
    ]
    if isinstance(plain, dict) and records:
        return from_plain(records[0], plain, name)
    return tuple(plain) if isinstance(plain, list) else plain


def _typed(codes: Array, format: Format) -> Array:
    """Codes in their format's own type, if it has one. Each ue4m3 code is the e4m3fn code of the same value."""
    format = E4M3FN if format == UE4M3 else format
    return codes.view(dtype_of(format)) if format in DTYPE_NAMES else codes


def _plain_format(format: Format) -> Any:
    return format.name if FORMATS.get(format.name) == format else to_plain(format)


def _format(plain: Any) -> Format:
    return get_format(plain) if isinstance(plain, str) else from_plain(Format, plain, "format")
