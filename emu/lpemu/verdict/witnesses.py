"""The coarsest arithmetic that a matrix unit might have, where silicon has not settled it."""

import dataclasses
import functools

from lpemu.formats.record import get_format
from lpemu.targets.record import Exp2, Target, Unit
from lpemu.targets.rules import AlignedSum, LateC

# CK reports that MI450 floors the 128 products of a narrow instruction to multiples of 2^(e − 13), where e is
# frexp's exponent of the largest. That e lies up to 2 above the exponent that a rule aligns to.
NARROW_BITS = 11
# No measured unit keeps fewer bits of 16-bit products than Volta.
WIDE_BITS = 23
# Where nearly all products are exact, neither a sample nor a typical row shows the few that are cut. So a
# sum is always allowed to lose this many of the coarsest unit's last places.
STRAY_TERMS = 1
_MISFIT_BITS = 2


def is_known(unit: Unit) -> bool:
    return unit.evidence != "assumed"


def coarse_bits(unit: Unit) -> int:
    """The fewest bits below the largest product that the unit may keep."""
    if is_known(unit):
        return unit.rule.bits if isinstance(unit.rule, AlignedSum) else WIDE_BITS
    bits = NARROW_BITS if min(get_format(name).bits for name in unit.formats) <= 8 else WIDE_BITS
    if isinstance(unit.rule, AlignedSum) and unit.rule.bits < WIDE_BITS:
        # The nearest model that a probe found for a unit that none fits may be coarser than any report.
        return max(min(bits, unit.rule.bits - _MISFIT_BITS), 2)
    return bits


@functools.lru_cache(maxsize=64)
def coarsest_unit(unit: Unit) -> Unit:
    """The unit itself if it is known, and otherwise one that floors its products."""
    if is_known(unit):
        return unit
    bits = coarse_bits(unit)
    rule = AlignedSum(128 if bits < WIDE_BITS else 32, bits, "down", "nearest_even", late_c=LateC(c_bits=26))
    return dataclasses.replace(unit, rule=rule, partial_k=None, scaling="products", order=())


@functools.lru_cache(maxsize=64)
def coarsest_target(target: Target) -> Target:
    """Every unknown unit at its coarsest, and another exp2 if that is unknown too."""
    exp2 = Exp2("rounded") if target.exp2 is not None and target.exp2.evidence == "assumed" else target.exp2
    return dataclasses.replace(target, units=tuple(map(coarsest_unit, target.units)), exp2=exp2)
