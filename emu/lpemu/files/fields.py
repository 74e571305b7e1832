"""A problem's fields as tensors and JSON, and back. Nothing here knows one kind of problem from another."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from lpemu.base.checks import look_up
from lpemu.base.records import field_types, from_plain, to_plain
from lpemu.core.kind import Kind
from lpemu.core.problem import Problem
from lpemu.core.registry import kind_of
from lpemu.formats.arrays import Array, codes_of, dtype_of, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import checked_codes
from lpemu.formats.record import DTYPE_NAMES, E4M3FN, FORMATS, UE4M3, Format, get_format


def store_fields(problem: Problem, tensors: dict[str, Array]) -> dict[str, Any]:
    """Plain data for each field. Arrays are added to `tensors`, under the field's name."""
    kind = kind_of(problem)
    return _stored_record(
        kind.without_code.stored(problem) if kind.without_code else problem, tensors, kind.records
    )


def restore_fields(kind: Kind[Any, Any], plain: Mapping[str, Any], tensors: Mapping[str, Array]) -> Any:
    records = {record.__name__: record for record in kind.records}
    if kind.without_code is None:
        return _restored_record(kind.problem, plain, tensors, records)
    return kind.without_code.restored(_restored_record(kind.without_code.record, plain, tensors, records))


def _stored_record(record: Any, tensors: dict[str, Array], records: tuple[type, ...]) -> dict[str, Any]:
    values = (
        record
        if isinstance(record, dict)
        else {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}
    )
    return {
        name: {"record": type(x).__name__, "fields": _stored_record(x, tensors, records)}
        if isinstance(x, records)
        else store(name, getattr(x, "stored_as", x), tensors)
        for name, x in values.items()
    }


def _restored_record(
    record: type, plain: Mapping[str, Any], tensors: Mapping[str, Array], records: Mapping[str, type]
) -> Any:
    hints = dict.fromkeys(plain) if record is dict else field_types(record)
    for name in plain.keys() - hints:
        raise ValueError(f"unknown field of the problem {name!r}")
    values = {
        name: _restored_record(look_up("record", x["record"], records), x["fields"], tensors, records)
        if isinstance(x, dict) and "record" in x
        else restore(name, x, tensors, hints[name])
        for name, x in plain.items()
    }
    return record(**values)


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
