"""Probing exp2 and the fp8 conversions, against the models that exist."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from lpemu.base.records import field_types
from lpemu.core.random_numbers import Stream
from lpemu.formats.arrays import Array
from lpemu.formats.convert import decode, encode
from lpemu.formats.record import FP32, Format
from lpemu.native.float_mode import ieee_mode
from lpemu.probing.recording import check_repeated
from lpemu.targets.exp2 import elementary
from lpemu.targets.record import Exp2
from lpemu.targets.target_file import Finding

ALL_CODES = np.arange(256, dtype=np.uint8)


def _with_neighbours(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    near = np.concatenate([bits - np.uint32(1), bits, bits + np.uint32(1)])
    return np.concatenate([near, near ^ np.uint32(1 << 31)]).view(np.float32)


def _inputs(edges: Array, lowest: int, highest: int, count: int, stream: Stream) -> Array:
    """Both sides of each edge; values from 2^lowest to 2^highest; and any bits at all."""
    exponents = np.floor(stream.uniform(lowest, highest, (count,))).astype(np.int32)
    spread = np.ldexp(stream.uniform(-2, 2, (count,)), exponents).astype(np.float32)
    anything = stream.uniform(0, 2**32, (count // 8,)).astype(np.uint32).view(np.float32)
    return np.concatenate(
        [_with_neighbours(np.append(edges, [0, FP32.min_normal, np.inf])), spread, anything]
    )


def exp2_inputs(count: int, seed: int) -> Array:
    edges = np.concatenate([np.arange(1, 152), np.arange(1, 64) / 64, np.ldexp(1.0, np.arange(-30, -6))])
    return _inputs(edges, -8, 8, count, Stream(seed, "exp2"))


def conversion_inputs(format: Format, count: int, seed: int) -> Array:
    values = decode(ALL_CODES[: format.max_code + 1], format).astype(np.float64)
    edges = np.concatenate([values, (values[:-1] + values[1:]) / 2, format.max * np.linspace(1, 1.25, 29)])
    return _inputs(edges, format.min_exponent - 6, format.max_exponent + 2, count, Stream(seed, format.name))


def ask_twice(subject: str, device: Callable[[Array], Array], inputs: Array) -> Array:
    results = np.array(device(inputs))
    check_repeated(subject, results, device(inputs[::-1].copy())[::-1])
    return results


def _largest_error(results: Array, exact: Array, low: float, high: float) -> float:
    counted = (abs(exact) >= low) & (abs(exact) <= high)
    return float(f"{np.fmin(abs(results[counted] / exact[counted] - 1), 1).max(initial=0) * 1.005:.3g}")


@ieee_mode
def judge_exp2(x: Array, results: Array) -> Finding:
    """The model that misses fewest results, NaN bits included."""
    findings = []
    error = _largest_error(results, np.exp2(x.astype(np.float64)), 2 * FP32.min_normal, FP32.max / 2)
    for model in get_args(field_types(Exp2)["model"]):
        modelled = elementary(model, x)
        differs = modelled.view(np.uint32) != results.view(np.uint32)
        both_nan = differs & np.isnan(modelled) & np.isnan(results)
        findings.append(Finding("exp2", model, x.size, int(differs.sum()), int(both_nan.sum()), error))
    return min(findings, key=lambda finding: finding.mismatches)


@ieee_mode
def judge_conversions(format: Format, x: Array, codes: Array, values_of_all_codes: Array) -> Finding:
    """Against saturating nearest-even narrowing and exact widening. Any NaN passes for another."""
    narrowed = decode(codes, format)
    given = np.concatenate([narrowed, values_of_all_codes])
    wanted = decode(np.concatenate([encode(x, format, saturate=True), ALL_CODES]), format)
    differs = (given.view(np.uint32) != wanted.view(np.uint32)) & ~(np.isnan(given) & np.isnan(wanted))
    error = _largest_error(narrowed, x.astype(np.float64), format.min_normal, format.max)
    return Finding(f"conversions of {format}", "nearest even", given.size, int(differs.sum()), 0, error)
