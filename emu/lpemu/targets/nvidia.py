"""NVIDIA's tensor cores, Volta to Blackwell."""

from dataclasses import replace
from typing import Any

from lpemu.targets.record import Conversions, Evidence, Exp2, Target, Unit
from lpemu.targets.rules import AlignedSum

_FP8 = ("e4m3fn", "e5m2")
_NARROW = (*_FP8, "e2m3", "e3m2", "e2m1")
_CAPTURES = "Khattak and Mikaitis's captures"
_MMA_SIM = "MMA-Sim (Xie et al.); its captures are not public"


def _unit(formats: tuple[str, ...], rule: AlignedSum, evidence: Evidence, source: str, **fields: Any) -> Unit:
    return Unit(formats, rule, evidence, source, nan=0x7FFFFFFF, **fields)


def _with_fp16_accumulator(unit: Unit, lowest_exponent: int, **fields: Any) -> tuple[Unit, Unit]:
    assert isinstance(unit.rule, AlignedSum)
    rule = replace(unit.rule, lowest_exponent=lowest_exponent, rounding="nearest_even", result_bits=None)
    return unit, replace(unit, rule=rule, accumulator="fp16", **fields)


def _wide_units(rule: AlignedSum, lowest_for_fp16: int, evidence: Evidence, source: str) -> tuple[Unit, ...]:
    return (
        *_with_fp16_accumulator(_unit(("fp16",), rule, evidence, source), lowest_for_fp16),
        _unit(("bf16",), rule, evidence, source),
        _unit(("tf32",), replace(rule, step=rule.step // 2), evidence, source),
    )


def _fp8_through_fp16(source: str) -> tuple[Unit, Unit]:
    """The compiler expands an fp8 `mma.sync` into two fp16 steps from zero and one addition."""
    order = tuple(sorted(range(32), key=lambda k: k % 4 // 2))
    unit = _unit(_FP8, _HOPPER, "measured", source, order=order, widen_to="fp16", partial_k=32)
    return _with_fp16_accumulator(unit, -21)


_AMPERE = AlignedSum(step=8, bits=24, lowest_exponent=-132)
_HOPPER = AlignedSum(step=16, bits=25, lowest_exponent=-133)
_ADA_FP8 = AlignedSum(step=16, bits=13, result_bits=13, lowest_exponent=-132)
_HOPPER_FP8 = AlignedSum(step=32, bits=13, result_bits=13, lowest_exponent=-133)
_BLACKWELL_NARROW = _unit(_NARROW, replace(_HOPPER, step=32), "published", _MMA_SIM)
_BLACKWELL_FP4 = _unit(
    ("e2m1",), AlignedSum(step=64, bits=35, lowest_exponent=-139, presum=16), "published", _MMA_SIM
)
_BLACKWELL_NARROW_UNITS = (
    *_with_fp16_accumulator(_BLACKWELL_NARROW, -21),
    replace(_BLACKWELL_FP4, scale_block=32),
    replace(_BLACKWELL_FP4, scale_block=16, scale_formats=("e8m0", "ue4m3")),
    replace(_BLACKWELL_NARROW, scale_block=32),
)
_HOPPER_WIDE_UNITS = _wide_units(_HOPPER, -21, "measured", f"{_CAPTURES} of H100 and H200")
_B200_WIDE_UNITS = _wide_units(_HOPPER, -21, "measured", f"{_CAPTURES} of B200 (wmma, not tcgen05)")

_HOPPER_EXP2 = Exp2("hopper", "measured", "our capture of a Hopper GPU")
_SHARED_EXP2 = Exp2("hopper", "published", "Hopper's table; PantheonSim reports one unit from Turing on")
_CONVERSIONS = Conversions(_FP8, "published", "the PTX manual")

NVIDIA_TARGETS = (
    Target(
        "sm70",
        _with_fp16_accumulator(
            _unit(("fp16",), AlignedSum(step=4, bits=23), "measured", f"{_CAPTURES} of V100"), -19
        ),
        Exp2("hopper", "assumed", "Hopper's table"),
        description="NVIDIA Volta",
    ),
    Target(
        "sm75",
        _with_fp16_accumulator(_unit(("fp16",), _AMPERE, "published", _MMA_SIM), -20),
        _SHARED_EXP2,
        description="NVIDIA Turing",
    ),
    Target(
        "sm80",
        _wide_units(_AMPERE, -20, "measured", f"{_CAPTURES} of A100 and A2"),
        _SHARED_EXP2,
        description="NVIDIA Ampere",
    ),
    Target(
        "sm89",
        (
            *_wide_units(_AMPERE, -20, "measured", f"{_CAPTURES} of RTX 1000 Ada and L40S"),
            *_with_fp16_accumulator(_unit(_FP8, _ADA_FP8, "measured", f"{_CAPTURES} of RTX 1000 Ada"), -20),
        ),
        _SHARED_EXP2,
        _CONVERSIONS,
        "NVIDIA Ada",
    ),
    Target(
        "sm90",
        (
            *_HOPPER_WIDE_UNITS,
            *_with_fp16_accumulator(
                _unit(_FP8, _HOPPER_FP8, "measured", f"{_CAPTURES} of H100 and H200"),
                -21,
                evidence="published",
                source=_MMA_SIM,
            ),
        ),
        _HOPPER_EXP2,
        _CONVERSIONS,
        "NVIDIA Hopper, fp8 through wgmma",
    ),
    Target(
        "sm90-mma",
        (*_HOPPER_WIDE_UNITS, *_fp8_through_fp16(f"{_CAPTURES} of H100 and H200")),
        _HOPPER_EXP2,
        _CONVERSIONS,
        "NVIDIA Hopper, fp8 through mma.sync",
    ),
    Target(
        "sm100",
        (*_B200_WIDE_UNITS, *_BLACKWELL_NARROW_UNITS),
        _SHARED_EXP2,
        _CONVERSIONS,
        "NVIDIA B200, fp8 through tcgen05",
    ),
    Target(
        "sm100-mma",
        (*_B200_WIDE_UNITS, *_fp8_through_fp16(f"{_CAPTURES} of B200")),
        _SHARED_EXP2,
        _CONVERSIONS,
        "NVIDIA B200, fp8 through mma.sync",
    ),
    Target(
        "sm120",
        (*_wide_units(_HOPPER, -21, "published", _MMA_SIM), *_BLACKWELL_NARROW_UNITS),
        _SHARED_EXP2,
        _CONVERSIONS,
        "NVIDIA RTX Blackwell",
    ),
)
