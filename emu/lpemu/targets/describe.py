"""A unit's record in words."""

from lpemu.targets.record import Unit
from lpemu.targets.rules import (
    AdderTree,
    AlignedSum,
    Cut,
    ExactSum,
    FmaChain,
    LateC,
    OnesComplementPairs,
    Rule,
    TensixPhases,
)
from lpemu.targets.tenstorrent import describe_mode

_SCALING = {
    "products": "scales join the products",
    "a_then_b": "each partial sum times A's scale, then B's",
    "combined": "each partial sum times both scales at once",
}


def _direction(cut: Cut) -> str:
    return {"nearest_even": "to nearest even", "nearest_away": "to nearest away"}.get(
        cut, cut.replace("_", " ")
    )


def _late_c(late: LateC) -> str:
    parts = [f"c joins last, cut {_direction(late.cut)} to {late.c_bits} bits", f"the sum to {late.sum_bits}"]
    parts += [f"the total to {late.total_bits}"] if late.total_bits else []
    return ", ".join(parts + ([f"c dropped beyond {late.c_drop}"] if late.c_drop else []))


def _aligned(rule: AlignedSum) -> list[str]:
    step = f"steps of {rule.step}"
    if rule.groups > 1:
        step += f" in {rule.groups} {'interleaved' if rule.interleaved else 'consecutive'} groups"
    terms = "terms" if rule.presum == 1 else f"exact sums of {rule.presum}"
    return [
        f"{step}, {terms} cut {_direction(rule.cut)} to {rule.bits} bits",
        *(
            [f"groups join in turn, cut to {bits} bits"]
            if (bits := rule.late_c and rule.late_c.join_bits)
            else []
        ),
        *([_late_c(rule.late_c)] if rule.late_c else []),
        *([f"aligned at 2^{rule.lowest_exponent} or above"] if rule.lowest_exponent is not None else []),
        f"rounded {_direction(rule.rounding)}" + (f" to {rule.result_bits} bits" if rule.result_bits else ""),
        *(["products can overflow"] if rule.products_overflow else []),
    ]


def _rule(rule: Rule) -> list[str]:
    match rule:
        case AlignedSum():
            return _aligned(rule)
        case FmaChain():
            return ["a float32 FMA chain"]
        case ExactSum():
            return [f"exact sums of c and {rule.step} products, rounded {_direction(rule.rounding)}"]
        case AdderTree():
            return [f"a flushing float32 adder tree of {rule.step} products"]
        case OnesComplementPairs():
            return ["steps of 2, summed in ones' complement"]
        case TensixPhases():
            return [describe_mode(rule), *(["with the −1 defect"] if rule.minus_one_defect else [])]


def describe_operands(unit: Unit) -> str:
    scales = f" with {'/'.join(unit.scale_formats)} per {unit.scale_block}" if unit.scale_block else ""
    return f"{' '.join(unit.formats)}{scales} to {unit.accumulator}"


def describe_arithmetic(unit: Unit) -> str:
    parts = [f"widened to {unit.widen_to}"] if unit.widen_to else []
    parts += [f"k in the order {' '.join(map(str, unit.order))}"] if unit.order else []
    parts += _rule(unit.rule)
    parts += [f"each {unit.partial_k} summed from zero, then added to c"] if unit.partial_k else []
    parts += [_SCALING[unit.scaling]] if unit.scale_block else []
    parts += ["subnormal operands are zeros"] if unit.subnormal_operands != "keep" else []
    parts += ["subnormal sums are zeros"] if unit.flush_sums else []
    if not isinstance(unit.rule, TensixPhases):
        parts += [
            f"NaN is {unit.nan:08X}"
            + (f" ({unit.operand_nan:08X} from an operand)" if unit.operand_nan else "")
        ]
    return "; ".join(parts)
